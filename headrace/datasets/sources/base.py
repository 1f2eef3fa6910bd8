"""What every dataset offers, and views of part of one."""

from __future__ import annotations

import functools
import hashlib
import logging
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict

import numpy as np
from PIL import Image

from headrace.config.sections.pixels import PixelSpec, pixels_text
from headrace.config.tasks import TASKS
from headrace.datasets.decode.pillow import decode
from headrace.errors import CorruptImage, DatasetError, SettingsError, first_line, some_of
from headrace.storage import Prefetch

log = logging.getLogger(__name__)

NO_BOXES = np.zeros((0, 4), np.float32)
FINGERPRINT_PROBES = 256
BY_SHAPE = ("classification", "multilabel")
"""The tasks that the labels' shape tells apart."""


class Source:
    """One split of a dataset. It is also a map-style dataset of (PIL image, label) pairs.

    A subclass needs only `classes`, `labels` and `read`.
    """

    classes: list[str]
    """Grades are from the lowest up. For regression, these are the targets' names."""
    labels: np.ndarray
    """Each sample's class number; for multi-label data, (samples, classes) of 0 and 1; for
    regression, float64 (samples, targets)."""
    stated_task: str | None = None
    """As a setting or a pack gives it."""
    format = "custom"
    groups: np.ndarray | None = None
    """A number for each sample, shared by those that must stay on one side of a split."""
    thread_safe = True
    """Whether several threads may call `read` at once."""
    is_remote = False
    block_starts: np.ndarray | None = None
    """The first sample of each run of samples that can only be read whole."""
    shuffle_window: int | None = None
    cache_size: int | None = None
    applied_steps: tuple[str, ...] = ()
    """Preprocessing that the stored images have already had."""
    notes: tuple[str, ...] = ()
    """What is odd about the dataset, but does not stop it from being read."""
    class_folders: Path | None = None
    """The folder in which any new folder would become a class."""
    pixels = PixelSpec()
    """How its original images become 8-bit RGB."""
    stated_pixels: Mapping[str, Any] = {}
    """Those of `pixels` that its metadata or `open_dataset` gives, and that were not detected."""
    applied_pixels: Mapping[str, Any] = {}
    """Those that the stored images have already had. `read` then gives them as `Rendered`."""
    transform: Callable[[Any], Any] | None = None

    @functools.cached_property
    def path(self) -> str:
        """Where the dataset lies, for messages."""
        return type(self).__name__

    @property
    def task(self) -> str:
        """What its labels mean: one of `TASKS`."""
        if self.stated_task and self.stated_task not in BY_SHAPE:
            return self.stated_task
        return BY_SHAPE[np.ndim(self.labels) == 2]

    @task.setter
    def task(self, name: str) -> None:
        self.stated_task = name

    @property
    def label_kind(self) -> str:
        """A subclass may have a `task` of its own, which means something else."""
        is_ours = self.task in tuple(TASKS)
        return TASKS[self.task if is_ours else BY_SHAPE[np.ndim(self.labels) == 2]].labels

    @property
    def multi_label(self) -> bool:
        return self.label_kind == "flags"

    @property
    def exif_rotation(self) -> bool:
        return self.pixels.exif_rotation

    @exif_rotation.setter
    def exif_rotation(self, upright: bool) -> None:
        self.pixels = replace(self.pixels, exif_rotation=upright)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        index = range(len(self))[operator.index(index)]
        try:
            image = image_at(self, index)
        except CorruptImage as error:
            raise CorruptImage(
                f"Cannot use {self.name(index)}: {error}. Remove or replace it."
            ) from None
        label = np.array(self.labels[index], np.float32 if self.label_kind == "numbers" else None)
        image = self.transform(image) if self.transform else image
        return image, label if label.ndim else int(label)

    def __repr__(self) -> str:
        labels = f"in {len(self.classes):,} classes"
        labels = (
            f"with values of {some_of(self.classes)}" if self.label_kind == "numbers" else labels
        )
        return f"{len(self):,} images {labels} ({self.format}, {self.path})"

    def name(self, index: int) -> str:
        """Where a sample lies, for messages."""
        return f"{self.path}, image {index}"

    def id(self, index: int) -> str:
        """What the dataset calls a sample: its table's cell as written, or else its path inside
        the dataset, or else its number."""
        name, inside = self.name(index), f"{self.path}/"
        return name[len(inside) :] if name.startswith(inside) else str(index)

    def key(self, index: int) -> str:
        """A name that a sample keeps when the dataset is moved, or gains other samples."""
        return self.id(index)

    def label_counts(self) -> np.ndarray:
        """The number of samples in each class. Every sample has every target."""
        if self.label_kind == "numbers":
            return np.full(len(self.classes), len(self))
        if self.multi_label:
            return np.asarray(np.sum(self.labels, axis=0, dtype=np.int64))
        return np.bincount(self.labels, minlength=len(self.classes))

    def label_text(self, label: Any) -> str:
        """One sample's label, for a caption."""
        if self.label_kind == "numbers":
            return some_of(f"{name} {value:,.7g}" for name, value in zip(self.classes, label))
        numbers = np.flatnonzero(label).tolist() if self.multi_label else [label]
        return some_of(self.classes[number] for number in numbers) or "no class"

    def subset(self, indices: Iterable[int]) -> Source:
        """These samples, in this order, with any repeats. A mask of booleans works too."""
        return Selection(self, _checked_indices(indices, len(self)))

    def relatives(self, groups: Collection[int]) -> list[str]:
        """Files that are not samples, though they belong to a scored split or to these groups."""
        return []

    def boxes(self, index: int) -> np.ndarray:
        """(x1, y1, x2, y2) rows, as fractions of the width and height."""
        return NO_BOXES

    def read(self, indices: np.ndarray) -> list[Any]:
        """For each sample: its file's bytes, its HWC pixels, or a CorruptImage that says why."""
        raise NotImplementedError

    def stacked(self, indices: np.ndarray) -> np.ndarray | None:
        """What `read` gives as one NHWC array, if the images are held so."""
        return None

    def prefetch(self, upcoming: Iterable[np.ndarray]) -> Prefetch:
        """Start fetching a remote source's samples, in the order in which they will be read."""
        return Prefetch()

    def download(self) -> Prefetch:
        """Start copying a remote source's shards into the cache, if they fit there."""
        return Prefetch()

    def fingerprint(self) -> dict[str, Any]:
        """Enough to tell this dataset from another, wherever it is mounted."""
        contents = hashlib.sha256()
        for stored in probes(self):
            contents.update(stored_bytes(stored))
        labels = np.asarray(
            self.labels, {"flags": "u1", "numbers": "<f8"}.get(self.label_kind, "<i4")
        )
        return {
            "number of images": len(self),
            "class names": hashlib.sha256(ascii(self.classes).encode()).hexdigest(),
            "labels": hashlib.sha256(labels.tobytes()).hexdigest(),
            "images": contents.hexdigest(),
        }


