"""The confidence above which a model's answers are as precise as was asked.

Held-out answers are ranked by confidence and tested at 20 depths, each with a lower confidence
bound on its precision. Taking the deepest that passes is a repeated test, so the bounds use
Pocock's critical value for 20 looks: the chance that a false promise passes is at most 10%.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import TypedDict

import numpy as np

from headrace.errors import HeadraceError, SettingsError
from headrace.tasks.metrics import wilson_interval

LOOKS, Z = 20, 2.1
USUAL_PRECISIONS = (0.8, 0.9, 0.95, 0.99)


class Level(TypedDict):
    """Of the held-out images, `answered` had this `confidence` or more, and `correct` of those
    were right. New images that reach it are right at least `precision` of the time."""

    confidence: float
    answered: int
    correct: int
    precision: float


class PrecisionNotShown(HeadraceError):
    """The held-out images do not show that any answers are so precise."""


def precision_levels(confidence: np.ndarray, correct: np.ndarray) -> list[Level]:
    """From the most confident answers to all of them. Equal confidences are never parted, and a
    cut lies midway between two, so that rounding does not move an image across it."""
    order = np.argsort(-confidence, kind="stable")
    ranked, hits = confidence[order].astype(np.float64), np.cumsum(correct[order])
    depths = np.ceil(len(ranked) * np.arange(1, LOOKS + 1) / LOOKS).astype(int)
    return [
        {
            "confidence": float(ranked[n - 1 : n + 1].mean()) if n < len(ranked) else 0.0,
            "answered": n,
            "correct": int(hits[n - 1]),
            "precision": wilson_interval(int(hits[n - 1]), n, Z)[0],
        }
        for n in np.unique(np.searchsorted(-ranked, -ranked[depths - 1], "right")).tolist()
    ]


def level_for(levels: Sequence[Level], min_precision: float) -> Level:
    """The one that answers most."""
    if not isinstance(min_precision, Real) or not 0 < min_precision < 1:
        raise SettingsError(
            f"min_precision is a fraction above 0 and below 1, such as 0.95, not {min_precision!r}."
        )
    passed = [level for level in levels if level["precision"] >= min_precision]
    if passed:
        return passed[-1]
    total, wanted = levels[-1]["answered"], f"{100 * min_precision:g}%"
    shown = math.floor(100 * max(level["precision"] for level in levels))
    needed = min(_needed(level, min_precision) * total / level["answered"] for level in levels)
    if math.isinf(needed):
        raise PrecisionNotShown(
            f"Even the most confident answers on the {total:,} held-out images are not over "
            f"{wanted} right. They show a precision of {shown}%: ask for that, or improve the "
            "model."
        )
    raise PrecisionNotShown(
        f"{total:,} held-out images are too few to show a precision of {wanted}. At their rate of "
        f"errors, about {math.ceil(needed):,} would do. They show {shown}%: ask for that, or train "
        "with more validation images."
    )


def _needed(level: Level, precision: float) -> float:
    """How many answers, right as often as these, would put Wilson's bound at `precision`."""
    lead = level["correct"] / level["answered"] - precision
    return Z**2 * precision * (1 - precision) / lead**2 if lead > 0 else math.inf
