"""L-BFGS for a convex loss whose curvature is roughly known.

torch's takes no preconditioner and no limit on a step, and so needs several times as many steps.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

import torch
from torch import Tensor

HISTORY, MOST_STEPS = 8, 300
ROUNDING = 1e-7
"""The least relative change of a loss that float32 can show."""


def minimise(
    loss_and_gradient: Callable[[Tensor], tuple[float, Tensor]],
    precondition: Callable[[Tensor], Tensor],
    length: Callable[[Tensor], float],
    point: Tensor,
    tolerance: float,
) -> Tensor:
    """`precondition` multiplies by a guess at the inverse Hessian. No step's `length` is over 1.
    It ends when a further step promises to lower the loss by less than `tolerance` of it."""
    history: collections.deque[tuple[Tensor, Tensor, float]] = collections.deque(maxlen=HISTORY)
    (loss, gradient), scale = loss_and_gradient(point), 1.0
    for _ in range(MOST_STEPS):
        step, shares = -gradient, []
        for moved, change, curvature in reversed(history):
            shares.append(_dot(moved, step) / curvature)
            step.sub_(change, alpha=shares[-1])
        step = precondition(step) * scale
        for moved, change, curvature in history:
            step.add_(moved, alpha=shares.pop() - _dot(change, step) / curvature)
        if history and -_dot(gradient, step) < tolerance * loss:
            break
        step /= max(1, length(step))
        while True:
            slope = _dot(gradient, step)
            if not -slope > ROUNDING * loss:
                return point
            next_loss, next_gradient = loss_and_gradient(point + step)
            if next_loss <= loss + 1e-4 * slope:
                break
            step *= max(0.1, slope / (2 * (slope + loss - next_loss)))  # a parabola's minimum
            if history and -_dot(gradient, step) < tolerance * loss:
                return point
        change = next_gradient - gradient
        if (curvature := _dot(step, change)) > 0:
            history.append((step, change, curvature))
            scale = curvature / _dot(change, precondition(change))
        point, loss, gradient = point + step, next_loss, next_gradient
    return point


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.flatten(), second.flatten()))
