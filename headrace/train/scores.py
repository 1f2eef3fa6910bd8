"""A classifier's results on a split, their summary, and what a summary means."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.errors import SettingsError, some_of
from headrace.models import metrics
from headrace.models.labels import readable_names

CHOSE_EPOCH = (
    "The validation images also chose the best epoch, so their score is a little too high. A test "
    "split gives an unbiased one."
)

ROW = np.dtype(
    [
        ("index", "i8"),
        ("prediction", "i4"),
        ("confidence", "f4"),
        ("loss", "f4"),
        ("top1", "?"),
        ("top5", "?"),
    ]
)


@dataclass(frozen=True)
class Scores:
    classes: Sequence[str]
    rows: np.ndarray
    """A `ROW` for each image that could be read, in the dataset's order."""
    labels: np.ndarray
    """Of those images: a class each, or for multi-label data a row of 0 and 1."""
    skipped_indices: np.ndarray
    probabilities: np.ndarray | None = None
    """(images, classes). Only multi-label data needs them all, so only it keeps them."""
    threshold: float = metrics.THRESHOLD

    def summary(self) -> dict[str, Any]:
        """Plain values, fit for JSON. docs/evaluation.md describes each."""
        correct, samples = int(self.rows["top1"].sum()), len(self.rows)
        loss = float(self.rows["loss"].mean(dtype=np.float64))
        skipped = self.skipped_indices.astype("<i8").tobytes()
        return {
            "samples": samples,
            "skipped": len(self.skipped_indices),
            "skipped_digest": hashlib.sha256(skipped).hexdigest()[:16] if skipped else None,
            "top1_correct": correct,
            "top1": correct / samples,
            "top1_interval": metrics.wilson_interval(correct, samples),
            "top5": float(self.rows["top5"].mean()),
            "loss": loss if math.isfinite(loss) else None,
            **self._by_class(),
        }

    def wrong(self) -> np.ndarray:
        """For each row, whether the answer differs from the label in any way."""
        if self.probabilities is None:
            return ~self.rows["top1"]
        return ((self.probabilities >= self.threshold) != (self.labels > 0)).any(axis=1)

    def _by_class(self) -> dict[str, Any]:
        if self.probabilities is None:
            return metrics.single_label_metrics(self.classes, self.labels, self.rows["prediction"])
        return metrics.multi_label_metrics(
            self.classes, self.labels, self.probabilities, self.threshold
        )


def is_multi_label(summary: Mapping[str, Any]) -> bool:
    return "mean_average_precision" in summary


