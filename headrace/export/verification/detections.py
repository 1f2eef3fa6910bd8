"""Outputs of variable length: rows are matched before they are compared."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np
from torch import nn

from headrace.errors import HeadraceError
from headrace.export.verification.judge import ROUNDING, Answers, Judge, Verdict
from headrace.export.verification.original import describe

THRESHOLD_NAME = re.compile(r"(?i)(score|conf).*thresh|^thresh")
CAP_NAME = re.compile(r"(?i)detections_per_im|max_(det|objects|boxes)|^top_?k$")
USUAL_THRESHOLD_STEP = 0.05


def row_groups(expected: Answers, names: Sequence[str]) -> list[list[int]]:
    """For batches of one image: the outputs that have a row for each detection, by their parent."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, name in enumerate(names):
        lengths = tuple(answer[index].shape[:1] for answer in expected)
        if not {*lengths} <= {(), (1,)}:
            groups.setdefault((name.rpartition(".")[0], lengths), []).append(index)
    return list(groups.values())


def stated_limits(model: nn.Module) -> tuple[list[float], list[int]]:
    """The score thresholds, and the caps on detections, among its modules' attributes."""
    stated = [pair for module in model.modules() for pair in vars(module).items()]
    return (
        [v for name, v in stated if THRESHOLD_NAME.search(name) and isinstance(v, float)],
        [v for name, v in stated if CAP_NAME.search(name) and isinstance(v, int)],
    )


class DetectionJudge:
    """Tolerances on rows are absolute: a tenth of a coordinate would let a box stray far."""

    top1 = None

    def __init__(
        self,
        expected: Answers,
        names: Sequence[str],
        tolerances: Sequence[float],
        drops: Sequence[float],
        thresholds: Sequence[float],
        caps: Sequence[int] = (),
    ) -> None:
        """`caps` are lengths at which the model may cut a list off."""
        self._caps = caps
        self._expected, self._names, self._tolerances = expected, names, tolerances
        self._groups, self._drop, self._thresholds = (
            row_groups(expected, names),
            min(drops),
            thresholds,
        )
        self._rows = sum(len(answer[group[0]]) for answer in expected for group in self._groups)
        if not self._rows:
            raise HeadraceError(
                "The model's outputs are empty for every sample, and so verify nothing. Give "
                "images in which it detects something, or lower its score threshold."
            )
        self._fixed = [
            i for i in range(len(names)) if not any(i in group for group in self._groups)
        ]
        batches = [np.zeros(1, int)] * len(expected)
        parts = ([each[i] for i in self._fixed] for each in (names, tolerances, drops))
        self._rest = Judge(self._only_fixed(expected), batches, [], None, *parts)  # type: ignore[arg-type]

    def verdict(self, found: Answers, reduced: bool) -> Verdict:
        faults, worst = [], 0.0
        for sample, (outputs, originals) in enumerate(zip(found, self._expected)):
            reason = self._wrong_form(outputs, originals)
            if reason:
                return Verdict(reason)
            for group in self._groups:
                unmatched, error = self._compare(group, outputs, originals)
                faults += [f"in sample {sample}, {fault}" for fault in unmatched]
                worst = max(worst, error)
        share = min(len(faults) / self._rows, 1)
        reason = faults[0] if share > (self._drop + ROUNDING if reduced else 0) else None
        if self._fixed and not reason:
            reason = self._rest.verdict(self._only_fixed(found), reduced).reason
        return Verdict(reason, None, 1 - share, worst)

    def _only_fixed(self, answers: Answers) -> Answers:
        return [[answer[index] for index in self._fixed] for answer in answers]

    def _wrong_form(self, outputs: list[np.ndarray], originals: list[np.ndarray]) -> str | None:
        if len(outputs) != len(originals):
            return f"it gives {len(outputs)} outputs, not {len(originals)}"
        for group in self._groups:
            for index in group:
                own, original = outputs[index], originals[index]
                is_ragged = own.shape[:1] != outputs[group[0]].shape[:1] or not own.ndim
                differs = own.size and original.size and own.shape[1:] != original.shape[1:]
                if is_ragged or differs or own.dtype != original.dtype:
                    return f"{self._names[index]} is {describe([own])}, not {describe([original])}"
                if not np.isfinite(own).all() and np.isfinite(original).all():
                    return f"{self._names[index]} is not finite"
        return None

    def _compare(
        self, group: list[int], outputs: list[np.ndarray], originals: list[np.ndarray]
    ) -> tuple[list[str], float]:
        """What is wrong, and the largest error among the rows that match."""
        # Floats pick out the row before a label is compared, and masks, which are large, come last.
        columns = sorted(
            group, key=lambda i: (originals[i][:1].size > 16, originals[i].dtype.kind != "f")
        )
        free, faults, worst = list(range(len(outputs[group[0]]))), [], 0.0
        for row in range(len(originals[group[0]])):
            near, errors, fault = np.array(free, int), np.zeros(len(free)), f"row {row} is missing"
            for index in columns if free else ():
                gaps = np.abs(outputs[index][near].astype(np.float64) - originals[index][row])
                gaps = gaps.reshape(len(near), -1).max(axis=1, initial=0)
                fits = gaps <= self._tolerances[index]
                near, errors = near[fits], np.maximum(errors, gaps)[fits]
                if not len(near):
                    fault = f"row {row} is off by {gaps.min():.2g} in {self._names[index]}"
                    break
            if len(near):
                free.remove(int(near[errors.argmin()]))
                worst = max(worst, float(errors.min()))
            elif not self._is_borderline(group, originals, row, outputs):
                faults.append(fault)
        extra = [row for row in free if not self._is_borderline(group, outputs, row, originals)]
        return faults + [f"row {row} is extra" for row in extra[len(faults) :]], worst

    def _is_borderline(
        self, group: list[int], own: list[np.ndarray], row: int, other: list[np.ndarray]
    ) -> bool:
        """Whether rounding could take the row past the score threshold, or off a full list."""
        index = next(
            (i for i in group if "score" in self._names[i].lower() and own[i].ndim == 1), None
        )
        if index is None:
            return False
        seen = np.concatenate([answer[index] for answer in self._expected])
        guessed = (
            math.floor(seen.min(initial=1) / USUAL_THRESHOLD_STEP + ROUNDING) * USUAL_THRESHOLD_STEP
        )
        slack, score = self._tolerances[index], own[index][row]
        at_threshold = any(abs(score - edge) <= slack for edge in self._thresholds or [guessed])
        if len(other[index]) != len(own[index]):
            return at_threshold
        # A rival with the same score may have taken its place. That is another detection.
        lengths = [len(answer[index]) for answer in self._expected]
        is_full = (
            len(own[index]) in self._caps or lengths.count(len(own[index])) == len(lengths) > 1
        )
        is_last = row == own[index].argmin() and abs(score - other[index].min()) <= slack
        may_swap = is_last and (at_threshold or is_full)
        return bool(may_swap) and not self._overlaps(
            group, own, row, other, int(other[index].argmin())
        )

    def _overlaps(
        self,
        group: list[int],
        own: list[np.ndarray],
        row: int,
        other: list[np.ndarray],
        rival: int,
    ) -> bool:
        """Whether the rival is this detection, only moved or otherwise labelled."""
        boxes = [i for i in group if "box" in self._names[i].lower() and own[i].shape[1:] == (4,)]
        if not boxes:
            return True
        first, second = own[boxes[0]][row], other[boxes[0]][rival]
        return bool((np.minimum(first[2:], second[2:]) >= np.maximum(first[:2], second[:2])).all())
