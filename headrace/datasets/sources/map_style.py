"""A user's own dataset of (image, label) pairs, as a source."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from headrace.datasets.parallel import progress
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.files import read_file
from headrace.datasets.sources.metadata import MAX_CLASSES
from headrace.errors import CorruptImage, DatasetError, SettingsError, first_line

LABEL_ATTRIBUTES = ("targets", "labels", "_labels")
"""Where torchvision's datasets, and many written after them, keep their labels."""
LABEL_PROBES = 4


def as_source(dataset: Any) -> Source:
    """A Source as it is, and any other map-style dataset wrapped in one."""
    if not isinstance(dataset, Source):
        return MapSource(dataset)
    for needed in ("classes", "labels"):
        if not hasattr(dataset, needed):
            raise SettingsError(f"{dataset.path} has no {needed}. A Source must set them.")
    if dataset.format == Source.format:
        labels = _as_labels(dataset.labels, dataset.path)
        _require_named(labels, len(dataset.classes), dataset.path)
        if not isinstance(getattr(type(dataset), "labels", None), property):
            dataset.labels = labels
    return dataset


class MapSource(Source):
    """An image is PIL, a path, encoded bytes or uint8 pixels; a label is a number or a row."""

    format = "map-style"

    def __init__(self, dataset: Any) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, (str, bytes)):
            raise SettingsError(
                "A dataset comes from headrace.open_dataset(path), or has a length and gives an "
                f"(image, label) pair for each index. This is a {type(dataset).__name__}."
            )
        self.path = f"the {type(dataset).__name__}"
        inner, self._indices = _without_subsets(dataset)
        self._dataset = inner.samples if _is_plain_image_folder(inner) else inner
        self._stated_classes = getattr(inner, "classes", None)
        self.thread_safe = type(self._dataset) in (list, tuple)
        if not len(self):
            raise DatasetError(f"There are no samples in {self.path}.")

    def __len__(self) -> int:
        return len(self._indices)

    @functools.cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        stated = self._stated_labels()
        if stated is not None:
            return stated
        samples = progress(range(len(self)), len(self), "Reading labels", "sample")
        return _as_labels([_plain(self._pair(index)[1]) for index in samples], self.path)

    @functools.cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        count = self.labels.shape[1] if self.multi_label else int(self.labels.max()) + 1
        stated = self._stated_classes
        if stated is None or getattr(self._dataset, "target_transform", None):
            return [str(label) for label in range(count)]
        names = range(stated) if isinstance(stated, int) else stated
        _require_named(self.labels, len(names), self.path)
        return [str(name) for name in names]

    def name(self, index: int) -> str:
        return self._file(index) or f"sample {index} of {self.path}"

    def id(self, index: int) -> str:
        return self._file(index) or str(index)

    def read(self, indices: np.ndarray) -> list[Any]:
        images = []
        for index in indices.tolist():
            image, label = self._pair(index)
            if not np.array_equal(_plain(label), self.labels[index]):
                raise DatasetError(
                    f"The label of {self.name(index)} was {self.labels[index]} and is now {label}. "
                    "A sample must keep its label."
                )
            images.append(_stored(image, self.name(index)))
        return images

    def _file(self, index: int) -> str | None:
        """Known only where asking runs none of the user's code."""
        image = self._pair(index)[0] if self.thread_safe else None
        return os.fspath(image) if isinstance(image, (str, os.PathLike)) else None

    def _pair(self, index: int) -> tuple[Any, Any]:
        pair = self._dataset[int(self._indices[index])]
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise DatasetError(
                f"Sample {index} of {self.path} is {pair!r:.60}. Give an (image, label) pair."
            )
        return pair[0], pair[1]

    def _stated_labels(self) -> np.ndarray | None:
        """The dataset's own list of labels, if some of its samples bear it out."""
        lists = (getattr(self._dataset, name, None) for name in LABEL_ATTRIBUTES)
        stated = next((each for each in lists if hasattr(each, "__len__")), None)
        if stated is None or isinstance(stated, Mapping) or len(stated) != len(self._dataset):
            return None
        if getattr(self._dataset, "target_transform", None):
            return None
        try:
            labels = _as_labels(stated, self.path)[self._indices]
        except DatasetError:  # such as names, which __getitem__ turns into numbers
            return None
        probed = np.unique(np.linspace(0, len(self) - 1, LABEL_PROBES).astype(int))
        agrees = all(np.array_equal(_plain(self._pair(i)[1]), labels[i]) for i in probed)
        return labels if agrees else None


def _without_subsets(dataset: Any) -> tuple[Any, np.ndarray]:
    """The dataset under any number of torch's Subsets, and the indices into it."""
    indices, data = np.arange(len(dataset)), sys.modules.get("torch.utils.data")
    while data and type(dataset) is data.Subset:
        dataset, indices = dataset.dataset, np.asarray(dataset.indices, np.int64)[indices]
    return dataset, indices


def _is_plain_image_folder(dataset: Any) -> bool:
    """Whether all that it does is open files, which the loader does faster."""
    folder = sys.modules.get("torchvision.datasets.folder")
    return bool(
        folder
        and type(dataset).__getitem__ is folder.DatasetFolder.__getitem__
        and dataset.loader is folder.default_loader
        and not (dataset.transform or dataset.target_transform)
        and len(dataset) == len(dataset.samples)
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_labels(given: Any, owner: str) -> np.ndarray:
    try:
        labels = np.asarray(given)
    except ValueError:  # rows of several lengths
        labels = np.asarray(None)
    if labels.dtype.kind in "biuf":
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all():
            return labels.astype(np.uint8)
        if labels.ndim == 1 and ((labels >= 0) & (labels < MAX_CLASSES) & (labels % 1 == 0)).all():
            return labels.astype(np.int32)
    raise DatasetError(
        f"The labels of {owner} must be class numbers from 0, or rows of 0 and 1 of one length. "
        f"They are {given!r:.60}."
    )


def _require_named(labels: np.ndarray, classes: int, owner: str) -> None:
    needed = labels.shape[1] if labels.ndim == 2 else int(labels.max(initial=-1)) + 1
    if needed > classes or (labels.ndim == 2 and needed != classes):
        raise DatasetError(
            f"The labels of {owner} are for {needed} classes, but its `classes` names {classes}."
        )


def _stored(image: Any, name: str) -> Any:
    """What `Source.read` gives for an image."""
    if isinstance(image, (str, os.PathLike)):
        return read_file(image)
    if isinstance(image, (bytes, bytearray, memoryview)):
        return bytes(image)
    is_pixels = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim > 1
    if is_pixels and image.shape[2:] in ((), (3,), (4,)):
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise DatasetError(
            f"The image of {name} is a {type(image).__name__}. Give a PIL image, a path or a "
            "file's bytes, and move any transform from the dataset to the pipeline."
        )
    try:
        image.load()
    except OSError as error:
        return CorruptImage(f"it cannot be decoded ({first_line(error)})")
    if "transparency" in image.info and image.mode in ("P", "L", "RGB"):
        image = image.convert("RGBA")
    if image.mode[0] not in "IF" and image.mode not in ("RGBA", "LA", "PA"):
        return np.asarray(image.convert("RGB"))
    file = io.BytesIO()  # so that pixel_range and background apply as they do to files
    image.save(file, "TIFF", compression="raw")
    return file.getvalue()
