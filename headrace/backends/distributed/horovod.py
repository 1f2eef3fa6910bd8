"""Horovod, under horovodrun, mpirun or poprun."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from headrace.backends.distributed.cluster import Cluster, GradientSync
from headrace.config.launch import Launch
from headrace.errors import SettingsError, first_line

T = TypeVar("T")


class HorovodGradientSync(GradientSync):
    def __init__(self, module: nn.Module, horovod: Any) -> None:
        super().__init__(module)
        self._horovod = horovod

    def finish(self) -> None:
        """One message for all the gradients, so that their order never depends on timing."""
        parameters = [p for p in self.module.parameters() if p.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        used = torch.tensor([float(p.grad is not None) for p in parameters])
        parts = [*(g.reshape(-1) for g in gradients), used.to(gradients[0], non_blocking=True)]
        mean = self._horovod.allreduce(torch.cat(parts), name="gradients")
        *means, used = mean.split([len(part) for part in parts])
        for i, (parameter, gradient) in enumerate(zip(parameters, gradients)):
            if parameter.grad is not None or used[i]:
                parameter.grad = gradient.copy_(means[i].view(gradient.shape))


class HorovodCluster(Cluster):
    def __init__(self, launch: Launch, timeout: int) -> None:
        try:
            import horovod.torch as horovod
        except ImportError as error:
            raise SettingsError(
                f"Horovod is not usable here ({first_line(error)}). Install conda-forge's build, "
                "or use --engine ddp."
            ) from None
        os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", str(max(timeout // 2, 1)))
        os.environ.setdefault("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", str(timeout))
        horovod.init()
        if horovod.size() != launch.size:
            raise SettingsError(
                f"{launch.launcher} started {launch.size} processes, but Horovod sees "
                f"{horovod.size()}. Launch with horovodrun or mpirun, or use --engine ddp."
            )
        self._horovod, self.rank, self.size = horovod, horovod.rank(), horovod.size()
        self.name = f"{self.size} processes (Horovod)"

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return self._horovod.allreduce(values, op=self._horovod.Sum)

    def gather(self, value: T) -> list[T]:
        return self._horovod.allgather_object(value)

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        dense = {str(i): tensor.detach().contiguous() for i, tensor in enumerate(tensors)}
        self._horovod.broadcast_parameters(dense, root_rank=0)
        for tensor, received in zip(tensors, dense.values()):
            tensor.detach().copy_(received)

    def gradient_sync(self, module: nn.Module) -> GradientSync:
        return HorovodGradientSync(module, self._horovod)

    def leave(self) -> None:
        self.sum(torch.zeros(1))  # no rank may shut Horovod down while another still needs it
        self._horovod.shutdown()
