"""The processes of one run. This base class is the cluster of a single process."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any, ContextManager, TypeVar

import torch
from torch import nn

from headrace.errors import HeadraceError

T = TypeVar("T")

# gloo raises plain RuntimeErrors, also from inside a backward pass, so only their words tell.
_LOST_PEER = re.compile(
    r"(?i)gloo|nccl|horovod|connection (closed|reset)|time(d )?out|pair closure|Dist\w+Error"
)


class GradientSync:
    """A module whose gradients are averaged over the ranks, once per update."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def no_sync(self) -> ContextManager[Any]:
        """Wraps every micro-batch of an update but this rank's last."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """Called after the last backward pass."""


class Cluster:
    name = "one process"
    rank = 0
    size = 1

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over all ranks."""
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.gather(value)[0]

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""

    def gradient_sync(self, module: nn.Module) -> GradientSync:
        return GradientSync(module)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on any rank."""
        if self.size == 1:
            return list(flags)
        return [bool(count) for count in self.sum(torch.tensor(list(map(int, flags))))]

    def leave(self) -> None:
        pass

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.leave()
        elif self.size > 1 and isinstance(error, RuntimeError) and _LOST_PEER.search(repr(error)):
            raise HeadraceError(
                f"Process {self.rank} lost touch with another. Look for the cause below and in "
                f"that one's output, then launch again with --resume.\n{str(error)[:1000]}"
            ) from None
