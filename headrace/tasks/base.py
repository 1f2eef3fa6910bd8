"""What training, prediction, export and the reports ask of a task."""

from __future__ import annotations

import hashlib
import math
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Dict, List, NamedTuple, Union

import numpy as np
from torch import Tensor, nn

from headrace.config.sections.objective import ObjectiveSpec
from headrace.datasets.sources.base import Source
from headrace.tasks.logistic_regression import Fit
from headrace.tasks.metrics import finite

Summary = typing.Mapping[str, Any]
"""What `Scores.summary` gave. Release 0.1 stored only the counts, top-1, top-5 and the loss."""
Columns = Dict[str, np.ndarray]
"""Arrays with a row for each image."""
Threshold = Union[float, List[float]]
"""The probability at which a multi-label class is predicted: one for all, or one for each."""


class Choice(NamedTuple):
    """A value for one of `auto_settings`. One without a reason goes unannounced."""

    name: str
    value: Any
    reason: str = ""


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """Those that come before the numbers."""
    note: str = ""
    bold_row: int | None = None


class Curve(NamedTuple):
    title: str
    axis: str
    shares: Sequence[float]


class Scatter(NamedTuple):
    title: str
    labels: np.ndarray
    predictions: np.ndarray
    baseline: float


class Plot(NamedTuple):
    """One share against another."""

    title: str
    axes: tuple[str, str]
    x: np.ndarray
    y: np.ndarray
    counts: np.ndarray | None = None
    """Of the images behind each point, where the points ought to lie on the diagonal."""


Section = Union[Table, Curve, Scatter]


class Loss(nn.Module, ABC):
    """Targets come as rows, which mixup may have blended. Buffers are constants."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.per_image(outputs, targets).mean()

    @abstractmethod
    def per_image(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def divergence(self, outputs: Tensor, taught: Tensor) -> Tensor:
        """For each image, from a teacher's outputs."""


