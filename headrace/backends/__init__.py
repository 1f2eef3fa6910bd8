"""Devices, which run whole updates, and clusters, which join processes."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator

import torch

from headrace.backends.cpu import CpuDevice
from headrace.backends.cuda import CudaDevice
from headrace.backends.device import Device
from headrace.backends.distributed.cluster import Cluster
from headrace.backends.ipu import sdk
from headrace.backends.ipu.device import IpuDevice
from headrace.backends.mps import MpsDevice
from headrace.config.launch import Launch, detect_launch
from headrace.config.sections.execution import ExecutionSpec

DEVICES: dict[str, type[Device]] = {
    "ipu": IpuDevice,
    "cuda": CudaDevice,
    "cpu": CpuDevice,
    "mps": MpsDevice,
}
"""In order of preference. So one after the CPU is used only when it is named."""


@contextlib.contextmanager
def open_device(spec: ExecutionSpec, alone: bool = False, python: bool = False) -> Iterator[Device]:
    """`alone` takes this process's device, but does not join a launcher's other processes.

    With `python`, a device that cannot run every module gives way to the best that can.
    """
    kinds = {name: kind for name, kind in DEVICES.items() if kind.capabilities.python or not python}
    if spec.device in kinds:
        name = spec.device
    elif spec.compile_only and "ipu" in kinds and sdk.is_installed():  # this needs no hardware
        name = "ipu"
    else:
        name = next(name for name, kind in kinds.items() if kind.is_available())
    launch = detect_launch()
    DEVICES[name].select(launch)
    with Cluster() if alone else _join(spec, launch, name) as cluster:
        device = DEVICES[name](spec, cluster)
        try:
            yield device
        except BaseException:
            device.abandon()
            raise
        device.finish_phase()


def _join(spec: ExecutionSpec, launch: Launch, device: str) -> Cluster:
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (torch.distributed.get_world_size() if is_joined else launch.size) == 1:
        return Cluster()
    engine = "ddp" if is_joined else spec.engine
    if engine == "auto":
        under_mpi = launch.launcher in ("mpirun", "mpiexec") and importlib.util.find_spec("horovod")
        engine = "horovod" if under_mpi or launch.launcher == "horovodrun" else "ddp"
    if engine == "horovod":
        from headrace.backends.distributed.horovod import HorovodCluster

        return HorovodCluster(launch, spec.rank_timeout)
    from headrace.backends.distributed.ddp import DdpCluster

    gpu = torch.cuda.current_device() if device == "cuda" else None
    return DdpCluster(launch, spec.rank_timeout, gpu)
