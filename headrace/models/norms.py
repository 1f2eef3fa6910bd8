"""Swapping a model's batch norms for group norms, or for nothing."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import nn

log = logging.getLogger(__name__)


class GroupNorm(nn.GroupNorm):
    """timm folds the activation into its norm layers, so the replacement has to carry it on.

    With `strided`, channel c is in group c % groups, as in an IPU's faster group norm.
    """

    def __init__(
        self, groups: int, channels: int, eps: float, then: nn.Module, strided: bool = False
    ) -> None:
        super().__init__(max(n for n in range(1, groups + 1) if channels % n == 0), channels, eps)
        self.then, self.strided = then, strided

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.strided:
            return self.then(super().forward(input))
        grouped = input.unflatten(1, (-1, self.num_groups)).transpose(1, 2).flatten(1, 2)
        weight, bias = (p.view(-1, self.num_groups).t().flatten() for p in (self.weight, self.bias))
        output = nn.functional.group_norm(grouped, self.num_groups, weight, bias, self.eps)
        return self.then(output.unflatten(1, (self.num_groups, -1)).transpose(1, 2).flatten(1, 2))


def replace_norms(
    model: nn.Module,
    kind: str,
    groups: int,
    eps: float | None,
    momentum: float,
    strided: bool = False,
) -> None:
    """Where `groups` does not divide a layer's channels, the largest count below it that does."""
    found: list[tuple[nn.Module, str, Any]] = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.BatchNorm2d)
    ]
    if kind != "batch" and not found:
        log.warning(f"The model has no batch norm, so norm_type {kind} changes nothing.")
    for parent, name, norm in found:
        norm.eps, norm.momentum = eps or norm.eps, momentum
        replacement: nn.Module = nn.Sequential(*norm.children())
        if kind == "group":
            replacement = GroupNorm(groups, norm.num_features, norm.eps, replacement, strided)
            if norm.affine:
                replacement.weight = norm.weight  # a residual branch's last scale starts at zero
        if kind != "batch":
            setattr(parent, name, replacement)
