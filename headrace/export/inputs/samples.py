"""The inputs on which candidates are calibrated, and the others on which they are verified."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_FOR_CALIBRATION = 200
PROBE_SIZES = (1, 2, 3, 5, 11)
SWEEP_SIZE = 8


class Samples(NamedTuple):
    inputs: list[np.ndarray]
    """An array for each of the model's arguments, with a row for each sample."""
    labels: np.ndarray | None

    @property
    def size(self) -> int:
        return len(self.inputs[0])

    def rows(self, chosen: np.ndarray) -> Samples:
        labels = None if self.labels is None else self.labels[chosen]
        return Samples([np.ascontiguousarray(array[chosen]) for array in self.inputs], labels)

    def batch(self, size: int) -> list[np.ndarray]:
        """The first samples, over again if there are too few."""
        return self.rows(np.arange(size) % self.size).inputs


class Data(NamedTuple):
    calibration: Samples
    verification: Samples


def shuffled_rows(count: int) -> np.ndarray:
    """Datasets are often sorted by class, so their first rows would not stand for the rest."""
    return np.random.default_rng(0).permutation(count)


def divide(count: int, most_verified: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows for calibration and other rows for verification, where one set must serve for both."""
    rows, cut = shuffled_rows(count), min((count + 1) // 3, MOST_FOR_CALIBRATION)
    return rows[:cut], rows[cut : cut + most_verified]


def sweep(count: int) -> list[np.ndarray]:
    """The rows of batches that cover each sample once."""
    return np.split(np.arange(count), range(SWEEP_SIZE, count, SWEEP_SIZE))


def probes(count: int, batch_sizes: Sequence[int]) -> list[np.ndarray]:
    """The rows of a batch of each size, which show whether the batch is really dynamic."""
    return [np.arange(size) % count for size in sorted({*PROBE_SIZES, *batch_sizes})]
