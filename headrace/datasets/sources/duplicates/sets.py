"""Sets of images that are all one picture, and pairs that only look alike."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from headrace.config.launch import cores_per_process
from headrace.datasets.decode.pillow import decode_thumbnail
from headrace.datasets.parallel import progress
from headrace.datasets.sources.duplicates.matching import (
    DETAIL_SIDE,
    are_one_picture,
    look_like_copies,
    look_like_edits,
)
from headrace.datasets.sources.duplicates.neighbours import (
    NEIGHBOURS,
    Neighbours,
    nearest_neighbours,
)
from headrace.datasets.sources.duplicates.scan import CHUNK, SIDE, Scan
from headrace.errors import CorruptImage

COPY_DISTANCE, EDIT_DISTANCE = 0.02, 0.4
"""Neighbours that are further apart are not worth a closer look."""
EDIT_RATIO = 0.6
LOOK_ALIKE_DISTANCE = 0.1
PAIRS_AT_ONCE = 256


def similar_pairs(scan: Scan, eligible: np.ndarray) -> np.ndarray:
    """(pairs, 2) rows of the scan whose thumbnails match, among those that the mask allows.

    There are enough pairs to link each set of such images, and not every one within it.
    """
    rows = np.flatnonzero(eligible)
    leaders = np.arange(len(eligible))
    _, firsts, same = np.unique(scan.digests[rows], return_index=True, return_inverse=True)
    leaders[rows] = rows[firsts][same]
    found = [np.stack([leaders[rows], rows], axis=1)[leaders[rows] != rows]]
    crowded = True
    while crowded:
        distinct = rows[leaders[rows] == rows]
        near = nearest_neighbours(scan.luma, distinct)
        first, second = _pairs(distinct, near, near.distances < COPY_DISTANCE)
        found.append(_matching(look_like_copies, scan, first, second))
        _join(leaders, *found[-1].T)
        # Copies that fill an image's list of neighbours may have hidden others.
        crowded = np.bincount(leaders[distinct], minlength=1).max() > NEIGHBOURS
    first, second = _pairs(distinct, near, _stand_out(near))
    apart = leaders[first] != leaders[second]
    return np.concatenate([*found, _matching(look_like_edits, scan, first[apart], second[apart])])


def are_copies(scan: Scan, pairs: np.ndarray, workers: int | None) -> np.ndarray:
    """Which similar pairs are one picture. Those whose bytes differ are decoded again, larger."""
    same = scan.digests[pairs[:, 0]] == scan.digests[pairs[:, 1]]
    doubtful = np.flatnonzero(~same)
    starts = range(0, len(doubtful), PAIRS_AT_ONCE)

    def compare(images: list[Image.Image | None]) -> bool:
        first, second = images
        return first is not None and second is not None and are_one_picture(first, second)

    with ThreadPoolExecutor(workers or cores_per_process()) as pool:
        for start in progress(starts, len(starts), "Comparing similar images", "batch"):
            part = doubtful[start : start + PAIRS_AT_ONCE]
            larger = dict(_larger_thumbnails(scan, np.unique(pairs[part])))
            images = ([larger.get(row) for row in pair] for pair in pairs[part].tolist())
            same[part] = list(pool.map(compare, images))
    return same


def linked_sets(pairs: np.ndarray) -> list[np.ndarray]:
    """The rows that the pairs link, each set in order."""
    if not len(pairs):
        return []
    leaders, rows = np.arange(pairs.max() + 1), np.unique(pairs)
    _join(leaders, *pairs.T)
    rows = rows[np.argsort(leaders[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(leaders[rows])) + 1)


def _larger_thumbnails(scan: Scan, rows: np.ndarray) -> Iterator[tuple[int, Image.Image]]:
    for number, source in enumerate(scan.sources.values()):
        own = rows[scan.splits[rows] == number].tolist()
        for chunk in (own[start : start + CHUNK] for start in range(0, len(own), CHUNK)):
            for row, stored in zip(
                chunk, source.read(np.array([scan.sample(r)[1] for r in chunk]))
            ):
                side = int(np.clip(scan.sizes[row].min(), SIDE, DETAIL_SIDE))
                with contextlib.suppress(CorruptImage):  # it has changed since the scan
                    yield row, decode_thumbnail(stored, source.pixels, side)[0]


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
) -> np.ndarray:
    passed = np.zeros(len(first), bool)
    for start in range(0, len(first), PAIRS_AT_ONCE):
        part = slice(start, start + PAIRS_AT_ONCE)
        passed[part] = test(scan, first[part], second[part])
    return np.stack([first, second], axis=1)[passed]


def _join(leaders: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Union-find. Each row's leader ends as the first row of its set."""
    while (leaders[first] != leaders[second]).any():
        a, b = leaders[first], leaders[second]
        np.minimum.at(leaders, np.maximum(a, b), np.minimum(a, b))
        while (leaders != leaders[leaders]).any():
            leaders[:] = leaders[leaders]
