"""Whether a candidate would also call the same images unknown, uncertain and ok."""

from __future__ import annotations

import contextlib
import math

import numpy as np
import torch

from headrace.evaluation.abstention import USUAL_PRECISIONS, PrecisionNotShown, level_for
from headrace.evaluation.answers import OK, UNKNOWN, statuses
from headrace.evaluation.calibration import Calibration
from headrace.export.inputs.samples import Samples
from headrace.export.verification.judge import ROUNDING, Answers, Judge, Verdict
from headrace.tasks.base import Task

MOST_DRIFT = 0.15
"""The mean error of the novelty scores in fewer bits, over the score that means unknown."""


class StatusJudge:
    """`judge` has the first output of `expected`, and a second is the novelty.

    In fewer bits, images near a cut cross it both ways. So, as with accuracy, it is the net change
    that must stay within the metric drop, give or take the one image that may lie on the cut.
    """

    def __init__(
        self,
        judge: Judge,
        expected: Answers,
        samples: Samples,
        task: Task,
        calibration: Calibration,
        limits: tuple[float, float],
    ) -> None:
        """The first rows are the `samples`. `limits` are the tolerance and the metric drop."""
        self._judge, self._expected, self._task, self.top1 = judge, expected, task, judge.top1
        self._count, self._labels = samples.size, samples.labels
        self._unknown_above = calibration.unknown_above
        self._tolerance, self._allowed = limits[0], limits[1] + 1 / samples.size + ROUNDING
        self._cuts = {"": -math.inf}
        with contextlib.suppress(PrecisionNotShown):
            for precision in USUAL_PRECISIONS if calibration.levels else ():
                level = level_for(calibration.levels, precision)
                self._cuts[f" at min_precision {precision}"] = level["confidence"]

    def verdict(self, found: Answers, reduced: bool) -> Verdict:
        verdict = self._judge.verdict([batch[:1] for batch in found], reduced)
        if verdict.max_error is None:  # its outputs have the wrong form
            return verdict
        reasons, agreements = [verdict.reason, self._wrong_novelty(found, reduced)], []
        for where, cut in self._cuts.items():
            (own, wrong), (original, wrong_before) = (
                self._statuses(answers, cut) for answers in (found, self._expected)
            )
            agreements.append(float(np.mean(own == original)))
            shift = abs(np.mean(own == UNKNOWN) - np.mean(original == UNKNOWN))
            rise = np.mean((own == OK) & wrong) - np.mean((original == OK) & wrong_before)
            if shift > self._allowed:
                reasons.append(f"the share of unknown images changes by {shift:.3g}")
            if where and rise > self._allowed:
                reasons.append(f"wrong answers that are ok{where} rise by {rise:.3g} of all")
        reason = next(filter(None, reasons), None)
        return verdict._replace(reason=reason, status_agreement=min(agreements))

    def _wrong_novelty(self, found: Answers, reduced: bool) -> str | None:
        errors = np.abs(_novelty(found) - _novelty(self._expected))
        error, limit = errors.max(), self._tolerance
        if reduced:
            error, limit = errors.mean(), max(MOST_DRIFT * (self._unknown_above or 1), limit)
        return None if error <= limit else f"novelty is off by {error:.2g}, over {limit:.2g}"

    def _statuses(self, answers: Answers, cut: float) -> tuple[np.ndarray, np.ndarray]:
        """And which answers are wrong: by the labels, or without them by the original's."""
        outputs, novelty = self._outputs(answers), _novelty(answers)[: self._count]
        confidence = self._task.predictions(outputs).amax(dim=1).numpy()
        if self._labels is None or not self._task.has_classes:
            right = (outputs.argmax(dim=1) == self._outputs(self._expected).argmax(dim=1)).numpy()
        else:
            right = self._task.score(outputs, torch.from_numpy(self._labels))["top1"]
        return statuses(confidence, novelty, cut, self._unknown_above), ~right

    def _outputs(self, answers: Answers) -> torch.Tensor:
        values = np.concatenate([batch[0] for batch in answers])[: self._count]
        return self._task.standardised(torch.from_numpy(values))


def _novelty(answers: Answers) -> np.ndarray:
    return np.concatenate([each[1] if each[1:] else np.zeros(len(each[0])) for each in answers])
