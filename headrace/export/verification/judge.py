"""Whether a candidate's answers are the original's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import List, NamedTuple

import numpy as np
import torch

from headrace.errors import HeadraceError
from headrace.tasks.base import Scores, Task
from headrace.tasks.classification import Classification

Answers = List[List[np.ndarray]]
"""For each batch, an array for each output."""

METRICS = {
    "top1": ("top-1 accuracy", ".1%"),
    "mean_average_precision": ("mAP", ".1%"),
    "r2": ("R²", ".3f"),
}
"""The title and the format of each task's `export_metric`."""
ROUNDING = 1e-9
"""So that the loss of one image in a hundred is within a drop of 0.01."""
PROBE_SLACK = 3
"""Rounding differs between batch sizes, but not by this many times the worst of all samples."""


class Verdict(NamedTuple):
    reason: str | None
    """Why the candidate is rejected, if it is."""
    top1: float | None = None
    agreement: float | None = None
    max_error: float | None = None
    status_agreement: float | None = None


class Judge:
    """`expected` answers the batches of `sweep`, and then those of `probes`.

    With no `task`, the output that looks most like class scores is taken for them.
    """

    def __init__(
        self,
        expected: Answers,
        sweep: Sequence[np.ndarray],
        probes: Sequence[np.ndarray],
        labels: np.ndarray | None,
        names: Sequence[str],
        tolerances: Sequence[float],
        drops: Sequence[float],
        task: Task | None = None,
    ) -> None:
        self._task, self._labels, self._names = task, labels, names
        self._expected = self._standardised(expected)
        self._tolerances, self._drops = tolerances, drops
        self._sizes, self._swept = [len(rows) for rows in (*sweep, *probes)], len(sweep)
        self._scores = 0 if task else self._find_scores()
        self.top1 = self._top1(self._expected, self._scores)

    def verdict(self, found: Answers, reduced: bool) -> Verdict:
        reason = self._wrong_form(found)
        if reason:
            return Verdict(reason)
        found = self._standardised(found)
        pairs = zip(found, self._expected)
        errors = np.array([[_error(f, e).max(initial=0) for f, e in zip(*pair)] for pair in pairs])
        reason = self._too_inaccurate(found, errors) if reduced else self._wrong_values(found)
        top1, agreement = self._top1(found, self._scores), self._agreement(found)
        return Verdict(reason, top1, agreement, float(errors.max()))

    def _standardised(self, answers: Answers) -> Answers:
        """So that a tolerance means the same in any units."""
        if self._task is None:
            return answers
        return [[self._task.standardised(torch.tensor(each)).numpy()] for (each,) in answers]

    def _wrong_form(self, found: Answers) -> str | None:
        for size, outputs, originals in zip(self._sizes, found, self._expected):
            if len(outputs) != len(originals):
                return f"it gives {len(outputs)} outputs, not {len(originals)}"
            for name, output, original in zip(self._names, outputs, originals):
                if (output.shape, output.dtype) != (original.shape, original.dtype):
                    return (
                        f"in a batch of {size}, {name} is {output.dtype} {output.shape}, "
                        f"not {original.dtype} {original.shape}"
                    )
                if not np.isfinite(_error(output, original)).all():
                    return f"in a batch of {size}, {name} is not finite"
        return None

    def _wrong_values(self, found: Answers) -> str | None:
        for size, outputs, originals in zip(self._sizes, found, self._expected):
            for name, limit, output, original in zip(
                self._names, self._tolerances, outputs, originals
            ):
                bound = limit if original.dtype.kind == "f" else 0
                if not np.allclose(output, original, rtol=bound, atol=bound):
                    return (
                        f"in a batch of {size}, {name} is off by up to "
                        f"{_error(output, original).max():.2g}, over the tolerance of {bound:g}"
                    )
        return None

    def _too_inaccurate(self, found: Answers, errors: np.ndarray) -> str | None:
        for index, (name, allowed) in enumerate(zip(self._names, self._drops)):
            loss, measure = self._loss(found, index)
            if loss > allowed + ROUNDING:
                return f"{measure} by {loss:.3g}, over the metric drop of {allowed:g}"
            usual = errors[: self._swept, index].max()
            for size, error in zip(self._sizes[self._swept :], errors[self._swept :, index]):
                if error > PROBE_SLACK * usual + self._tolerances[index]:
                    return f"in a batch of {size}, {name} is off by {error:.2g}, not {usual:.2g}"
        return None

    def _loss(self, found: Answers, index: int) -> tuple[float, str]:
        top1, agreement = self._top1(found, self._scores), self._agreement(found)
        if index == self._scores and top1 is not None and self.top1 is not None:
            return (
                self.top1 - top1,
                f"{METRICS[self._task.export_metric if self._task else 'top1'][0]} falls",
            )
        if index == self._scores and agreement is not None:
            return 1 - agreement, "top-1 agreement falls"
        output, original = (
            np.concatenate([batch[index].ravel() for batch in answers[: self._swept]])
            for answers in (found, self._expected)
        )
        if original.dtype.kind != "f":
            return float(np.mean(output != original)), f"agreement on {self._names[index]} falls"
        scale = np.linalg.norm(original[np.isfinite(original)].astype(np.float64)) or 1.0
        relative = np.linalg.norm(_error(output, original)) / scale
        return float(relative), f"{self._names[index]} is off, relative to its size,"

    def _find_scores(self) -> int | None:
        """The output that holds class scores: the best at the labels, or the first that could."""
        first = self._expected[0]
        tables = [
            index
            for index, output in enumerate(first)
            if output.dtype.kind == "f"
            and all(
                batch[index].ndim == 2 and len(batch[index]) == size and batch[index].shape[1] > 1
                for size, batch in zip(self._sizes, self._expected)
            )
        ]
        if not tables or self._labels is None:
            return tables[0] if tables else None
        wide = [index for index in tables if first[index].shape[1] > self._labels.max()]
        if not wide:
            raise HeadraceError(
                f"The labels go up to {self._labels.max()}, but the model scores only "
                f"{max(first[index].shape[1] for index in tables)} classes. Number the classes "
                "as the model does, or leave the labels out."
            )
        return max(wide, key=lambda index: self._top1(self._expected, index) or 0)

    def _joined(self, answers: Answers, index: int) -> np.ndarray:
        return np.concatenate([batch[index] for batch in answers[: self._swept]])

    def _top1(self, answers: Answers, index: int | None) -> float | None:
        """Or the task's own `export_metric`."""
        if index is None or self._labels is None:
            return None
        outputs, labels, task = self._joined(answers, index), self._labels, self._task
        if task is None:
            return float(np.mean(outputs.argmax(axis=1) == labels))
        columns = task.score(torch.from_numpy(outputs), torch.from_numpy(labels))
        return task.metrics(Scores(task, columns, labels, np.empty(0)))[task.export_metric]

    def _agreement(self, found: Answers) -> float | None:
        if self._scores is None:
            return None
        pair = (self._joined(answers, self._scores) for answers in (found, self._expected))
        return (self._task or Classification([])).agreement(*pair)


def _error(output: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Equal infinities, as in masked scores, are no error."""
    with np.errstate(invalid="ignore"):
        return np.where(output == original, 0, np.abs(output.astype(np.float64) - original))