@dataclass
class Task(ABC):
    """A subclass's own fields are facts about the training labels, stored with the weights."""

    classes: list[str]
    """The name of each of the model's outputs."""
    metric: ClassVar[str]
    """The summary's key for the main metric, which `title` names."""
    title: ClassVar[str]
    has_shares: ClassVar[bool] = True
    """Whether the metrics of its `curves` are fractions."""
    has_classes: ClassVar[bool] = False
    """Whether its predictions are probabilities. Its `score` then gives `confidence` and `top1`."""
    output_name: ClassVar[str] = "logits"
    """In an export."""
    activation: ClassVar[str] = "none"
    """What a reader of an export applies to that output, to get `predictions`."""
    errors_title: ClassVar[str] = "Worst mistakes"
    errors_order: ClassVar[str] = "by loss, which is highest where the label was thought unlikely"
    """How `errors` ranks the images. `error_text` gives one image's value."""
    doubts_order: ClassVar[str] = "the log of the probe's odds against the label"
    """What the `doubt` of `doubts` is."""

    @classmethod
    def of(cls, training_set: Source) -> Task:
        return cls(list(training_set.classes))

    def with_baseline_of(self, training_set: Source) -> Task:
        """For a student, which gives the same outputs and has an aligned set of its own."""
        return self.of(training_set)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def stored(self) -> dict[str, Any]:
        """Keys for a checkpoint or a manifest, which `stored_task` reads."""
        facts = asdict(self)
        kind = {"task": self.name, "multi_label": self.name == "multilabel"}
        return {"classes": facts.pop("classes"), **kind, "label_statistics": facts}

    def data_settings(self) -> dict[str, Any]:
        """Those without which another dataset's labels could not be aligned."""
        return {}

    # Training

    @abstractmethod
    def align(self, source: Source) -> Source:
        """The same images, labelled as this model's outputs are ordered."""

    @abstractmethod
    def can_reuse_head(self, earlier: Task) -> bool: ...

    def shared_outputs(self, earlier: Task) -> dict[int, int]:
        """For each output that a head for `earlier` has too, its place there."""
        return {}

    def automatic_settings(self, source: Source) -> Iterator[Choice]:
        return iter(())

    def targets(self, source: Source) -> Source:
        """The same images, labelled with what the model is to output."""
        return source

    @abstractmethod
    def loss(self, source: Source, spec: ObjectiveSpec, balance: bool) -> Loss: ...

    @abstractmethod
    def fit_probe(
        self, features: Tensor, labels: np.ndarray, folds: np.ndarray, balance: bool
    ) -> Fit:
        """A head for these features."""

    @abstractmethod
    def doubts(self, labels: np.ndarray, held_out: Tensor) -> Iterator[tuple[int, dict[str, Any]]]:
        """The rows whose labels the probe's out-of-fold outputs speak against, the worst first,
        each with its `label` and `prediction` in words, the `doubt` that ranks it, and whether it
        is `likely` enough to be wrong to be worth a look, as only some first ones are."""

    def fit_temperature(self, outputs: Tensor, labels: Tensor) -> float:
        """From held-out images, what to divide the outputs by."""
        return 1.0

    def fit_thresholds(self, columns: Columns, labels: np.ndarray) -> list[float] | None:
        """From the `score` of held-out images."""
        return None

    # Predictions

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """What `model.predict` gives."""

    @abstractmethod
    def likeliest(self, outputs: Tensor) -> np.ndarray:
        """The model's answers, in the form of a source's `labels`."""

    def margins(self, outputs: Tensor) -> Tensor:
        """For each image, how far its outputs are from giving another answer."""
        return outputs.new_full(outputs.shape[:1], math.inf)

    def in_label_units(self, model: nn.Module) -> nn.Module:
        """The model as a user is handed it, in Python or as an export."""
        return model

    def standardised(self, values: Tensor) -> Tensor:
        """The model's own outputs, from those of `in_label_units`."""
        return values

    @abstractmethod
    def answers(self, outputs: Tensor, count: int | None, brief: bool) -> Columns:
        """All that `record` needs. `count` is `--top-k`, and `brief` asks for a short default."""

    @abstractmethod
    def record(
        self, row: Mapping[str, Any], count: int | None, threshold: Threshold
    ) -> dict[str, Any]:
        """An image's entry in `predict --json`."""

    @abstractmethod
    def reply(self, predictions: np.ndarray, threshold: Threshold) -> dict[str, Any]:
        """An image's entry in the answer of `serve`, which leaves out no class."""

    @abstractmethod
    def headings(self, csv: bool) -> list[str]: ...

    @abstractmethod
    def cells(self, record: Mapping[str, Any], csv: bool) -> list[list[Any]]:
        """An image's rows under `headings`: at least one, so that a join does not lose it."""

    def explained(self, outputs: Tensor, index: int) -> Tensor:
        """Of one image's outputs, the number whose gradient makes the heat map for one of them."""
        return outputs[index]

    # Scores

    @abstractmethod
    def score(self, outputs: Tensor, labels: Tensor) -> Columns:
        """With at least `loss`, and as `output` the index of the one that a heat map shows."""

    @abstractmethod
    def metrics(self, scores: Scores) -> dict[str, Any]: ...

    @property
    def export_metric(self) -> str:
        """A metric that is 1 at best. `metric_drop` is what an export may lose of it."""
        return self.metric

    @abstractmethod
    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """Of an export with its model. It is 1 at best."""

    def key_for(self, best_metric: str) -> str:
        """The default, top1, stands for the main metric."""
        return self.metric if best_metric == "top1" else best_metric

    def merit(self, summary: Summary, best_metric: str) -> tuple[float, float]:
        """Greater is better, and the loss breaks ties."""
        keys = self.key_for(best_metric), "loss"
        signs = (-1 if key in ("loss", "mae", "rmse") else 1 for key in keys)
        first, second = (
            -math.inf if summary.get(key) is None else sign * summary[key]
            for key, sign in zip(keys, signs)
        )
        return first, second

    # Words and pictures

    def format(self, value: float) -> str:
        """A value of the main metric."""
        return f"{value:.1%}"

    def counts(self, summary: Summary) -> str:
        return f"{summary['samples']:,} images"

    def describe(self, summary: Summary) -> str:
        skipped = f", {summary['skipped']:,} skipped" if summary["skipped"] else ""
        return f"{self.title} {self.format(summary[self.metric])} ({self.counts(summary)}{skipped})"

    def interval(self, summary: Summary) -> str:
        """The main metric's 95% confidence interval, or nothing if the summary has none."""
        return " to ".join(map(self.format, summary.get(f"{self.metric}_interval") or ()))

    @abstractmethod
    def details(self, summary: Summary) -> dict[str, str]:
        """By name, the metrics that go beside the main one."""

    @abstractmethod
    def baselines(self, summary: Summary) -> dict[str, str]: ...

    @abstractmethod
    def warnings(self, summary: Summary) -> Iterator[str]:
        """What the main metric hides, in sentences."""

    @abstractmethod
    def breakdown(self, summary: Summary) -> Table:
        """A row for each output, from the worst up."""

    @abstractmethod
    def curves(self, summary: Summary) -> dict[str, str]:
        """By name, the keys to plot over the course of training."""

    @abstractmethod
    def sections(self, scores: Scores) -> list[Section]:
        """Those of the report, besides the breakdown."""

    def narrowed(self, scores: Scores, classes: Sequence[str]) -> Scores:
        """For images that have only these classes, without any metric's terms for the others."""
        return scores

    def confidence_plots(self, scores: Scores) -> list[Plot]:
        return []

    @abstractmethod
    def errors(self, scores: Scores) -> np.ndarray:
        """How bad each image's answer is: above 0 for one that is worth showing."""

    @abstractmethod
    def caption(self, scores: Scores, row: int) -> tuple[str, str]:
        """An image's label, and what the model made of it."""

    def error_text(self, scores: Scores, row: int) -> str:
        return f"loss {scores.columns['loss'][row]:.2f}"


@dataclass(frozen=True)
class Scores:
    task: Task
    columns: Columns
    """What `Task.score` gave and each `index`, for the readable images in the dataset's order."""
    labels: np.ndarray
    skipped_indices: np.ndarray
    threshold: Threshold = 0.5

    def summary(self) -> dict[str, Any]:
        """Plain values, fit for JSON. docs/evaluation.md describes each."""
        skipped = self.skipped_indices.astype("<i8").tobytes()
        return {
            "samples": len(self.labels),
            "skipped": len(self.skipped_indices),
            "skipped_digest": hashlib.sha256(skipped).hexdigest()[:16] if skipped else None,
            "loss": finite(self.columns["loss"].mean(dtype=np.float64)),
            **self.task.metrics(self),
        }


def warnings_about(task: Task, summary: Summary) -> list[str]:
    not_finite = ["The model's outputs are not finite, so these scores mean nothing."]
    return not_finite if summary["loss"] is None else list(task.warnings(summary))


def same_samples(first: Summary, second: Summary) -> bool:
    """Whether two summaries of one split skipped the same images. Release 0.1 only counted them."""
    keys = {"samples", "skipped", "skipped_digest"} & first.keys() & second.keys()
    return all(first[key] == second[key] for key in keys)
