"""One class for each image."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.config.sections.objective import ObjectiveSpec
from headrace.datasets.sources.base import Source
from headrace.errors import DatasetError
from headrace.tasks import metrics
from headrace.tasks.base import Choice, Columns, Loss, Plot, Scores, Section, Summary, Table
from headrace.tasks.classes import ClassTask
from headrace.tasks.label_noise import judge_labels
from headrace.tasks.logistic_regression import Fit, fit_logistic

UNEVEN = 1.5
"""The largest class over the smallest."""
CONFUSED_PAIRS = 12


class CrossEntropy(Loss):
    """Rare classes may get `weights`, or a margin from each class's `shares` of the images.

    The margin is Menon et al.'s logit adjustment. A weight stops mattering once a class's few
    images are learnt by heart, and a margin does not. The model's own logits are then those for
    classes of equal size.
    """

    weights: Tensor | None
    shares: Tensor | None

    def __init__(
        self, smoothing: float = 0.0, weights: Tensor | None = None, shares: Tensor | None = None
    ) -> None:
        super().__init__()
        self._smoothing = smoothing
        self.register_buffer("weights", weights, persistent=False)
        self.register_buffer("shares", shares, persistent=False)

    def per_image(self, outputs: Tensor, targets: Tensor) -> Tensor:
        spread: Any = self._smoothing / outputs.shape[1]
        if self.shares is not None:
            # Smoothing evenly would teach the model that every image is of the rarest class.
            outputs, spread = outputs + self.shares.log(), self._smoothing * self.shares
        losses = self.between(outputs, targets * (1 - self._smoothing) + spread)
        # By the image's own class. Weighting the smoothed part would pull all to the rare ones.
        return losses if self.weights is None else losses * (targets * self.weights).sum(dim=1)

    def between(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.log_loss(logits.log_softmax(dim=1), targets)

    def log_loss(self, log_probabilities: Tensor, targets: Tensor) -> Tensor:
        return -(targets * log_probabilities).sum(dim=1)

    def divergence(self, outputs: Tensor, taught: Tensor) -> Tensor:
        return functional.kl_div(outputs.log_softmax(1), taught.softmax(1), reduction="none").sum(1)


class OneVersusRest(CrossEntropy):
    """Binary cross-entropy, summed over the classes. Predictions are still a softmax."""

    def between(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


class Classification(ClassTask):
    metric, title, activation = "top1", "top-1", "softmax"
    criterion = CrossEntropy

    def align(self, source: Source) -> Source:
        source = super().align(source)
        if not source.multi_label:
            return source
        if (source.labels.sum(axis=1) != 1).any():
            raise DatasetError(
                f"{source.path} is multi-label, and the model gives each image one class. Choose a "
                "label_column with one class for each image, or train on this dataset."
            )
        view = source.subset(range(len(source)))
        view.labels = source.labels.argmax(axis=1).astype(np.int32)
        return view

    def automatic_settings(self, source: Source) -> Iterator[Choice]:
        counts = source.label_counts()
        most, least = counts.max(), counts[counts > 0].min()
        if most >= UNEVEN * least:
            yield Choice("class_balance", "loss", f"classes have from {least:,} to {most:,} images")
            yield Choice("best_metric", "balanced_accuracy", "top-1 would favour the large classes")

    def loss(self, source: Source, spec: ObjectiveSpec, balance: bool) -> Loss:
        criterion, smoothing = (
            OneVersusRest if spec.bce_loss else self.criterion,
            spec.label_smoothing,
        )
        if balance and spec.logit_adjustment:
            sizes = torch.tensor(source.label_counts(), dtype=torch.float32).clamp_min(1)
            return criterion(smoothing, shares=sizes / sizes.sum())
        return criterion(smoothing, self._weights(source.labels) if balance else None)

    def fit_probe(
        self, features: Tensor, labels: np.ndarray, folds: np.ndarray, balance: bool
    ) -> Fit:
        targets = torch.from_numpy(labels.astype(np.int64))
        weights = self._weights(labels)[targets] if balance else torch.ones(len(labels))
        return fit_logistic(features, targets, len(self.classes), weights, folds)

    def _weights(self, labels: np.ndarray) -> Tensor:
        """Under these each class counts the same, and their mean over the images is 1."""
        counts = np.bincount(labels, minlength=len(self.classes))
        weights = len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))
        return torch.tensor(weights, dtype=torch.float32)

    def doubts(self, labels: np.ndarray, held_out: Tensor) -> Iterator[tuple[int, dict[str, Any]]]:
        """A wrong label may have several rivals, so it is ranked by its own probability."""
        own = np.arange(len(labels)), labels.astype(np.int64)
        (best, rivals), (odds, likely) = held_out.max(dim=1), judge_labels(held_out, labels)
        ranked = odds.argsort(descending=True, stable=True)
        for rank, row in enumerate(ranked[(best > held_out[own])[ranked]].tolist()):
            yield (
                row,
                {
                    "label": self.classes[labels[row]],
                    "prediction": self.classes[rivals[row]],
                    "probability": round(float(held_out[row].softmax(dim=0).max()), 4),
                    "doubt": round(float(odds[row]), 4),
                    "likely": rank < likely,
                },
            )

    def likeliest(self, outputs: Tensor) -> np.ndarray:
        return outputs.argmax(dim=1).numpy()

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def margins(self, outputs: Tensor) -> Tensor:
        two = outputs.topk(2).values
        return two[:, 0] - two[:, 1]

    def explained(self, outputs: Tensor, index: int) -> Tensor:
        return outputs[index] - torch.cat([outputs[:index], outputs[index + 1 :]]).logsumexp(0)

    def score(self, outputs: Tensor, labels: Tensor) -> Columns:
        log_probabilities, known = outputs.log_softmax(dim=1), labels.long()[:, None]
        best, said = log_probabilities.max(dim=1)
        five = outputs.topk(min(5, outputs.shape[1])).indices
        return {
            "output": said.numpy(),
            "confidence": best.exp().numpy(),
            "loss": -log_probabilities.gather(1, known)[:, 0].numpy(),
            "top1": (said == labels).numpy(),
            "top5": ((said == labels) | (five == known).any(dim=1)).numpy(),
        }

    def metrics(self, scores: Scores) -> dict[str, Any]:
        found = metrics.single_label_metrics(self.classes, scores.labels, scores.columns["output"])
        ece = metrics.calibration_error(scores.columns["confidence"], scores.columns["top1"])
        return {**super().metrics(scores), "ece": ece, **found}

    def counts(self, summary: Summary) -> str:
        return f"{summary['top1_correct']:,} of {summary['samples']:,}"

    def other_metrics(self, summary: Summary) -> dict[str, str]:
        top5 = {"top-5": "top5"} if len(self.classes) > 5 else {}
        return {**top5, "balanced accuracy": "balanced_accuracy", "macro F1": "macro_f1"}

    def details(self, summary: Summary) -> dict[str, str]:
        ece = {} if summary.get("ece") is None else {"ECE": f"{summary['ece']:.3f}"}
        return {**super().details(summary), **ece}

    def baselines(self, summary: Summary) -> dict[str, str]:
        return {"by always answering the largest class": f"{summary['largest_class_top1']:.1%}"}

    def warnings(self, summary: Summary) -> Iterator[str]:
        balanced = summary["balanced_accuracy"]
        chance = 1 / sum(row["samples"] > 0 for row in summary["per_class"])
        what = f"always answering the largest class, '{summary['largest_class']}'"
        more = f", and its balanced accuracy is {balanced:.1%}, against {chance:.1%}"
        yield from self._against_baseline(summary, "largest_class_top1", what, more)
        yield from self._never_predicted(summary)

    def curves(self, summary: Summary) -> dict[str, str]:
        others = self.other_metrics(summary).items()
        return {"top-1": "top1", **{name: key for name, key in others if key != "macro_f1"}}

    def sections(self, scores: Scores) -> list[Section]:
        wrong = ~scores.columns["top1"]
        pairs = zip(scores.labels[wrong].tolist(), scores.columns["output"][wrong].tolist())
        counts = collections.Counter(pairs)
        common = counts.most_common(CONFUSED_PAIRS)
        rows = [(self.names[own], self.names[said], f"{n:,}") for (own, said), n in common]
        note = f"The {len(rows)} commonest of {len(counts):,}." if len(rows) < len(counts) else ""
        confused = Table("Most confused pairs", ("Labelled", "Predicted", "Images"), rows, 2, note)
        return [confused, *super().sections(scores)]

    def confidence_plots(self, scores: Scores) -> list[Plot]:
        bins = metrics.reliability(scores.columns["confidence"], scores.columns["top1"])
        diagram = Plot("Reliability diagram", ("Confidence", "Accuracy"), bins[1], bins[2], bins[0])
        return [diagram, *super().confidence_plots(scores)]

    def errors(self, scores: Scores) -> np.ndarray:
        return np.where(scores.columns["top1"], 0, scores.columns["loss"])

    def caption(self, scores: Scores, row: int) -> tuple[str, str]:
        said, confidence = scores.columns["output"][row], scores.columns["confidence"][row]
        return self.names[scores.labels[row]], f"taken for {self.names[said]} ({confidence:.0%})"
