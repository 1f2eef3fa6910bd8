"""The tasks, as far as settings and dataset reading must know them. The rest is in tasks/."""

from __future__ import annotations

from typing import NamedTuple


class TaskSpec(NamedTuple):
    labels: str
    """What a dataset gives for each image: a `class`, or a row of 0 and 1 as `flags`."""
    metrics: tuple[str, ...]
    """Those that may be `best_metric`, besides the loss."""


BY_CLASS = ("top1", "balanced_accuracy", "macro_f1")

TASKS = {
    "classification": TaskSpec("class", BY_CLASS),
    "multilabel": TaskSpec("flags", ("mean_average_precision", *BY_CLASS)),
}
"""Each has a module of its name in tasks/."""
