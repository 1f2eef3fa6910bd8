"""Metrics as scikit-learn defines them, from counts by class and never a confusion matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Z_95 = 1.959963984540054
CONFIDENCE_BINS = 15


def wilson_interval(correct: float, samples: int, z: float = Z_95) -> list[float]:
    """The confidence interval of an accuracy. It stays sound at 0%, 100% and few samples."""
    middle = correct + z**2 / 2
    reach = z * math.sqrt(correct * max(samples - correct, 0) / samples + z**2 / 4)
    return _clipped(middle / (samples + z**2), reach / (samples + z**2))


def reliability(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Each occupied bin's count, mean confidence and accuracy, as three rows."""
    bins = np.digitize(confidence, np.linspace(0, 1, CONFIDENCE_BINS + 1)[1:-1], right=True)
    counts, *sums = (np.bincount(bins, weights) for weights in (None, confidence, correct))
    return np.stack([counts, *(_share(each, counts) for each in sums)])[:, counts > 0]


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float | None:
    counts, claimed, accuracy = reliability(confidence, correct)
    return finite(counts @ np.abs(claimed - accuracy) / len(confidence))


def single_label_metrics(
    classes: Sequence[str], labels: np.ndarray, predictions: np.ndarray
) -> dict[str, Any]:
    samples, predicted, hits = (
        np.bincount(values, minlength=len(classes))
        for values in (labels, predictions, labels[labels == predictions])
    )
    return {
        **_largest_class(classes, samples, len(labels)),
        "balanced_accuracy": float(_share(hits, samples)[samples > 0].mean()),
        "macro_f1": float(_f1(samples, predicted, hits)[samples + predicted > 0].mean()),
        "per_class": _per_class(classes, samples, predicted, hits),
    }


def multi_label_metrics(
    classes: Sequence[str], targets: np.ndarray, probabilities: np.ndarray, threshold: Any
) -> dict[str, Any]:
    """`targets` and `probabilities` are (samples, classes). Each class may have a `threshold`."""
    total, thresholds = len(targets), np.broadcast_to(threshold, len(classes)).tolist()
    samples, predicted, hits = np.zeros((3, len(classes)), np.int64)
    precisions, exact = np.zeros(len(classes)), np.ones(total, bool)
    for label in range(len(classes)):
        present, column = targets[:, label] > 0, np.nan_to_num(probabilities[:, label])
        found = column >= thresholds[label]
        samples[label], predicted[label] = present.sum(), found.sum()
        hits[label], precisions[label] = (present & found).sum(), average_precision(present, column)
        exact &= present == found
    rejected = total - samples - predicted + hits
    sides = (samples > 0).astype(int) + (samples < total)
    balanced = (_share(hits, samples) + _share(rejected, total - samples)) / sides
    per_class = _per_class(classes, samples, predicted, hits)
    return {
        **_largest_class(classes, samples, total),
        "mean_average_precision": float(precisions.mean()),
        "mean_average_precision_interval": _precision_interval(precisions, samples),
        "chance_average_precision": _chance_precision(samples, total),
        "threshold": threshold,
        "exact_match": float(exact.mean()),
        "balanced_accuracy": float(balanced.mean()),
        "macro_f1": float(_f1(samples, predicted, hits).mean()),
        "micro_f1": float(_f1(samples.sum(), predicted.sum(), hits.sum())),
        "per_class": [
            {**row, "average_precision": value}
            for row, value in zip(per_class, precisions.tolist())
        ],
    }


