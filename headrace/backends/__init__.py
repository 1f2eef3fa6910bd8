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
from headrace.config.launch import Launch, detect_launch
from headrace.config.settings import Config

DEVICES: dict[str, type[Device]] = {"ipu": IpuDevice, "cuda": CudaDevice, "cpu": CpuDevice}
"""In order of preference."""


@contextlib.contextmanager
def open_backend(config: Config, alone: bool = False) -> Iterator[tuple[Device, Cluster]]:
    """`alone` takes this process's device, but does not join a launcher's other processes."""
    name = _preferred(config) if config.device == "auto" else config.device
    launch = detect_launch()
    DEVICES[name].claim(launch)
    with Cluster() if alone else _join(config, launch, name) as cluster:
        device = DEVICES[name](config, cluster)
        try:
            yield device, cluster
        except BaseException:
            device.abandon()
            raise
        device.finish_phase()


def _preferred(config: Config) -> str:
    if config.compile_only and sdk.is_installed():  # compiling needs no hardware
        return "ipu"
    return next(name for name, kind in DEVICES.items() if kind.is_available())


def _join(config: Config, launch: Launch, device: str) -> Cluster:
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (torch.distributed.get_world_size() if is_joined else launch.size) == 1:
        return Cluster()
    engine = "ddp" if is_joined else config.engine
    if engine == "auto":
        under_mpi = launch.launcher in ("mpirun", "mpiexec") and importlib.util.find_spec("horovod")
        engine = "horovod" if under_mpi or launch.launcher == "horovodrun" else "ddp"
    if engine == "horovod":
        from headrace.backends.distributed.horovod import HorovodCluster

        return HorovodCluster(launch, config.rank_timeout)
    from headrace.backends.distributed.ddp import DdpCluster

    gpu = torch.cuda.current_device() if device == "cuda" else None
    return DdpCluster(launch, config.rank_timeout, gpu)
