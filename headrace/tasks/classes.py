"""What the tasks share whose outputs are the logits of classes."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.datasets.sources.base import Source, relabelled
from headrace.errors import DatasetError, some_of
from headrace.models.labels import are_synsets, is_unnamed, readable_names, same_classes
from headrace.tasks import metrics
from headrace.tasks.base import (
    Columns,
    Curve,
    Plot,
    Scores,
    Section,
    Summary,
    Table,
    Task,
    Threshold,
)

log = logging.getLogger(__name__)

CLASSES_AT_A_GLANCE = 20
FEWEST_FOR_A_TEMPERATURE, MOST_TEMPERATURE = 20, 20


class ClassTask(Task):
    has_classes = True
    class_metrics: Mapping[str, str] = {"Precision": "precision", "Recall": "recall", "F1": "f1"}
    """The breakdown's columns. The last orders it."""

    @functools.cached_property
    def names(self) -> list[str]:
        return readable_names(self.classes)

    def align(self, source: Source) -> Source:
        """Classes are matched by name."""
        classes = self.classes
        if source.label_kind == "numbers":
            raise DatasetError(
                f"The model predicts classes, and the labels of {source.path} are numbers for "
                "regression. Give a dataset of classes, or train on this one."
            )
        if source.classes == classes:
            return source
        labels = {name: label for label, name in enumerate(classes)}
        used = [source.classes[label] for label in np.flatnonzero(source.label_counts())]
        unknown = [name for name in used if name not in labels]
        if not unknown:
            return relabelled(source, classes, [labels.get(name, 0) for name in source.classes])
        if are_synsets(classes) and all(
            n.isdecimal() and int(n) < len(classes) for n in source.classes
        ):
            log.info(
                "The classes are named by number, and are taken for ImageNet's, counted from 0."
            )
            return relabelled(source, classes, [int(name) for name in source.classes])
        unnamed = source.format not in ("folder", "table") and is_unnamed(source.classes)
        if (unnamed and len(source.classes) <= len(classes)) or (
            is_unnamed(classes) and same_classes(classes, source.classes)
        ):
            log.info("The classes are not named on both sides, so they are matched by number.")
            return relabelled(source, classes, range(len(source.classes)))
        raise DatasetError(
            f"The model does not know these classes of {source.path}: {some_of(unknown)}. Its own "
            f"are {some_of(classes, 3)}. Name the classes as those are named, or fine-tune on them."
        )

    def can_reuse_head(self, earlier: Task) -> bool:
        return isinstance(earlier, ClassTask) and same_classes(earlier.classes, self.classes)

    def shared_outputs(self, earlier: Task) -> dict[int, int]:
        known = earlier.classes if isinstance(earlier, ClassTask) else []
        places = {name: place for place, name in enumerate(known)}
        return {own: places[name] for own, name in enumerate(self.classes) if name in places}

    def fit_temperature(self, outputs: Tensor, labels: Tensor) -> float:
        """That with the least log loss, which is convex in its inverse. The labels are smoothed
        as Platt's are, so that a few images without a mistake do not claim certainty."""
        if len(labels) < FEWEST_FOR_A_TEMPERATURE or not outputs.isfinite().all():
            return 1.0
        logits = outputs.double()
        targets = labels if labels.ndim > 1 else functional.one_hot(labels.long(), logits.shape[1])
        chance = self.predictions(torch.zeros_like(logits[:1]))
        targets = targets.double().lerp(chance, 2 / (len(labels) + 2))
        log_temperature = 0.0
        for halving in range(1, 15):
            slope = (
                (self.predictions(logits / math.exp(log_temperature)) - targets) * logits
            ).sum()
            log_temperature += float(slope.sign()) * math.log(MOST_TEMPERATURE) / 2**halving
        return math.exp(log_temperature)

    def answers(self, outputs: Tensor, count: int | None, brief: bool) -> Columns:
        top = self.predictions(outputs).topk(min(count or (1 if brief else 3), len(self.classes)))
        return {"probabilities": top.values.numpy(), "labels": top.indices.numpy()}

    def record(
        self, row: Mapping[str, Any], count: int | None, threshold: Threshold
    ) -> dict[str, Any]:
        top = zip(row["labels"][:count].tolist(), row["probabilities"].tolist())
        return {"top": [{"class": self.names[label], "probability": p} for label, p in top]}

    def reply(self, predictions: np.ndarray, threshold: Threshold) -> dict[str, Any]:
        return {
            "label": self.classes[predictions.argmax()],
            "confidence": metrics.finite(predictions.max()),
            "probabilities": dict(zip(self.classes, map(metrics.finite, predictions.tolist()))),
        }

    def headings(self, csv: bool) -> list[str]:
        return ["rank", "class", "probability"] if csv else ["Class", "Probability"]

    def cells(self, record: Mapping[str, Any], csv: bool) -> list[list[Any]]:
        top = [(each["class"], each["probability"]) for each in record["top"]]
        if csv:
            return [[n, name, f"{p:.6f}"] for n, (name, p) in enumerate(top, 1)] or [["", "", ""]]
        return [[name, f"{p:.1%}"] for name, p in top] or [["(no class)", ""]]

    def metrics(self, scores: Scores) -> dict[str, Any]:
        correct, samples = int(scores.columns["top1"].sum()), len(scores.labels)
        return {
            "top1_correct": correct,
            "top1": correct / samples,
            "top1_interval": metrics.wilson_interval(correct, samples),
            "top5": float(scores.columns["top5"].mean()),
        }

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        return float(np.mean(outputs.argmax(axis=1) == original.argmax(axis=1)))

    def details(self, summary: Summary) -> dict[str, str]:
        return {name: f"{summary[key]:.1%}" for name, key in self.other_metrics(summary).items()}

    def other_metrics(self, summary: Summary) -> dict[str, str]:
        raise NotImplementedError

    def breakdown(self, summary: Summary) -> Table:
        keys = list(self.class_metrics.values())
        present = [pair for pair in zip(self.names, summary["per_class"]) if pair[1]["samples"]]
        rows = [
            [name, f"{round(row['recall'] * row['samples']):,} of {row['samples']:,}"]
            + [f"{row[key]:.1%}" for key in keys]
            for name, row in sorted(present, key=lambda pair: pair[1][keys[-1]])
        ]
        return Table("Each class, worst first", ["Class", "Found", *self.class_metrics], rows)

    def sections(self, scores: Scores) -> list[Section]:
        f1 = sorted(row["f1"] for row in self.metrics(scores)["per_class"] if row["samples"])
        spread = Curve("F1 across classes", "Classes, worst to best", f1)
        return [spread] if len(f1) > CLASSES_AT_A_GLANCE else []

    def confidence_plots(self, scores: Scores) -> list[Plot]:
        correct = scores.columns["top1"][np.argsort(-scores.columns["confidence"], kind="stable")]
        answered = np.arange(1, len(correct) + 1)
        axes = "Share answered, most confident first", "Precision"
        shares = answered / len(correct), correct.cumsum() / answered
        return [Plot("Precision against the share answered", axes, *shares)]

    def _against_baseline(self, summary: Summary, key: str, what: str, more: str) -> Iterator[str]:
        baseline, score = summary[key], summary[self.metric]
        if baseline == 1:
            yield "All of these images have the same label, so the score says little."
        elif summary[f"{self.metric}_interval"][0] <= baseline:
            yield (
                f"The model {'is' if score <= baseline else 'may be'} no better than {what}, which "
                f"scores {baseline:.1%}. It scores {score:.1%} (95% confidence interval "
                f"{self.interval(summary)}){more}."
            )

    def _never_predicted(self, summary: Summary, where: str = "") -> Iterator[str]:
        names = [
            row["name"] for row in summary["per_class"] if row["samples"] and not row["predicted"]
        ]
        if names:
            count = "1 class is" if len(names) == 1 else f"{len(names):,} classes are"
            yield f"{count} never predicted{where}: {some_of(names)}."
