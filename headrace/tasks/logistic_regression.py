"""Logistic regression on fixed features, with its regularisation chosen by cross-validation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from headrace.config.launch import has_bfloat16
from headrace.tasks.lbfgs import minimise

FOLDS = 5
STRENGTHS = tuple(10 ** (power / 2) for power in range(2, -13, -1))
"""Factors on half the squared weights, beside a mean loss over features of unit variance."""
MOST_SEARCHED, MOST_SEARCHED_CLASSES = 5000, 200
"""Images and classes in the search for a strength. The fits at that strength use them all."""
ROUGH, FINE = 0.2, 1e-5
"""Relative tolerances, times the images per class. Only a small problem's final fit is fine."""
LONGEST_STEP, STEP_ROWS = 6.0, 128
"""The most that a step may move a logit of so many images. Overshooting is slow to undo."""
CHUNK = 1024
FEW_LOGITS = 1 << 19
"""Images times classes, below which a problem is small."""
STRIDES = (1, 2, 3, 4, 6)
"""Multiples of the first step, the best of which is the start."""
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
    if classes > MOST_SEARCHED_CLASSES and has_bfloat16():  # products then take most of the time
        inputs = inputs.bfloat16()
    in_fold = [torch.from_numpy(np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    with tqdm(desc="Fitting the probe", leave=False, unit="pass", delay=1, disable=None) as bar:
        whole = _Problem(inputs, targets, weights, classes, in_fold, *_principal_axes(inputs), bar)
        strength, held_out, start = _search(whole)
        bar.set_postfix_str("on all the images")
        tolerance = FINE if len(inputs) * classes < FEW_LOGITS else ROUGH
        head = whole.solve(torch.cat(in_fold), strength, start, tolerance)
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
        head = head.to(self.inputs.dtype)
        for chunk in rows.split(CHUNK):
            inputs, weights = self.inputs[chunk], self.weights[chunk] / total
            losses, errors = _losses_and_errors(_logits(inputs, head), self.targets[chunk])
            loss += float(losses.double() @ weights.double())
            if wants_gradient:
                gradient += errors.mul_(weights[:, None]).to(inputs.dtype).T @ inputs
        self.bar.update()
        return loss, gradient

    def solve(self, rows: Tensor, strength: float, start: Tensor, tolerance: float) -> Tensor:
        penalty = functional.pad(torch.full((start.shape[1] - 1,), strength), (0, 1))
        # A logit's curvature is p (1 - p), which falls from about 1 / classes as the fit improves.
        curvature = 0.3 / (self.classes if self.targets.ndim == 1 else 2)
        gains = 1 / (curvature * self.variances + strength)

        def objective(head: Tensor, among: Tensor = rows) -> tuple[float, Tensor]:
            loss, gradient = self.loss(head, among)
            pull = head * penalty
            return loss + float((head * pull).sum()) / 2, gradient.add_(pull)

        def precondition(gradient: Tensor) -> Tensor:
            step = (gradient @ self.axes.T * (gains - gains[-1])) @ self.axes + gradient * gains[-1]
            step[:, -1] = gradient[:, -1] / curvature
            return step

        def length(step: Tensor) -> float:
            return float(_logits(_some(self.inputs, STEP_ROWS), step).abs().max()) / LONGEST_STEP

        if len(rows) * self.classes > FEW_LOGITS and not start.any():
            step, some = -precondition(objective(start)[1]), _some(rows, STEP_ROWS)
            starts = (step * (stride / max(1, length(step))) for stride in STRIDES)
            start = min(starts, key=lambda head: objective(head, some)[0])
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
            logits[fold] = _logits(self.inputs[fold], heads[-1])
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


def _logits(inputs: Tensor, head: Tensor) -> Tensor:
    return (inputs @ head.to(inputs.dtype).T).float()


def _some(rows: Tensor, most: int) -> Tensor:
    return rows[:: -(-len(rows) // most)]


def _principal_axes(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """And the variance along each."""
    rows = functional.pad(_some(inputs, AXES_ROWS)[:, :-1].float(), (0, 1)).nan_to_num()
    _, spreads, axes = torch.linalg.svd(rows, full_matrices=False)
    return axes[:AXES], spreads[:AXES].square() / len(rows)


def _losses_and_errors(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's loss, and its gradient by the logits, which may take their place."""
    if targets.ndim == 2:
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.sum(dim=1), logits.sigmoid() - targets
    logits = logits.sub_(logits.amax(dim=1, keepdim=True))
    own = logits.gather(1, targets[:, None])[:, 0]
    errors = logits.clamp_min_(-50).exp_()  # denormal numbers are slow
    totals = errors.sum(dim=1, keepdim=True)
    errors.scatter_add_(1, targets[:, None], -totals).div_(totals)
    return totals[:, 0].log() - own, errors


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
        loss = float(_losses_and_errors(logits.clone(), whole.targets)[0] @ judged)
        if best and loss >= lowest:
            break
        best, lowest = (strength, logits, torch.stack(heads).mean(dim=0)), loss
    assert best
    return best
