"""Muon (Jordan et al.): momentum, orthogonalised, for the weight matrices of a model's body."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim

QUINTIC = 3.4445, -4.7750, 2.0315
"""The published coefficients. They take each singular value quickly to near 1, never exactly."""


class Muon(optim.SGD):
    """Groups that are not marked `is_matrix` take plain SGD."""

    def __init__(
        self, groups: Any, muon_momentum: float, steps: int, normalize: bool, **sgd: Any
    ) -> None:
        super().__init__(groups, **sgd)
        self._momentum, self._steps, self._normalize = muon_momentum, steps, normalize

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["is_matrix"] else ():
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # so that SGD passes it over
        super().step()

    def _update(self, weight: Tensor, gradient: Tensor, lr: float, decay: float) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        velocity = state["momentum_buffer"].mul_(self._momentum).add_(gradient)
        nesterov = gradient.add(velocity, alpha=self._momentum).flatten(1)
        rows, columns = nesterov.shape
        weight.mul_(
            rows**0.5 / weight.norm().clamp_min(1e-12) if self._normalize else 1 - lr * decay
        )
        direction = orthogonalised(nesterov, self._steps).view(weight.shape)
        weight.add_(direction, alpha=-lr * max(rows / columns, 1) ** 0.5)


def orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """By Newton-Schulz iteration. In float32, as bfloat16 is slow where it is only emulated."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, steps).T.contiguous()
    (a, b, c), x = QUINTIC, matrix / matrix.norm().clamp_min(1e-20)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
