"""Logistic regression on fixed features, with its regularisation chosen by cross-validation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

FOLDS = 5
STRENGTHS = tuple(10 ** (power / 2) for power in range(2, -13, -1))
"""Factors on half the squared weights, beside a mean loss over features of unit variance."""
MOST_SEARCHED = 5000
"""Images in the search for a strength. The fits at that strength use them all."""


class Fit(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor
    strength: float
    held_out: torch.Tensor
    """Each image's outputs from a fit that left it out."""
    loss: float


def fit_logistic(
    features: torch.Tensor,
    targets: torch.Tensor,
    classes: int,
    weights: torch.Tensor,
    folds: np.ndarray,
) -> Fit:
    """`targets` are classes, or rows of 0 and 1. `weights` and `folds` have a value per image."""
    centre = features.mean(dim=0)
    centred = features - centre
    scale = centred.square().mean().sqrt().clamp_min(1e-12)
    whole = _Problem(centred.div_(scale), targets, weights, classes)
    in_fold = [torch.from_numpy(folds == fold) for fold in np.unique(folds)]
    strength, held_out, start = _search(whole, in_fold)
    weight, bias = whole.solve(strength, start, iterations=300)
    weight, bias = weight / scale, bias - weight @ centre / scale
    loss = _mean_loss(features @ weight.T + bias, targets, weights)
    return Fit(weight, bias, strength, held_out, float(loss))


def assign_folds(labels: np.ndarray, groups: np.ndarray | None, keys: np.ndarray) -> np.ndarray:
    """Each class is spread evenly, in the order of the random `keys`; or each group stays whole."""
    if groups is not None and len(np.unique(groups)) >= FOLDS:
        return np.unique(groups, return_inverse=True)[1] % FOLDS
    order = np.lexsort((keys, labels if labels.ndim == 1 else labels.argmax(axis=1)))
    folds = np.empty(len(labels), np.int64)
    folds[order] = np.arange(len(labels)) % FOLDS
    return folds


def _mean_loss(logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if targets.ndim == 1:
        losses = functional.cross_entropy(logits, targets, reduction="none")
    else:
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(
            dim=1
        )
    return losses @ weights / weights.sum()


class _Problem(NamedTuple):
    features: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor
    classes: int

    def part(self, rows: torch.Tensor) -> _Problem:
        return _Problem(self.features[rows], self.targets[rows], self.weights[rows], self.classes)

    def solve(
        self, strength: float, start: list[torch.Tensor] | None, iterations: int = 40
    ) -> list[torch.Tensor]:
        zeros = [torch.zeros(self.classes, self.features.shape[1]), torch.zeros(self.classes)]
        weight, bias = (each.clone().requires_grad_() for each in start or zeros)
        optimizer = torch.optim.LBFGS(
            [weight, bias],
            max_iter=iterations,
            tolerance_grad=1e-5,
            tolerance_change=1e-7,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> torch.Tensor:
            optimizer.zero_grad()
            logits = functional.linear(self.features, weight, bias)
            loss = (
                _mean_loss(logits, self.targets, self.weights)
                + strength / 2 * weight.square().sum()
            )
            loss.backward()
            return loss.detach()

        optimizer.step(objective)
        return [weight.detach(), bias.detach()]


def _search(
    whole: _Problem, in_fold: list[torch.Tensor]
) -> tuple[float, torch.Tensor, list[torch.Tensor] | None]:
    """From the strongest down, each fit starting at the last, until the held-out loss rises."""
    count = len(whole.features)
    if count > MOST_SEARCHED:
        rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST_SEARCHED]
        strength, _, start = _search(whole.part(rows), [fold[rows] for fold in in_fold])
        strength *= MOST_SEARCHED / count  # the same prior, against more evidence
        logits, fits = _cross_validate(whole, in_fold, strength, [start] * len(in_fold))
        return strength, logits, fits[0]
    # A class that lies in one fold is unknown to the fit that predicts it, at any strength.
    judged = torch.ones(count)
    if whole.targets.ndim == 1:
        spread = sum(whole.targets[fold].bincount(minlength=whole.classes) > 0 for fold in in_fold)
        judged = (torch.as_tensor(spread)[whole.targets] > 1).float()
    if not judged.any():
        return 0.01, torch.zeros(count, whole.classes), None
    fits, best, lowest = [None] * len(in_fold), None, float("inf")
    for strength in STRENGTHS:
        logits, fits = _cross_validate(whole, in_fold, strength, fits)
        loss = float(_mean_loss(logits, whole.targets, whole.weights * judged))
        if best and loss >= lowest:
            break
        best, lowest = (strength, logits, fits[0]), loss
    assert best
    return best


def _cross_validate(
    whole: _Problem, in_fold: list[torch.Tensor], strength: float, starts: list
) -> tuple[torch.Tensor, list]:
    logits = torch.zeros(len(whole.features), whole.classes)
    fits = [whole.part(~fold).solve(strength, start) for fold, start in zip(in_fold, starts)]
    for fold, fit in zip(in_fold, fits):
        logits[fold] = functional.linear(whole.features[fold], *fit)
    return logits, fits
