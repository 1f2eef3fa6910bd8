"""A module's buffers as they were before an update, which its forward passes change."""

from __future__ import annotations

import torch
from torch import nn


class BufferSnapshot:
    def __init__(self, root: nn.Module) -> None:
        by_type: dict[torch.dtype, list[tuple[nn.Module, str]]] = {}
        for module in root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                by_type.setdefault(buffer.dtype, []).append((module, name))
        self._groups = list(by_type.values())
        self._copies: list[tuple[torch.Tensor, ...]] = []

    @torch.no_grad()
    def take(self) -> None:
        """A GPU copies all the buffers of one type in one call."""
        self._copies = [
            torch._foreach_mul([getattr(*owner) for owner in group], 1) for group in self._groups
        ]

    def discard(self) -> None:
        self._copies = []

    def restore(self) -> None:
        for group, copies in zip(self._groups, self._copies):
            for (module, name), copy in zip(group, copies):
                setattr(module, name, copy.to(getattr(module, name).dtype))
