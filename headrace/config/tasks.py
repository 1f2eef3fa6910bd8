"""The tasks, as far as settings and dataset reading must know them. The rest is in tasks/."""

from __future__ import annotations

from typing import NamedTuple


class TaskSpec(NamedTuple):
    labels: str
    """What a dataset gives for each image: a `class`, a `grade` (a class, where the classes are in
    order), a row of 0 and 1 as `flags`, or a row of `numbers`."""
    metrics: tuple[str, ...]
    """Those that may be `best_metric`, besides the loss."""
    unused: tuple[str, ...] = ()
    """Settings that mean nothing for it."""


BY_CLASS = ("top1", "balanced_accuracy", "macro_f1")
FOR_CLASSES = (
    "label_smoothing",
    "bce_loss",
    "logit_adjustment",
    "class_balance",
    "threshold",
    "teacher_temperature",
)

TASKS = {
    "classification": TaskSpec("class", BY_CLASS),
    "multilabel": TaskSpec("flags", ("mean_average_precision", *BY_CLASS)),
    "regression": TaskSpec("numbers", ("mae", "rmse", "r2"), FOR_CLASSES),
    "ordinal": TaskSpec("grade", ("quadratic_kappa", "mae", *BY_CLASS), ("threshold", "bce_loss")),
}
"""Each has a module of its name in tasks/."""
