"""One number for each image, or several.

The model learns standardised targets. Whatever a user sees is in the labels' own units.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headrace.config.sections.objective import ObjectiveSpec
from headrace.datasets.sources.base import Source, with_labels
from headrace.errors import DatasetError, SettingsError, some_of
from headrace.models.classifier import run_model
from headrace.tasks import metrics
from headrace.tasks.base import (
    Choice,
    Columns,
    Loss,
    Scatter,
    Scores,
    Section,
    Summary,
    Table,
    Task,
    Threshold,
)
from headrace.tasks.logistic_regression import Fit
from headrace.tasks.ridge_regression import fit_ridge

log = logging.getLogger(__name__)

DOUBTFUL = 3
"""Times the root mean square of the probe's errors."""
MOST_PLOTS = 12
FINEST = 1e-4
"""In standard deviations. Where float32 cannot tell values so close apart, outputs are float64."""


class SquaredError(Loss):
    def per_image(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = outputs - targets
        return (errors * errors).mean(dim=1)

    def divergence(self, outputs: Tensor, taught: Tensor) -> Tensor:
        return self.per_image(outputs, taught)


class InLabelUnits(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.standardised_model, self.training = model, model.training
        is_coarse = (np.spacing(np.abs(mean).astype(np.float32)) > FINEST * np.array(std)).any()
        dtype = torch.float64 if is_coarse else torch.float32
        self.register_buffer("mean", torch.tensor(mean, dtype=dtype))
        self.register_buffer("std", torch.tensor(std, dtype=dtype))

    def forward(self, images: Tensor) -> Tensor:
        outputs = run_model(self.standardised_model, images).to(self.mean.dtype)
        return outputs * self.std.to(outputs.device) + self.mean.to(outputs.device)


@dataclass
class Regression(Task):
    """`classes` names the targets."""

    mean: list[float]
    std: list[float]
    median: list[float]

    metric, title, has_shares = "mae", "MAE", False
    output_name, errors_title = "predictions", "Largest errors"
    errors_order = "by how far off they are (for several targets, the RMS in standard deviations)"
    doubts_order = "the probe's error on the image, in multiples of its RMSE"

    @classmethod
    def of(cls, training_set: Source) -> Task:
        labels = training_set.labels
        spread = labels.std(axis=0)
        facts = labels.mean(axis=0), np.where(spread > 0, spread, 1), np.median(labels, axis=0)
        return cls(list(training_set.classes), *(each.tolist() for each in facts))

    def with_baseline_of(self, training_set: Source) -> Task:
        return replace(self, median=np.median(training_set.labels, axis=0).tolist())

    def data_settings(self) -> dict[str, Any]:
        return {"task": self.name}

    def align(self, source: Source) -> Source:
        """Targets are matched by name."""
        if source.task != self.name:
            raise DatasetError(
                f"The model predicts numbers, and {source.path} was read as classes. Open it with "
                "task regression."
            )
        if {*self.classes} <= {*source.classes}:
            columns = [source.classes.index(name) for name in self.classes]
        elif len(source.classes) == len(self.classes) == 1:
            log.warning(
                f"Taking {source.classes[0]} of {source.path} for the model's {self.classes[0]}."
            )
            columns = [0]
        else:
            raise DatasetError(
                f"The model predicts {some_of(self.classes)}, and {source.path} gives "
                f"{some_of(source.classes)}. Name the model's targets as label_column."
            )
        view = with_labels(source, source.labels[:, columns])
        view.classes = list(self.classes)
        return view

    def can_reuse_head(self, earlier: Task) -> bool:
        return isinstance(earlier, Regression) and replace(earlier, median=self.median) == self

    def automatic_settings(self, source: Source) -> Iterator[Choice]:
        if len(self.classes) > 1:
            yield Choice("best_metric", "r2", "MAE would favour the target with the largest units")

    def targets(self, source: Source) -> Source:
        return with_labels(source, self.standardised(torch.from_numpy(source.labels)).numpy())

    def standardised(self, values: Tensor) -> Tensor:
        return (values - values.new_tensor(self.mean)) / values.new_tensor(self.std)

    def in_label_units(self, model: nn.Module) -> nn.Module:
        return InLabelUnits(model, self.mean, self.std)

    def loss(self, source: Source, spec: ObjectiveSpec, balance: bool) -> Loss:
        return SquaredError()

    def fit_probe(
        self, features: Tensor, labels: np.ndarray, folds: np.ndarray, balance: bool
    ) -> Fit:
        return fit_ridge(features, self.standardised(torch.from_numpy(labels)).float(), folds)

    def doubts(self, labels: np.ndarray, held_out: Tensor) -> Iterator[tuple[int, dict[str, Any]]]:
        said = self.predictions(held_out).numpy()
        errors = np.abs(said - labels)
        sizes = (errors / np.sqrt(np.mean(errors**2, axis=0)).clip(1e-300)).max(axis=1)
        for row in np.argsort(-sizes, kind="stable")[: (sizes > DOUBTFUL).sum()].tolist():
            words = {"label": self._text(labels[row]), "prediction": self._text(said[row])}
            yield row, {**words, "doubt": round(float(sizes[row]), 4), "likely": True}

    def likeliest(self, outputs: Tensor) -> np.ndarray:
        """To a hundredth or so of each target's spread."""
        columns = zip(self.predictions(outputs).numpy().T, 2 - np.floor(np.log10(self.std)))
        return np.stack([values.round(int(places)) for values, places in columns], axis=1)

    def predictions(self, outputs: Tensor) -> Tensor:
        values = outputs.double()
        return values * values.new_tensor(self.std) + values.new_tensor(self.mean)

    def answers(self, outputs: Tensor, count: int | None, brief: bool) -> Columns:
        if count:
            raise SettingsError(
                "--top-k ranks classes, and this model predicts numbers. Leave it out."
            )
        return {"values": self.predictions(outputs).numpy()}

    def record(
        self, row: Mapping[str, Any], count: int | None, threshold: Threshold
    ) -> dict[str, Any]:
        return self.reply(row["values"], threshold)

    def reply(self, predictions: np.ndarray, threshold: Threshold) -> dict[str, Any]:
        return {"values": dict(zip(self.classes, map(metrics.finite, predictions)))}

    def headings(self, csv: bool) -> list[str]:
        return self.classes

    def cells(self, record: Mapping[str, Any], csv: bool) -> list[list[Any]]:
        values = list(record["values"].values())
        return [values if csv else list(map(_rounded, values, self.std))]

    def explained(self, outputs: Tensor, index: int) -> Tensor:
        """What moved the prediction away from the mean, in either direction."""
        return outputs[index].abs()

    def score(self, outputs: Tensor, labels: Tensor) -> Columns:
        errors = (outputs.double() - self.standardised(labels.double())).square()
        return {
            "output": errors.argmax(dim=1).numpy(),
            "values": self.predictions(outputs).numpy(),
            "loss": errors.mean(dim=1).numpy(),
        }

    def metrics(self, scores: Scores) -> dict[str, Any]:
        labels, said = scores.labels, scores.columns["values"]
        per_target = [
            {
                "name": name,
                **metrics.regression_metrics(labels[:, [i]], said[:, [i]], self.median[i]),
            }
            for i, name in enumerate(self.classes)
        ]
        return {**metrics.regression_metrics(labels, said, self.median), "per_target": per_target}

    @property
    def export_metric(self) -> str:
        return "r2"

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        return 1 - float(np.mean((outputs - original) ** 2))

    def format(self, value: float | None) -> str:
        return _rounded(value, value or 1)

    def details(self, summary: Summary) -> dict[str, str]:
        return {"RMSE": self.format(summary["rmse"]), "R²": _rounded(summary["r2"], 0.1)}

    def baselines(self, summary: Summary) -> dict[str, str]:
        return {"MAE by always answering the median": self.format(summary["baseline_mae"])}

    def warnings(self, summary: Summary) -> Iterator[str]:
        for row in summary["per_target"]:
            yield from against_median(row, f"the median {row['name']}")

    def breakdown(self, summary: Summary) -> Table:
        rows = [
            [
                row["name"],
                self.format(row["mae"]),
                *self.details(row).values(),
                self.format(row["baseline_mae"]),
            ]
            for row in sorted(summary["per_target"], key=lambda row: row["r2"] or 0)
        ]
        headings = "Target", "MAE", "RMSE", "R²", "Baseline MAE"
        note = f"The report plots the first {MOST_PLOTS} targets." if len(rows) > MOST_PLOTS else ""
        return Table("Each target, worst first", headings, rows, note=note)

    def curves(self, summary: Summary) -> dict[str, str]:
        return {"MAE": "mae", "RMSE": "rmse", "baseline MAE": "baseline_mae"}

    def sections(self, scores: Scores) -> list[Section]:
        labels, said = scores.labels, scores.columns["values"]
        return [
            Scatter(f"Predicted against true {name}", labels[:, i], said[:, i], self.median[i])
            for i, name in enumerate(self.classes[:MOST_PLOTS])
        ]

    def errors(self, scores: Scores) -> np.ndarray:
        """Every answer is somewhat wrong, so the better half counts as right."""
        loss = scores.columns["loss"]
        return np.where(loss > np.median(loss), loss, 0)

    def caption(self, scores: Scores, row: int) -> tuple[str, str]:
        said = self._text(scores.columns["values"][row])
        return self._text(scores.labels[row]), f"predicted {said}"

    def error_text(self, scores: Scores, row: int) -> str:
        if len(self.classes) > 1:
            return f"off by {math.sqrt(scores.columns['loss'][row]):.2f} standard deviations"
        return f"off by {self._text(np.abs(scores.columns['values'][row] - scores.labels[row]))}"

    def _text(self, values: np.ndarray) -> str:
        texts = list(map(_rounded, values.tolist(), self.std))
        return texts[0] if len(texts) == 1 else some_of(map("{} {}".format, self.classes, texts))


def against_median(summary: Summary, what: str) -> Iterator[str]:
    """A warning, unless the whole interval of `mae` lies below `baseline_mae`."""
    mae, baseline, interval = summary["mae"], summary["baseline_mae"], summary["mae_interval"]
    if not interval or interval[1] >= baseline:
        low, high = (_rounded(end, mae or 1) for end in interval or (mae, None))
        yield (
            f"The model {'is' if mae >= baseline else 'may be'} no better than always answering "
            f"{what}, which has an MAE of {_rounded(baseline, baseline or 1)}. Its own is "
            f"{_rounded(mae, mae or 1)}"
            + (f" (95% confidence interval {low} to {high})." if interval else ".")
        )


def _rounded(value: float | None, scale: float) -> str:
    """To the decimal place of the third digit of `scale`."""
    if value is None or not math.isfinite(value):
        return "undefined"
    return f"{value:,.{max(2 - math.floor(math.log10(scale)), 0)}f}"
