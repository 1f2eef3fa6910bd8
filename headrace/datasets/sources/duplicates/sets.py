"""Sets of images that are all one picture."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from headrace.datasets.sources.duplicates.matching import are_copies, are_edits
from headrace.datasets.sources.duplicates.neighbours import (
    NEIGHBOURS,
    Neighbours,
    nearest_neighbours,
)
from headrace.datasets.sources.duplicates.scan import Scan

COPY_DISTANCE, EDIT_DISTANCE = 0.02, 0.4
"""Neighbours that are further apart are not worth a closer look."""
EDIT_RATIO = 0.6
LOOK_ALIKE_DISTANCE = 0.1
PAIRS_AT_ONCE = 256


def duplicate_sets(scan: Scan, eligible: np.ndarray) -> list[np.ndarray]:
    """Rows of the scan, in order, among those that the mask `eligible` allows."""
    rows = np.flatnonzero(eligible)
    leaders = np.arange(len(eligible))
    _, firsts, same = np.unique(scan.digests[rows], return_index=True, return_inverse=True)
    leaders[rows] = rows[firsts][same]
    crowded = True
    while crowded:
        distinct = rows[leaders[rows] == rows]
        near = nearest_neighbours(scan.luma, distinct)
        first, second = _pairs(distinct, near, near.distances < COPY_DISTANCE)
        _join(leaders, *_matching(are_copies, scan, first, second))
        # Copies that fill an image's list of neighbours may have hidden others.
        crowded = np.bincount(leaders[distinct], minlength=1).max() > NEIGHBOURS
    first, second = _pairs(distinct, near, _stand_out(near))
    apart = leaders[first] != leaders[second]
    _join(leaders, *_matching(are_edits, scan, first[apart], second[apart]))

    shared = rows[np.bincount(leaders)[leaders[rows]] > 1]
    shared = shared[np.argsort(leaders[shared], kind="stable")]
    return np.split(shared, np.flatnonzero(np.diff(leaders[shared])) + 1) if len(shared) else []


def _stand_out(near: Neighbours) -> np.ndarray:
    """Lowe's ratio test. Among look-alikes, such as scans or parts on one conveyor belt, a close
    likeness proves nothing."""
    usual = near.distances[:, -1]
    usual = np.minimum(usual[:, None], usual[near.others])
    close = near.distances < np.minimum(EDIT_DISTANCE, EDIT_RATIO * usual)
    return close & (usual > LOOK_ALIKE_DISTANCE)


def _pairs(rows: np.ndarray, near: Neighbours, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    one, other = np.nonzero(chosen)[0], near.others[chosen]
    codes = np.unique(np.minimum(one, other) * len(rows) + np.maximum(one, other))
    return rows[codes // max(len(rows), 1)], rows[codes % max(len(rows), 1)]


def _matching(
    test: Callable[[Scan, np.ndarray, np.ndarray], np.ndarray],
    scan: Scan,
    first: np.ndarray,
    second: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    passed = np.zeros(len(first), bool)
    for start in range(0, len(first), PAIRS_AT_ONCE):
        part = slice(start, start + PAIRS_AT_ONCE)
        passed[part] = test(scan, first[part], second[part])
    return first[passed], second[passed]


def _join(leaders: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Union-find. Each row's leader ends as the first row of its set."""
    while (leaders[first] != leaders[second]).any():
        a, b = leaders[first], leaders[second]
        np.minimum.at(leaders, np.maximum(a, b), np.minimum(a, b))
        while (leaders != leaders[leaders]).any():
            leaders[:] = leaders[leaders]