def regression_metrics(labels: np.ndarray, predictions: np.ndarray, median: Any) -> dict[str, Any]:
    """Of (samples, targets) arrays, averaged over the targets. The baseline answers `median`."""
    errors, count = predictions - labels, len(labels)
    each, squared, variance = (
        np.abs(errors).mean(axis=1),
        (errors**2).mean(axis=0),
        labels.var(axis=0),
    )
    unexplained = np.divide(
        squared, variance, out=np.sign(squared), where=np.ptp(labels, axis=0) > 0
    )
    interval = None
    if count > 1 and np.isfinite(each).all():
        reach = Z_95 * each.std(ddof=1) / math.sqrt(count)
        interval = [max(float(each.mean() - reach), 0.0), float(each.mean() + reach)]
    return {
        "mae": finite(each.mean()),
        "mae_interval": interval,
        "rmse": finite(np.sqrt(squared).mean()),
        "r2": finite(1 - unexplained.mean()) if count > 1 else None,
        "baseline_mae": float(np.abs(labels - median).mean()),
    }


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def at_threshold(
    targets: np.ndarray, probabilities: np.ndarray, threshold: Any
) -> tuple[float, ...]:
    """Micro precision, micro recall, micro F1 and macro F1."""
    found, present = probabilities >= threshold, targets > 0
    counts = [each.sum(axis=0) for each in (present, found, present & found)]
    samples, predicted, hits = (each.sum() for each in counts)
    micro = _share(hits, predicted), _share(hits, samples), _f1(samples, predicted, hits)
    return tuple(map(float, (*micro, _f1(*counts).mean())))


def best_threshold(present: np.ndarray, probabilities: np.ndarray) -> float:
    """For one class, that with the best F1: 0.5 if none beats it, or else midway across a gap."""
    values, own = np.sort(probabilities.astype(np.float64)), np.sort(probabilities[present])
    distinct = np.unique([0, *values])
    cuts = np.concatenate([[0.5], (distinct[1:] + distinct[:-1]) / 2])
    predicted, hits = (len(each) - each.searchsorted(cuts) for each in (values, own))
    return float(cuts[_f1(present.sum(), predicted, hits).argmax()])


def average_precision(present: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean, over a class's images, of the precision at the threshold that just admits each."""
    own = np.sort(probabilities[present])
    if not len(own):
        return 0.0
    hits = len(own) - np.searchsorted(own, own)
    admitted = len(probabilities) - np.searchsorted(np.sort(probabilities), own)
    return float((hits / admitted).mean())


def _precision_interval(precisions: np.ndarray, samples: np.ndarray) -> list[float]:
    """Approximate: each class's average precision is taken as a binomial share of its images, and
    the reaches of their Wilson intervals add in quadrature, as in Newcombe's method."""
    present = [(p, n) for p, n in zip(precisions.tolist(), samples.tolist()) if n]
    reaches = np.reshape([np.subtract(wilson_interval(p * n, n), p) for p, n in present], (-1, 2))
    below, above = np.linalg.norm(reaches, axis=0) / len(precisions)
    return np.clip(precisions.mean() + np.array([-below, above]), 0, 1).tolist()


def _chance_precision(samples: np.ndarray, total: int) -> float:
    """What a random ranking scores on average. With few images, that is above the class's share."""
    harmonic = (1 / np.arange(1, total + 1)).sum()
    expected = (harmonic + (samples - 1) / max(total - 1, 1) * (total - harmonic)) / total
    return float(np.where(samples > 0, expected, 0).mean())


def _largest_class(classes: Sequence[str], samples: np.ndarray, total: int) -> dict[str, Any]:
    return {
        "largest_class": classes[int(samples.argmax())],
        "largest_class_top1": int(samples.max()) / total,
    }


def _per_class(
    classes: Sequence[str], samples: np.ndarray, predicted: np.ndarray, hits: np.ndarray
) -> list[dict[str, Any]]:
    columns = {
        "name": classes,
        "samples": samples.tolist(),
        "predicted": predicted.tolist(),
        "precision": _share(hits, predicted).tolist(),
        "recall": _share(hits, samples).tolist(),
        "f1": _f1(samples, predicted, hits).tolist(),
    }
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def _f1(samples: np.ndarray, predicted: np.ndarray, hits: np.ndarray) -> np.ndarray:
    return _share(2 * hits, samples + predicted)


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """A share of nothing is 0."""
    return part / np.maximum(whole, 1)


def _clipped(middle: float, reach: float) -> list[float]:
    return [max(middle - reach, 0.0), min(middle + reach, 1.0)]
