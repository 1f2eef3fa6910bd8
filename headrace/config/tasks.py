"""The tasks, as far as settings and dataset reading must know them. The rest is in tasks/."""

from __future__ import annotations

from typing import NamedTuple

from headrace.errors import SettingsError


class TaskSpec(NamedTuple):
    labels: str
    """What a dataset gives for each image: a `class`, a `grade` (a class, where the classes are in
    order), a row of 0 and 1 as `flags`, or a row of `numbers`."""
    metrics: tuple[str, ...]
    """Those that may be `best_metric`, besides the loss."""


BY_CLASS = ("top1", "balanced_accuracy", "macro_f1")

TASKS = {
    "classification": TaskSpec("class", BY_CLASS),
    "multilabel": TaskSpec("flags", ("mean_average_precision", *BY_CLASS)),
    "regression": TaskSpec("numbers", ("mae", "rmse", "r2")),
}
"""Each has a module of its name in tasks/."""


def check_metric(best_metric: str, task: str) -> None:
    """The default, top1, stands for any task's main metric."""
    own = (*TASKS[task].metrics, "loss")
    if best_metric not in ("top1", *own):
        owners = " and ".join(name for name, spec in TASKS.items() if best_metric in spec.metrics)
        raise SettingsError(
            f"best_metric {best_metric} is for {owners}, and the task is {task}. "
            f"Use one of {', '.join(own)}."
        )
