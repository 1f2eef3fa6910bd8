"""Finding images that are one picture, within a split and across splits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from headrace.datasets.sources.base import Source
from headrace.datasets.sources.duplicates.scan import scan_images
from headrace.datasets.sources.duplicates.sets import are_copies, linked_sets, similar_pairs

KEPT_FIRST = ("test", "validation", "train")


def distinct_samples(
    splits: Mapping[str, Source], with_similar: bool, workers: int | None = None
) -> dict[str, np.ndarray]:
    """The indices to keep of each split, so that one image is left of each set of duplicates.

    That is the test split's copy, or else validation's; of several, the largest, then the first.
    `with_similar` takes images that only look alike for duplicates too.
    """
    scan = scan_images({name: splits[name] for name in KEPT_FIRST if name in splits}, workers)
    areas = scan.sizes.prod(axis=1, dtype=np.int64)
    kept = np.ones(len(areas), bool)
    pairs = similar_pairs(scan, scan.decoded)
    for rows in linked_sets(pairs if with_similar else pairs[are_copies(scan, pairs, workers)]):
        kept[rows] = False
        kept[rows[np.lexsort((-areas[rows], scan.splits[rows]))[0]]] = True
    return {name: np.flatnonzero(kept[scan.rows_of(name)]) for name in splits}


def resembles(images: Source, others: Sequence[Source]) -> np.ndarray:
    """For each of `images`, whether it is a copy or an edit of an image of `others`."""
    held = {f"held-out images ({n})": source for n, source in enumerate(others, 1)}
    scan = scan_images({"unlabelled images": images, **held})
    found = np.zeros(len(scan.splits), bool)
    for rows in linked_sets(similar_pairs(scan, scan.decoded)):
        found[rows] = scan.splits[rows].any()
    return found[: len(images)]