def probes(source: Source) -> Iterator[Any]:
    """Evenly spaced samples, as stored."""
    count = min(len(source), FINGERPRINT_PROBES)
    for step in range(count):
        yield source.read(np.array([step * len(source) // count]))[0]


def stored_bytes(stored: Any) -> Any:
    if isinstance(stored, np.ndarray):
        return np.ascontiguousarray(stored)
    return b"" if isinstance(stored, CorruptImage) else stored


def _checked_indices(given: Any, length: int) -> np.ndarray:
    if isinstance(given, slice):
        return np.arange(length)[given]
    plain = given.tolist() if hasattr(given, "tolist") else given
    indices = np.array(list(plain) if isinstance(plain, Iterable) else plain)
    if indices.dtype == bool and indices.shape == (length,):
        return np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise SettingsError(
            f"subset takes whole numbers, or a mask of {length:,} booleans, not {given!r:.60}."
        )
    indices = indices.astype(np.int64)
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise NoSuchSample(
            f"There is no sample {outside[0]} among {length:,}. They are numbered from 0."
        )
    return np.where(indices < 0, indices + length, indices)


class NoSuchSample(DatasetError, IndexError):
    """An index is past the end of a source."""


Splits = Dict[str, "Callable[[], Source]"]


class Selection(Source):
    """Some of a source's samples, optionally under other labels."""

    def __init__(self, whole: Source, indices: np.ndarray) -> None:
        self._whole, self._indices = whole, indices
        self.format, self.path, self.classes = whole.format, whole.path, whole.classes
        self.applied_steps, self.pixels = whole.applied_steps, whole.pixels
        self.stated_pixels, self.applied_pixels = whole.stated_pixels, whole.applied_pixels
        self.notes, self.class_folders = whole.notes, whole.class_folders
        self.transform, self.thread_safe = whole.transform, whole.thread_safe
        self.is_remote, self.shuffle_window = whole.is_remote, whole.shuffle_window
        self.cache_size = whole.cache_size
        if whole.block_starts is not None:
            blocks = whole.block_starts.searchsorted(indices, "right")
            self.block_starts = np.flatnonzero(np.diff(blocks, prepend=0))
        self.labels = np.asarray(whole.labels)[indices]
        is_stated = whole.stated_task in BY_SHAPE or whole.label_kind in ("numbers", "grade")
        self.stated_task = whole.task if is_stated else None
        self.groups = None if whole.groups is None else np.asarray(whole.groups)[indices]

    def id(self, index: int) -> str:
        return self._whole.id(int(self._indices[index]))

    def key(self, index: int) -> str:
        return self._whole.key(int(self._indices[index]))

    def name(self, index: int) -> str:
        return self._whole.name(int(self._indices[index]))

    def relatives(self, groups: Collection[int]) -> list[str]:
        return self._whole.relatives(groups)

    def boxes(self, index: int) -> np.ndarray:
        return self._whole.boxes(int(self._indices[index]))

    def read(self, indices: np.ndarray) -> list[Any]:
        return self._whole.read(self._indices[indices])

    def stacked(self, indices: np.ndarray) -> np.ndarray | None:
        return self._whole.stacked(self._indices[indices])

    def prefetch(self, upcoming: Iterable[np.ndarray]) -> Prefetch:
        return self._whole.prefetch(self._indices[indices] for indices in upcoming)

    def download(self) -> Prefetch:
        return self._whole.download() if 2 * len(self) > len(self._whole) else Prefetch()


def image_at(source: Source, index: int) -> Image.Image:
    """Decoded, and not transformed."""
    return decode(source.read(np.array([index]))[0], source.pixels)


def nothing_readable(source: Source) -> DatasetError:
    return DatasetError(f"No image could be read. `headrace check {source.path}` says why.")


def unreadable_shard(shard: object, error: OSError) -> DatasetError:
    return DatasetError(f"Cannot read {shard}: {first_line(error)}. Restore it, and start again.")


def with_pixels(source: Source, pixels: PixelSpec) -> Source:
    """The same images, decoded under other settings."""
    if source.applied_pixels and source.applied_pixels != pixels.non_default_pixels:
        log.warning(
            f"The images of {source.path} have had {pixels_text(source.applied_pixels)}, and the "
            "model's own had other pixel settings. For its true answers, give the originals."
        )
    view = source.subset(range(len(source)))
    view.pixels = pixels
    return view


def with_labels(source: Source, labels: np.ndarray) -> Source:
    """The same images, under other labels of the same kind."""
    view = Selection(source, np.arange(len(source)))
    view.labels = labels
    return view


def relabelled(source: Source, classes: Sequence[str], new_labels: Sequence[int]) -> Source:
    """The same images, where old label `i` is `new_labels[i]` among `classes`."""
    view = Selection(source, np.arange(len(source)))
    view.classes = list(classes)
    if source.label_kind == "numbers":
        view.labels = np.zeros((len(source), len(classes)))
        view.labels[:, list(new_labels)] = source.labels
    elif source.multi_label:
        view.labels = np.zeros((len(source), len(classes)), np.uint8)
        for old, new in enumerate(new_labels):
            view.labels[:, new] |= source.labels[:, old]
    else:
        view.labels = np.asarray(new_labels, np.int32)[source.labels]
    return view
