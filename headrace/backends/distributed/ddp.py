"""torch.distributed: NCCL for gradients on GPUs, and gloo for everything on the host."""

from __future__ import annotations

import datetime
import inspect
import os
import re
import time
import uuid
from collections.abc import Sequence
from typing import Any, ContextManager, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from headrace.backends.distributed.cluster import Cluster, GradientSync
from headrace.config.launch import Launch
from headrace.errors import HeadraceError, SettingsError, first_line

T = TypeVar("T")


class DdpGradientSync(GradientSync):
    module: DistributedDataParallel

    def no_sync(self) -> ContextManager[Any]:
        return self.module.no_sync()


class DdpCluster(Cluster):
    def __init__(self, launch: Launch, timeout: int, gpu: int | None) -> None:
        self.rank, self.size, self._gpu = launch.rank, launch.size, gpu
        backend = "gloo" if gpu is None else "nccl"
        patience = datetime.timedelta(seconds=timeout)
        self._borrowed = distributed.is_initialized()
        if self._borrowed:  # the caller's own group, which outlives the run
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
            self._host: Any = distributed.new_group(None, patience, "gloo")
        else:
            self._meet(launch, backend, patience)
        self.name = f"{self.size} processes (DDP, {backend})"

    def _meet(self, launch: Launch, backend: str, patience: datetime.timedelta) -> None:
        address, port = rendezvous_address(launch)
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=port)
        try:
            store = _fresh_store(launch, patience)
            distributed.init_process_group(backend, None, patience, self.size, self.rank, store)
            # A group of its own keeps small host messages from waiting for the GPU.
            self._host = (
                None if backend == "gloo" else distributed.new_group(None, patience, "gloo")
            )
        except (RuntimeError, TimeoutError) as error:
            raise HeadraceError(
                f"Process {self.rank} of {self.size} could not meet the others at {address}:{port} "
                f"({first_line(error)}). Check that all have started and can reach that port. "
                "Across machines, GLOO_SOCKET_IFNAME may have to name the network interface."
            ) from None

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        total = values.clone()
        distributed.all_reduce(total, group=None if total.is_cuda else self._host)
        return total

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        distributed.all_gather_object(values, value, group=self._host)
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        distributed.broadcast_object_list(box, 0, group=self._host)
        return box[0]

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            distributed.broadcast(dense, 0, group=None if tensor.is_cuda else self._host)
            tensor.detach().copy_(dense)

    def gradient_sync(self, module: nn.Module) -> GradientSync:
        # Buffers are not broadcast in each forward pass, because ranks may run unequal numbers of
        # those. Looking for unused parameters also keeps DDP from regrouping its buckets after
        # one update, which would make a resumed run add its gradients in another order.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False,
            "find_unused_parameters": True,
            "device_ids": None if self._gpu is None else [self._gpu],
        }
        return DdpGradientSync(DistributedDataParallel(module, **options))

    def leave(self) -> None:
        distributed.barrier(self._host)
        distributed.destroy_process_group(self._host if self._borrowed else None)


def _fresh_store(launch: Launch, patience: datetime.timedelta) -> distributed.Store:
    """A part of the shared store that no earlier attempt has used.

    torchrun's store outlives its restarts, and still holds the addresses of dead processes. Its
    count of restarts can differ between machines, so the ranks agree on a random name instead:
    each asks under a token of its own, and rank 0 answers until all have confirmed.
    """
    store = next(distributed.rendezvous("env://", launch.rank, launch.size, timeout=patience))[0]
    store.set_timeout(patience)
    token = uuid.uuid4().hex
    if launch.rank:
        store.set(f"headrace/asks/{launch.rank}", token)
        token = store.get(f"headrace/answers/{token}").decode()
        store.add(f"headrace/joined/{token}", 1)
    deadline = time.monotonic() + patience.total_seconds()
    while launch.rank == 0 and store.add(f"headrace/joined/{token}", 0) < launch.size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("timed out waiting for them")
        for rank in range(1, launch.size):
            store.set(f"headrace/answers/{store.get(f'headrace/asks/{rank}').decode()}", token)
        time.sleep(0.02)
    return distributed.PrefixStore(token, store)


def rendezvous_address(launch: Launch) -> tuple[str, str]:
    """Rank 0's host and port, for launchers that do not name them."""
    job = re.sub(r"\D", "", os.environ.get("SLURM_JOB_ID", "")) or "9500"
    port = os.environ.get("MASTER_PORT", str(20000 + int(job) % 10000))
    if "MASTER_ADDR" in os.environ:
        return os.environ["MASTER_ADDR"], port
    if launch.local_size == launch.size:
        return "127.0.0.1", port
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if not nodes:
        raise SettingsError("The processes span machines. Set MASTER_ADDR to the host of rank 0.")
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0], port
