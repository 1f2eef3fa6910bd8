"""Any number of classes for each image."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from headrace.config.sections.objective import ObjectiveSpec
from headrace.datasets.sources.base import Source
from headrace.errors import some_of
from headrace.tasks import metrics
from headrace.tasks.base import Columns, Loss, Scores, Section, Summary, Table, Threshold
from headrace.tasks.classes import ClassTask
from headrace.tasks.logistic_regression import Fit, fit_logistic

THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
SURE = 0.9
"""A probability that makes a label which denies it likely to be wrong."""
FEWEST_FOR_A_THRESHOLD = 10
"""Held-out images of a class. With fewer, the best threshold is mostly luck."""


class BinaryCrossEntropy(Loss):
    weights: Tensor | None
    """These multiply the loss of each class's positives."""

    def __init__(self, smoothing: float, weights: Tensor | None) -> None:
        super().__init__()
        self._smoothing = smoothing
        self.register_buffer("weights", weights, persistent=False)

    def per_image(self, outputs: Tensor, targets: Tensor) -> Tensor:
        smoothed = targets * (1 - self._smoothing) + self._smoothing / 2
        losses = bce(outputs, smoothed, reduction="none")
        if self.weights is not None:
            losses = losses * (1 + targets * (self.weights - 1))
        return losses.mean(dim=1)

    def divergence(self, outputs: Tensor, taught: Tensor) -> Tensor:
        return bce(outputs, taught.sigmoid(), reduction="none").mean(dim=1)


