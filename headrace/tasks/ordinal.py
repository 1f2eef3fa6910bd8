"""Grades: one class for each image, where the classes are in order and a near miss costs less."""

from __future__ import annotations

import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.datasets.sources.base import Source
from headrace.errors import DatasetError, counted, some_of
from headrace.tasks import metrics
from headrace.tasks.base import Choice, Scatter, Scores, Section, Summary, Table, Task
from headrace.tasks.classification import Classification, CrossEntropy
from headrace.tasks.logistic_regression import Fit
from headrace.tasks.regression import against_median
from headrace.tasks.ridge_regression import fit_ridge

MOST_TABULATED, LONGEST_HEADING = 12, 8


class OrderedCrossEntropy(CrossEntropy):
    """Cross-entropy, plus the squared gaps between the cumulative distributions: the ranked
    probability score. Both are proper scoring rules, so the outputs remain probabilities."""

    def log_loss(self, log_probabilities: Tensor, targets: Tensor) -> Tensor:
        grades = torch.arange(targets.shape[1], device=targets.device)
        at_most = (grades[:, None] <= grades).to(targets.dtype)
        gaps = ((log_probabilities.exp() - targets)[:, :, None] * at_most).sum(dim=1)
        return super().log_loss(log_probabilities, targets) + (gaps * gaps).sum(dim=1)


@dataclass
class Ordinal(Classification):
    """`classes` are from the lowest grade up, and errors are counted in grades."""

    median: int

    criterion, errors_title = OrderedCrossEntropy, "Largest errors"
    errors_order = "by how many grades off they are, and then by the model's confidence"

    @classmethod
    def of(cls, training_set: Source) -> Task:
        grades = np.sort(training_set.labels)
        return cls(list(training_set.classes), int(grades[(len(grades) - 1) // 2]))

    def align(self, source: Source) -> Source:
        ranks = [self.classes.index(name) for name in source.classes if name in self.classes]
        if source.task == self.name and ranks != sorted(ranks):
            raise DatasetError(
                f"The grades of {source.path} are in another order than the model's, which is "
                f"{some_of(self.classes, 12)}. Give that as class_order."
            )
        return super().align(source)

    def automatic_settings(self, source: Source) -> Iterator[Choice]:
        yield Choice("best_metric", "quadratic_kappa", "top-1 ignores how far off a grade is")

    def fit_probe(
        self, features: Tensor, labels: np.ndarray, folds: np.ndarray, balance: bool
    ) -> Fit:
        """A ridge regression on the grade's number gives one scale for all the grades. A logistic
        regression on its out-of-fold values then divides that scale among them."""
        scale = fit_ridge(features, torch.from_numpy(labels[:, None].astype(np.float32)), folds)
        cuts = super().fit_probe(scale.held_out, labels, folds, balance)
        weight, bias = cuts.weight @ scale.weight, cuts.weight @ scale.bias + cuts.bias
        return cuts._replace(weight=weight, bias=bias, strength=scale.strength)

    def metrics(self, scores: Scores) -> dict[str, Any]:
        labels, said = scores.labels.astype(np.float64), scores.columns["output"]
        errors = metrics.regression_metrics(labels[:, None], said[:, None], self.median)
        by_chance = labels.var() + said.var() + (labels.mean() - said.mean()) ** 2
        kappa = 1 - float(np.mean((labels - said) ** 2) / by_chance) if by_chance else None
        own = {key: errors[key] for key in ("mae", "mae_interval", "baseline_mae")}
        return {**super().metrics(scores), "quadratic_kappa": kappa, **own}

    def describe(self, summary: Summary) -> str:
        return f"quadratic kappa {_kappa(summary)}, {super().describe(summary)}"

    def details(self, summary: Summary) -> dict[str, str]:
        own = {"quadratic kappa": _kappa(summary), "MAE in grades": f"{summary['mae']:.2f}"}
        return {**own, **super().details(summary)}

    def baselines(self, summary: Summary) -> dict[str, str]:
        own = {"MAE in grades by always answering the median": f"{summary['baseline_mae']:.2f}"}
        return {**own, **super().baselines(summary)}

    def warnings(self, summary: Summary) -> Iterator[str]:
        yield from against_median(summary, f"the median grade, '{self.classes[self.median]}'")
        yield from self._never_predicted(summary)

    def sections(self, scores: Scores) -> list[Section]:
        title, said, count = (
            "Predicted against true grades",
            scores.columns["output"],
            len(self.classes),
        )
        if count > MOST_TABULATED:
            return [Scatter(f"{title}, numbered from 0", scores.labels, said, self.median)]
        cells = np.bincount(scores.labels * count + said, minlength=count**2).reshape(count, count)
        names = headings = self.names
        if max(map(len, names)) > LONGEST_HEADING:
            headings = [f"({letter})" for letter in string.ascii_lowercase[:count]]
            names = list(map("{} {}".format, headings, names))
        rows = [[name, *(f"{n:,}" for n in row)] for name, row in zip(names, cells)]
        note = "A row for each true grade, and a column for each predicted one."
        return [Table(title, ["True", *headings], rows, note=note)]

    def errors(self, scores: Scores) -> np.ndarray:
        """By the distance in grades, and then by the model's confidence."""
        distance = np.abs(scores.columns["output"] - scores.labels)
        return np.where(distance > 0, distance + scores.columns["confidence"], 0)

    def error_text(self, scores: Scores, row: int) -> str:
        distance = abs(int(scores.columns["output"][row] - scores.labels[row]))
        return f"{counted(distance, 'grade')} off"


def _kappa(summary: Summary) -> str:
    kappa = summary["quadratic_kappa"]
    return "undefined" if kappa is None else f"{kappa:.3f}"
