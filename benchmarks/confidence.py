"""A model's calibration, abstention and unknowns, on images that its run never saw.

python benchmarks/confidence.py FURTHER_IMAGES FOREIGN_IMAGES RUN_OR_EXPORT...
python benchmarks/confidence.py    # simulates how often the precision promised is kept
"""

from __future__ import annotations

import math
import sys
from pathlib import Path

import numpy as np
from comparison import find_photos

from headrace.api.prediction import assess
from headrace.api.splits import as_trained
from headrace.api.trained import open_trained
from headrace.datasets.factory import open_dataset
from headrace.datasets.sources.files import FileList
from headrace.evaluation.abstention import PrecisionNotShown, level_for, precision_levels
from headrace.evaluation.answers import OK, UNKNOWN, least_confidence, statuses
from headrace.tasks.metrics import calibration_error

TRIALS = 2000


def measure(further: str, foreign: str, checkpoint: str) -> list[str]:
    trained = open_trained(checkpoint, {})
    real = trained.task.align(as_trained(open_dataset(further), trained))
    others = as_trained(FileList([*map(str, find_photos(Path(foreign)))]), trained)
    found, far = (assess(trained, each, -math.inf, alone=True) for each in (real, others))
    right, confidence = found["label"] == real.labels, found["confidence"]
    cells = [checkpoint, f"{right.mean():.1%}", f"{calibration_error(confidence, right):.3f}"]
    for precision in (0.9, 0.95):
        cuts = least_confidence(trained, precision), trained.calibration.unknown_above
        ok = statuses(confidence, found["novelty"], *cuts) == OK
        cells.append(f"{ok.mean():.1%}, {right[ok].mean():.1%}" if ok.any() else "none")
    return [*cells, *(f"{np.mean(each['status'] == UNKNOWN):.1%}" for each in (far, found))]


def simulate(count: int, top: float, slope: float) -> str:
    """An answer of confidence c is right with chance top - slope * (1 - c), and c is uniform."""
    random, cuts = np.random.default_rng(1), np.ones(TRIALS)
    for trial in range(TRIALS):
        confidence = random.random(count)
        levels = precision_levels(confidence, random.random(count) < top - slope * (1 - confidence))
        try:
            cuts[trial] = level_for(levels, 0.95)["confidence"]
        except PrecisionNotShown:
            continue
    kept = (cuts == 1) | (top - slope * (1 - cuts) / 2 >= 0.95)
    return f"{kept.mean():.1%} ({1 - cuts.mean():.0%})"


def main() -> None:
    if sys.argv[1:]:
        print("Model | Top-1 | ECE | 0.9: answered, right | 0.95 | Foreign unknown | Real unknown")
        for checkpoint in sys.argv[3:]:
            print(" | ".join(measure(sys.argv[1], sys.argv[2], checkpoint)), flush=True)
        return
    print("Accuracy, surest to least sure | Kept (answered) with 300 held out | 900 | 5,000")
    for top, slope in ((1, 0.2), (0.98, 0.1), (0.9499, 0)):
        cells = (simulate(count, top, slope) for count in (300, 900, 5000))
        print(" | ".join([f"{top:.2%} to {top - slope:.2%}", *cells]))


if __name__ == "__main__":
    main()
