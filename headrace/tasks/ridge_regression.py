"""Ridge regression on fixed features, with its regularisation chosen by cross-validation."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from headrace.tasks.logistic_regression import Fit

STRENGTHS = torch.logspace(2, -6, 33, dtype=torch.float64)
"""Factors on the squared weights, beside a mean squared error over features of unit variance."""
CHUNK = 8192


def fit_ridge(features: Tensor, targets: Tensor, folds: np.ndarray) -> Fit:
    """`targets` is (images, targets), and each target gets a strength of its own."""
    centre = features.mean(dim=0)
    scale = (features - centre).square().mean().sqrt().clamp_min(1e-12)
    ones, width = torch.ones(len(features), 1), features.shape[1]
    table = torch.cat([(features - centre) / scale, targets.float(), ones], dim=1)
    in_fold = [torch.from_numpy(folds == fold) for fold in np.unique(folds)]
    moments = [_moments(table[fold]) for fold in in_fold]
    whole = torch.stack(moments).sum(dim=0)

    held_out = torch.zeros(len(STRENGTHS), *targets.shape)
    for fold, own in zip(in_fold, moments):
        weights, biases = _solve(whole - own, width)
        held_out[:, fold] = table[fold, :width] @ weights + biases[:, None]
    best, each = (held_out - targets).square().mean(dim=1).argmin(dim=0), range(targets.shape[1])

    weights, biases = _solve(whole, width)
    weight = weights[best, :, each] / scale
    bias = biases[best, each] - weight @ centre
    loss = (features @ weight.T + bias - targets).square().mean()
    return Fit(
        weight, bias, float(STRENGTHS[best].median()), held_out[best, :, each].T, float(loss)
    )


def _moments(rows: Tensor) -> Tensor:
    return sum((part.double().T @ part.double() for part in rows.split(CHUNK)), torch.zeros(()))


def _solve(moments: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """For every strength at once, (strengths, features, targets) and (strengths, targets).

    `moments` are the sums of products of the features, the targets and a column of ones.
    """
    means = moments[-1, :-1] / moments[-1, -1]
    covariance = moments[:-1, :-1] / moments[-1, -1] - means.outer(means)
    variances, axes = torch.linalg.eigh(covariance[:width, :width])
    shrunk = axes.T @ covariance[:width, width:] / (variances + STRENGTHS[:, None])[..., None]
    weights = axes @ shrunk
    return weights.float(), (means[width:] - means[:width] @ weights).float()
