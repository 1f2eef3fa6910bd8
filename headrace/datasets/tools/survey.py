"""The sizes of a dataset's images, from a few hundred of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from headrace.datasets.sources.base import Source, nothing_readable
from headrace.datasets.sources.duplicates.scan import scan_images

SURVEYED_IMAGES = 256


@dataclass(frozen=True)
class Survey:
    sizes: np.ndarray
    """The upright width and height of each image that was looked at."""

    @property
    def size(self) -> tuple[int, int]:
        """The median width and height."""
        width, height = np.median(self.sizes, axis=0)
        return int(width), int(height)

    @property
    def aspects(self) -> np.ndarray:
        """Each width over its height."""
        return self.sizes[:, 0] / self.sizes[:, 1]

    @property
    def aspect(self) -> float:
        return float(np.median(self.aspects))


def survey(source: Source, workers: int | None = None) -> Survey:
    """Looks at evenly spaced images, so every process of a run gets the same answer."""
    count = min(len(source), SURVEYED_IMAGES)
    spaced = source.subset(np.arange(count) * len(source) // count)
    scan = scan_images({"sizes": spaced}, workers, keep_thumbnails=False)
    if not scan.decoded.any():
        raise nothing_readable(source)
    return Survey(scan.sizes[scan.decoded])
