"""What every dataset offers, and views of part of one."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict

import numpy as np

from headrace.config.sections.pixels import PixelSpec
from headrace.datasets.decode.pillow import decode
from headrace.datasets.order import keys_for
from headrace.errors import CorruptImage, DatasetError

NO_BOXES = np.zeros((0, 4), np.float32)
FINGERPRINT_PROBES = 256


class Source:
    """One split of a dataset. It is also a map-style dataset of (PIL image, label) pairs."""

    format: str
    path: str
    classes: list[str]
    labels: np.ndarray
    applied_steps: tuple[str, ...] = ()
    """Preprocessing that the stored images have already had."""
    notes: tuple[str, ...] = ()
    """What is odd about the dataset, but does not stop it from being read."""
    class_folders: Path | None = None
    """The folder in which any new folder would become a class."""
    pixels = PixelSpec()
    """How its stored images become 8-bit RGB."""
    transform: Callable[[Any], Any] | None = None

    @property
    def exif_rotation(self) -> bool:
        return self.pixels.exif_rotation

    @exif_rotation.setter
    def exif_rotation(self, upright: bool) -> None:
        self.pixels = replace(self.pixels, exif_rotation=upright)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        index = range(len(self))[operator.index(index)]
        try:
            image = decode(self.read(np.array([index]))[0], self.pixels)
        except CorruptImage as error:
            raise CorruptImage(
                f"Cannot use {self.name(index)}: {error}. Remove or replace it."
            ) from None
        return self.transform(image) if self.transform else image, int(self.labels[index])

    def __repr__(self) -> str:
        return f"{len(self):,} images in {len(self.classes):,} classes ({self.format}, {self.path})"

    def name(self, index: int) -> str:
        """Where a sample lies, for messages."""
        return f"{self.path}, image {index}"

    def boxes(self, index: int) -> np.ndarray:
        """(x1, y1, x2, y2) rows, as fractions of the width and height."""
        return NO_BOXES

    def read(self, indices: np.ndarray) -> list[Any]:
        """For each sample: its file's bytes, its HWC pixels, or a CorruptImage that says why."""
        raise NotImplementedError

    def fingerprint(self) -> dict[str, Any]:
        """Enough to tell this dataset from another, wherever it is mounted."""
        contents = hashlib.sha256()
        count = min(len(self), FINGERPRINT_PROBES)
        for index in np.arange(count) * len(self) // count:
            stored = self.read(np.array([index]))[0]
            contents.update(b"" if isinstance(stored, CorruptImage) else stored)
        return {
            "number of images": len(self),
            "class names": hashlib.sha256(ascii(self.classes).encode()).hexdigest(),
            "labels": hashlib.sha256(self.labels.astype("<i4").tobytes()).hexdigest(),
            "images": contents.hexdigest(),
        }


Splits = Dict[str, "Callable[[], Source]"]


class Selection(Source):
    """Some of a source's samples, optionally under other labels."""

    def __init__(self, whole: Source, indices: np.ndarray) -> None:
        self._whole, self._indices = whole, indices
        self.format, self.path, self.classes = whole.format, whole.path, whole.classes
        self.applied_steps, self.pixels = whole.applied_steps, whole.pixels
        self.labels, self.class_folders = whole.labels[indices], whole.class_folders

    def name(self, index: int) -> str:
        return self._whole.name(int(self._indices[index]))

    def boxes(self, index: int) -> np.ndarray:
        return self._whole.boxes(int(self._indices[index]))

    def read(self, indices: np.ndarray) -> list[Any]:
        return self._whole.read(self._indices[indices])


def relabelled(source: Source, classes: Sequence[str], new_labels: Sequence[int]) -> Source:
    """The same images, where old label `i` is `new_labels[i]` among `classes`."""
    view = Selection(source, np.arange(len(source)))
    view.classes, view.labels = list(classes), np.asarray(new_labels, np.int32)[source.labels]
    return view


def hold_out(source: Source, share: float) -> tuple[Source, Source]:
    """Training and validation parts, with `share` of each class in the second.

    A class of two or more is in both. The choice does not depend on the run's seed, so that runs
    can be compared.
    """
    by_class = np.lexsort((keys_for(np.arange(len(source)), "holdout"), source.labels))
    counts = np.bincount(source.labels)
    quotas = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    labels = source.labels[by_class]
    held = np.arange(len(source)) - (np.cumsum(counts) - counts)[labels] < quotas[labels]
    if not held.any():
        raise DatasetError(
            f"No class of {source.path} has an image to spare for validation. "
            "Add images, or set holdout to 0."
        )
    return Selection(source, np.sort(by_class[~held])), Selection(source, np.sort(by_class[held]))