def same_samples(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two summaries of one split skipped the same images. Release 0.1 only counted them."""
    keys = {"samples", "skipped", "skipped_digest"} & first.keys() & second.keys()
    return all(first[key] == second[key] for key in keys)


def merit(summary: Mapping[str, Any], best_metric: str = "top1") -> tuple[float, float]:
    """Greater is better, and the loss breaks ties."""
    low_loss = -math.inf if summary["loss"] is None else -summary["loss"]
    if best_metric == "loss":
        return low_loss, low_loss
    if best_metric == "top1" and is_multi_label(summary):
        best_metric = "mean_average_precision"
    if best_metric == "mean_average_precision" and not is_multi_label(summary):
        raise SettingsError(
            "best_metric mean_average_precision is for multi-label data, and each of these images "
            "has one class. Use top1, balanced_accuracy, macro_f1 or loss."
        )
    return summary.get(best_metric, -math.inf), low_loss  # release 0.1 stored fewer metrics


def describe_score(summary: Mapping[str, Any]) -> str:
    skipped = f", {summary['skipped']:,} skipped" if summary["skipped"] else ""
    if is_multi_label(summary):
        images = f"{summary['samples']:,} images{skipped}"
        return f"mAP {summary['mean_average_precision']:.1%} ({images})"
    counts = f"{summary['top1_correct']:,} of {summary['samples']:,}{skipped}"
    return f"top-1 {summary['top1']:.1%} ({counts})"


def describe_interval(summary: Mapping[str, Any]) -> str:
    """Of the figure that `describe_score` gives."""
    low, high = summary.get("mean_average_precision_interval") or summary["top1_interval"]
    return f"{low:.1%} to {high:.1%}"


def headline(summary: Mapping[str, Any]) -> float:
    """The figure that `describe_score` gives."""
    return summary["mean_average_precision" if is_multi_label(summary) else "top1"]


def shows_top5(summary: Mapping[str, Any]) -> bool:
    """With five classes or fewer, it is always 100%."""
    return not is_multi_label(summary) and len(summary.get("per_class", ())) > 5


def other_scores(summary: Mapping[str, Any]) -> dict[str, str]:
    """By name, the figures that go beside the headline."""
    names = {"balanced_accuracy": "balanced accuracy", "macro_f1": "macro F1"}
    if is_multi_label(summary):
        at = f" at threshold {summary['threshold']:g}"
        names = {"micro_f1": f"micro F1{at}", "macro_f1": "macro F1", "exact_match": "exact match"}
    return {name: f"{summary[key]:.1%}" for key, name in names.items()}


def class_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """Headings, then a row for each class that has images, from the worst up."""
    keys = {"Precision": "precision", "Recall": "recall", "F1": "f1"}
    keys.update({"AP": "average_precision"} if is_multi_label(summary) else {})
    names = readable_names([row["name"] for row in summary["per_class"]])
    present = [(name, row) for name, row in zip(names, summary["per_class"]) if row["samples"]]
    present.sort(key=lambda pair: pair[1].get("average_precision", pair[1]["f1"]))
    table = [["Class", "Found", *keys]]
    for name, row in present:
        found = f"{round(row['recall'] * row['samples']):,} of {row['samples']:,}"
        table.append([name, found, *(f"{row[key]:.1%}" for key in keys.values())])
    return table


def warnings_about(summary: Mapping[str, Any]) -> list[str]:
    """What the headline figure hides, in sentences."""
    if "per_class" not in summary:
        return []
    checks = (_not_finite, _no_better_than_baseline, _never_predicted, _absent_classes)
    return [warning for warning in (check(summary) for check in checks) if warning]


def _not_finite(summary: Mapping[str, Any]) -> str | None:
    if summary["loss"] is not None:
        return None
    return "The model's outputs are not finite, so these scores mean nothing."


def _no_better_than_baseline(summary: Mapping[str, Any]) -> str | None:
    if is_multi_label(summary):
        key, baseline, what = "mean_average_precision", "chance_average_precision", "chance"
    else:
        key, baseline = "top1", "largest_class_top1"
        what = f"always answering the largest class, '{summary['largest_class']}'"
    if summary[f"{key}_interval"][0] > summary[baseline]:
        return None
    if summary[baseline] == 1:
        return "All of these images have the same label, so the score says little about the model."
    verb = "is" if summary[key] <= summary[baseline] else "may be"
    sentence = (
        f"The model {verb} no better than {what}, which scores {summary[baseline]:.1%}. It scores "
        f"{summary[key]:.1%} (95% confidence interval {describe_interval(summary)})"
    )
    if is_multi_label(summary):
        return f"{sentence}."
    present = sum(row["samples"] > 0 for row in summary["per_class"])
    return (
        f"{sentence}, and its balanced accuracy is {summary['balanced_accuracy']:.1%}, against "
        f"{1 / present:.1%}."
    )


def _never_predicted(summary: Mapping[str, Any]) -> str | None:
    names = [row["name"] for row in summary["per_class"] if row["samples"] and not row["predicted"]]
    if not names:
        return None
    count = "1 class is" if len(names) == 1 else f"{len(names):,} classes are"
    at = f" at threshold {summary['threshold']:g}" if is_multi_label(summary) else ""
    return f"{count} never predicted{at}: {some_of(names)}."


def _absent_classes(summary: Mapping[str, Any]) -> str | None:
    classes = summary["per_class"]
    names = [row["name"] for row in classes if not row["samples"]]
    if not is_multi_label(summary) or len(names) in (0, len(classes)):
        return None
    others = summary["mean_average_precision"] * len(classes) / (len(classes) - len(names))
    return (
        f"No image here is labelled {some_of(names)}. As in scikit-learn, such a class counts as 0 "
        f"in mAP and macro F1. Over the other classes, mAP is {others:.1%}."
    )
