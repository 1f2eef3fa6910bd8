"""What a dataset is like, from its labels and a few hundred of its images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from headrace.datasets.duplicates.scan import scan_images
from headrace.datasets.sources.base import Source
from headrace.errors import DatasetError

SURVEYED_IMAGES = 256
GREYSCALE_SHARE = 0.95


@dataclass(frozen=True)
class Survey:
    class_counts: np.ndarray
    sizes: np.ndarray
    """The upright width and height of each image that was looked at."""
    grey_share: float
    """Of images without colour, however they are stored."""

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

    @property
    def greyscale(self) -> bool:
        return self.grey_share >= GREYSCALE_SHARE

    @property
    def imbalance(self) -> float:
        """The largest class over the smallest that has any images."""
        counts = self.class_counts[self.class_counts > 0]
        return float(counts.max() / counts.min()) if len(counts) else 1.0


def survey(source: Source, workers: int | None = None) -> Survey:
    """Looks at evenly spaced images, so every process of a run gets the same answer."""
    count = min(len(source), SURVEYED_IMAGES)
    scan = scan_images({"sizes": source.subset(np.arange(count) * len(source) // count)}, workers)
    if not scan.decoded.any():
        raise DatasetError(f"No image could be read. `headrace check {source.path}` says why.")
    grey_share = float(scan.is_grey(scan.decoded).mean())
    return Survey(source.label_counts(), scan.sizes[scan.decoded], grey_share)