class Multilabel(ClassTask):
    metric, title, activation = "mean_average_precision", "mAP", "sigmoid"
    class_metrics: Mapping[str, str] = {**ClassTask.class_metrics, "AP": "average_precision"}

    def align(self, source: Source) -> Source:
        source = super().align(source)
        if source.multi_label:
            return source
        view = source.subset(range(len(source)))
        view.labels = np.zeros((len(source), len(self.classes)), np.uint8)
        view.labels[np.arange(len(source)), source.labels] = 1
        return view

    def loss(self, source: Source, spec: ObjectiveSpec, balance: bool) -> Loss:
        """Balanced, a class's positives count as much as its negatives."""
        positives = source.label_counts()
        weights = np.maximum(len(source) - positives, 1) / np.maximum(positives, 1)
        balancing = torch.tensor(weights).float() if balance else None
        return BinaryCrossEntropy(spec.label_smoothing, balancing)

    def fit_probe(
        self, features: Tensor, labels: np.ndarray, folds: np.ndarray, balance: bool
    ) -> Fit:
        targets, classes = torch.from_numpy(labels.astype(np.float32)), len(self.classes)
        fit = fit_logistic(features, targets, classes, torch.ones(len(labels)), folds)
        return fit._replace(loss=fit.loss / classes)

    def doubts(self, labels: np.ndarray, held_out: Tensor) -> Iterator[tuple[int, dict[str, Any]]]:
        leads, rivals = (held_out * torch.from_numpy(1 - 2 * labels.astype(np.int64))).max(dim=1)
        for row in leads.argsort(descending=True, stable=True)[: (leads > 0).sum()].tolist():
            rival = int(rivals[row])
            yield (
                row,
                {
                    "label": _listed(self.classes, labels[row]),
                    "prediction": ("not " if labels[row, rival] else "") + self.classes[rival],
                    "probability": round(float(leads[row].sigmoid()), 4),
                    "doubt": round(float(leads[row]), 4),
                    "likely": bool(leads[row].sigmoid() > SURE),
                },
            )

    def likeliest(self, outputs: Tensor) -> np.ndarray:
        return (outputs > 0).numpy()

    def fit_thresholds(self, columns: Columns, labels: np.ndarray) -> list[float] | None:
        found = [
            metrics.best_threshold(present, np.nan_to_num(probabilities))
            if present.sum() >= FEWEST_FOR_A_THRESHOLD
            else 0.5
            for present, probabilities in zip(labels.T > 0, columns["probabilities"].T)
        ]
        return None if set(found) == {0.5} else found

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def answers(self, outputs: Tensor, count: int | None, brief: bool) -> Columns:
        return super().answers(outputs, len(self.classes), brief)

    def record(
        self, row: Mapping[str, Any], count: int | None, threshold: Threshold
    ) -> dict[str, Any]:
        found = row["probabilities"] >= np.broadcast_to(threshold, len(self.classes))[row["labels"]]
        present = {name: row[name][found] for name in ("labels", "probabilities")}
        top = super().record(row if count else present, count, threshold)
        return {**top, "labels": [self.names[label] for label in present["labels"]]}

    def reply(self, predictions: np.ndarray, threshold: Threshold) -> dict[str, Any]:
        labels = [self.classes[label] for label in np.flatnonzero(predictions >= threshold)]
        return {**super().reply(predictions, threshold), "labels": labels}

    def score(self, outputs: Tensor, labels: Tensor) -> Columns:
        said, five = outputs.argmax(dim=1), outputs.topk(min(5, outputs.shape[1])).indices
        first = labels.gather(1, said[:, None])[:, 0] > 0
        return {
            "output": said.numpy(),
            "confidence": outputs.amax(dim=1).sigmoid().numpy(),
            "probabilities": outputs.sigmoid().numpy(),
            "loss": bce(outputs, labels.float(), reduction="none").mean(dim=1).numpy(),
            "top1": first.numpy(),
            "top5": (first | (labels.gather(1, five) > 0).any(dim=1)).numpy(),
        }

    def narrowed(self, scores: Scores, classes: Sequence[str]) -> Scores:
        kept = np.flatnonzero(np.isin(self.classes, classes))
        if not len(kept):
            return scores
        task, labels = Multilabel([self.classes[n] for n in kept]), scores.labels[:, kept]
        found = scores.columns["probabilities"][:, kept]
        columns = task.score(torch.tensor(found).logit(), torch.tensor(labels))
        columns = {**columns, "probabilities": found, "loss": scores.columns["loss"]}
        cuts = scores.threshold
        cuts = [cuts[n] for n in kept] if isinstance(cuts, list) else cuts
        return Scores(task, columns, labels, scores.skipped_indices, cuts)

    def metrics(self, scores: Scores) -> dict[str, Any]:
        given = self.classes, scores.labels, scores.columns["probabilities"], scores.threshold
        return {**super().metrics(scores), **metrics.multi_label_metrics(*given)}

    def other_metrics(self, summary: Summary) -> dict[str, str]:
        micro = f"micro F1 at {_in_words(summary['threshold'])}"
        return {micro: "micro_f1", "macro F1": "macro_f1", "exact match": "exact_match"}

    def baselines(self, summary: Summary) -> dict[str, str]:
        return {"mAP by chance": f"{summary['chance_average_precision']:.1%}"}

    def warnings(self, summary: Summary) -> Iterator[str]:
        yield from self._against_baseline(summary, "chance_average_precision", "chance", "")
        yield from self._never_predicted(summary, f" at {_in_words(summary['threshold'])}")
        absent = [row["name"] for row in summary["per_class"] if not row["samples"]]
        if 0 < len(absent) < len(self.classes):
            others = summary[self.metric] * len(self.classes) / (len(self.classes) - len(absent))
            yield (
                f"No image here is labelled {some_of(absent)}. As in scikit-learn, such a class "
                f"counts as 0 in mAP and macro F1. Over the other classes, mAP is {others:.1%}."
            )

    def curves(self, summary: Summary) -> dict[str, str]:
        return {"mAP": self.metric, "macro F1": "macro_f1"}

    def sections(self, scores: Scores) -> list[Section]:
        own, rows = scores.threshold, []
        thresholds: list[Threshold]
        thresholds = [own, *THRESHOLDS] if isinstance(own, list) else [*sorted({*THRESHOLDS, own})]
        for threshold in thresholds:
            found = metrics.at_threshold(scores.labels, scores.columns["probabilities"], threshold)
            name = "Fitted" if isinstance(threshold, list) else f"{threshold:g}"
            rows.append([name, *(f"{value:.1%}" for value in found)])
        headings = "Threshold", "Precision", "Recall", "Micro F1", "Macro F1"
        note = (
            "Set one with --threshold. Chosen on these images, it scores a little less on others."
        )
        table = Table(
            "Other thresholds", headings, rows, 1, note, thresholds.index(scores.threshold)
        )
        return [table, *super().sections(scores)]

    def errors(self, scores: Scores) -> np.ndarray:
        found = scores.columns["probabilities"] >= scores.threshold
        return np.where((found != (scores.labels > 0)).any(axis=1), scores.columns["loss"], 0)

    def caption(self, scores: Scores, row: int) -> tuple[str, str]:
        found = scores.columns["probabilities"][row] >= scores.threshold
        return _listed(self.names, scores.labels[row]), f"taken for {_listed(self.names, found)}"


def _in_words(threshold: Threshold) -> str:
    return "fitted thresholds" if isinstance(threshold, list) else f"threshold {threshold:g}"


def _listed(names: list[str], flags: np.ndarray) -> str:
    return some_of(names[label] for label in np.flatnonzero(flags)) or "no class"
