"""Logistic regression on fixed features, with its regularisation chosen by cross-validation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from headrace.tasks.lbfgs import minimise

FOLDS = 5
STRENGTHS = tuple(10 ** (power / 2) for power in range(2, -13, -1))
"""Factors on half the squared weights, beside a mean loss over features of unit variance."""
MOST_SEARCHED, MOST_SEARCHED_CLASSES = 5000, 200
"""Images and classes in the search for a strength. The fits at that strength use them all."""
ROUGH, FINE = 0.2, 0.01
"""The relative tolerances of a fold's fit and of the final one, times the images per class."""
LONGEST_STEP, STEP_ROWS = 6.0, 128
"""The most that a step may move a logit of so many images. Overshooting is slow to undo."""
CHUNK_LOGITS = 1 << 21
AXES, AXES_ROWS = 128, 1024
"""The preconditioner evens out this many principal axes, which it finds from so many images."""


class Fit(NamedTuple):
    weight: Tensor
    bias: Tensor
    strength: float
    held_out: Tensor
    """Each image's outputs from a fit that left it out."""
    loss: float


def fit_logistic(
    features: Tensor, targets: Tensor, classes: int, weights: Tensor, folds: np.ndarray
) -> Fit:
    """`targets` are classes, or rows of 0 and 1. `weights` and `folds` have a value per image."""
    centre = features.mean(dim=0)
    scale = features.var(dim=0, unbiased=False).mean().sqrt().clamp_min(1e-12)
    inputs = functional.pad(features, (0, 1), value=1.0)  # the last weight is the bias
    inputs[:, :-1].sub_(centre).div_(scale)
    in_fold = [torch.from_numpy(np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    with tqdm(desc="Fitting the probe", leave=False, unit="pass", delay=1, disable=None) as bar:
        whole = _Problem(inputs, targets, weights, classes, in_fold, *_principal_axes(inputs), bar)
        strength, held_out, start = _search(whole)
        bar.set_postfix_str("on all the images")
        is_quick = len(inputs) * classes < CHUNK_LOGITS
        head = whole.solve(torch.cat(in_fold), strength, start, 1e-5 if is_quick else FINE)
    loss, _ = whole.loss(head, torch.cat(in_fold), wants_gradient=False)
    weight = head[:, :-1] / scale
    return Fit(weight, head[:, -1] - weight @ centre, strength, held_out, loss)


def assign_folds(labels: np.ndarray, groups: np.ndarray | None, keys: np.ndarray) -> np.ndarray:
    """Each class is spread evenly, in the order of the random `keys`; or each group stays whole."""
    if groups is not None and len(np.unique(groups)) >= FOLDS:
        return np.unique(groups, return_inverse=True)[1] % FOLDS
    order = np.lexsort((keys, labels if labels.ndim == 1 else labels.argmax(axis=1)))
    folds = np.empty(len(labels), np.int64)
    folds[order] = np.arange(len(labels)) % FOLDS
    return folds


class _Problem(NamedTuple):
    inputs: Tensor
    targets: Tensor
    weights: Tensor
    classes: int
    in_fold: Sequence[Tensor]
    """The rows of each."""
    axes: Tensor
    variances: Tensor
    bar: tqdm

    def loss(self, head: Tensor, rows: Tensor, wants_gradient: bool = True) -> tuple[float, Tensor]:
        """The mean, and its gradient. Only a chunk's logits are held at a time."""
        loss, gradient, total = 0.0, torch.zeros_like(head), self.weights[rows].sum()
        for chunk in rows.split(max(CHUNK_LOGITS // self.classes, 1)):
            inputs, weights = self.inputs[chunk], self.weights[chunk] / total
            losses, errors = _losses_and_errors(inputs @ head.T, self.targets[chunk])
            loss += float(losses.double() @ weights.double())
            if wants_gradient:
                gradient.addmm_(errors.mul_(weights[:, None]).T, inputs)
        self.bar.update()
        return loss, gradient

    def solve(self, rows: Tensor, strength: float, start: Tensor, tolerance: float) -> Tensor:
        penalty = functional.pad(torch.full((start.shape[1] - 1,), strength), (0, 1))
        # A logit's curvature is p (1 - p), which falls from about 1 / classes as the fit improves.
        curvature = 0.3 / (self.classes if self.targets.ndim == 1 else 2)
        gains = 1 / (curvature * self.variances + strength)

        def objective(head: Tensor) -> tuple[float, Tensor]:
            loss, gradient = self.loss(head, rows)
            pull = head * penalty
            return loss + float((head * pull).sum()) / 2, gradient.add_(pull)

        def precondition(gradient: Tensor) -> Tensor:
            step = (gradient @ self.axes.T * (gains - gains[-1])) @ self.axes + gradient * gains[-1]
            step[:, -1] = gradient[:, -1] / curvature
            return step

        def length(step: Tensor) -> float:
            return float((_some(self.inputs, STEP_ROWS) @ step.T).abs().max()) / LONGEST_STEP

        tolerance *= self.classes / max(len(rows), 1)
        return minimise(objective, precondition, length, start, tolerance)

    def cross_validate(
        self, strength: float, starts: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Each image's logits from the fit without its fold, and those fits."""
        logits, heads = torch.zeros(len(self.inputs), self.classes), []
        for number, (fold, start) in enumerate(zip(self.in_fold, starts)):
            self.bar.set_postfix_str(
                f"L2 {strength:.2g}, fold {number + 1} of {len(starts)}", False
            )
            rest = torch.cat([fold[:0], *self.in_fold[:number], *self.in_fold[number + 1 :]])
            heads.append(self.solve(rest, strength, start, ROUGH))
            logits[fold] = self.inputs[fold] @ heads[-1].T
        return logits, heads

    def sample(self) -> _Problem:
        """Of many classes, some whole ones, since how many images each has decides the strength."""
        rows = torch.randperm(len(self.inputs), generator=torch.Generator().manual_seed(0))
        targets, classes = self.targets, self.classes
        if targets.ndim == 1 and classes > MOST_SEARCHED_CLASSES:
            chosen = list(dict.fromkeys(targets[rows].tolist()))[:MOST_SEARCHED_CLASSES]
            numbers, classes = torch.full((classes,), -1), len(chosen)
            numbers[chosen] = torch.arange(classes)
            targets = numbers[targets]
            rows = rows[targets[rows] >= 0]
        rows = rows[:MOST_SEARCHED]
        in_fold = [torch.isin(rows, fold).nonzero()[:, 0] for fold in self.in_fold]
        part = self.inputs[rows], targets[rows], self.weights[rows]
        return _Problem(*part, classes, in_fold, self.axes, self.variances, self.bar)


def _some(rows: Tensor, most: int) -> Tensor:
    return rows[:: -(-len(rows) // most)]


def _principal_axes(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """And the variance along each."""
    rows = functional.pad(_some(inputs, AXES_ROWS)[:, :-1], (0, 1)).nan_to_num()
    _, spreads, axes = torch.linalg.svd(rows, full_matrices=False)
    return axes[:AXES], spreads[:AXES].square() / len(rows)


def _losses_and_errors(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's loss, and its gradient by the logits."""
    if targets.ndim == 2:
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.sum(dim=1), logits.sigmoid() - targets
    own, logs = (torch.arange(len(targets)), targets), logits.log_softmax(dim=1)
    losses, errors = -logs[own], logs.clamp_min_(-50).exp_()  # denormal numbers are slow
    errors[own] -= 1
    return losses, errors


def _search(whole: _Problem) -> tuple[float, Tensor, Tensor]:
    """A strength, the held-out logits under it, and a start for the final fit.

    It goes from the strongest down, each fit starting at the last, until the held-out loss rises.
    """
    count, is_single = len(whole.inputs), whole.targets.ndim == 1
    heads = [torch.zeros(whole.classes, whole.inputs.shape[1])] * len(whole.in_fold)
    if count > MOST_SEARCHED or (is_single and whole.classes > MOST_SEARCHED_CLASSES):
        sample = whole.sample()
        strength = _search(sample)[0] * len(sample.inputs) / count  # the same prior
        logits, heads = whole.cross_validate(strength, heads)
        return strength, logits, torch.stack(heads).mean(dim=0)
    # A class that lies in one fold is unknown to the fit that predicts it, at any strength.
    judged = whole.weights
    if is_single:
        counts = [whole.targets[fold].bincount(minlength=whole.classes) for fold in whole.in_fold]
        judged = judged * (torch.stack(counts).count_nonzero(dim=0) > 1)[whole.targets]
    if not judged.any():
        return 0.01, torch.zeros(count, whole.classes), heads[0]
    best, lowest = None, float("inf")
    for strength in STRENGTHS:
        logits, heads = whole.cross_validate(strength, heads)
        loss = float(_losses_and_errors(logits, whole.targets)[0] @ judged)
        if best and loss >= lowest:
            break
        best, lowest = (strength, logits, torch.stack(heads).mean(dim=0)), loss
    assert best
    return best
