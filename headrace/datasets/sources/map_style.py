"""A user's own dataset of (image, label) pairs, as a source."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode.pillow import APPLIED, to_stored
from headrace.datasets.parallel import progress
from headrace.datasets.sources.base import Source, with_labels
from headrace.datasets.sources.files import read_file
from headrace.datasets.sources.metadata import MAX_CLASSES
from headrace.datasets.sources.numbers import LARGEST, target_names
from headrace.datasets.sources.tasks import for_task, require_suitable_settings
from headrace.errors import DatasetError, SettingsError

LABEL_ATTRIBUTES = ("targets", "labels", "_labels")
"""Where torchvision's datasets, and many written after them, keep their labels."""
LABEL_PROBES = 4


def as_source(dataset: Any, spec: DataSpec | None = None) -> Source:
    """A Source, or any other map-style dataset wrapped in one, under `task` and `class_order`."""
    spec = spec or DataSpec()
    task = spec.task if spec.label_kind == "numbers" else None
    source = _checked(dataset, task) if isinstance(dataset, Source) else MapSource(dataset, task)
    if not spec.label_kind and not spec.class_order:  # so that its labels are not read yet
        return source
    require_suitable_settings(source, spec)
    return for_task(source, spec)


def _checked(source: Source, numeric_task: str | None) -> Source:
    for needed in ("classes", "labels"):
        if not hasattr(source, needed):
            raise SettingsError(f"{source.path} has no {needed}. A Source must set them.")
    if source.format != Source.format:
        return source
    is_stated = source.label_kind == "numbers"
    if is_stated or (numeric_task and _names_targets(source.classes, source.labels)):
        view = with_labels(source, _as_targets(source.labels, source.path))
        view.task = source.task if is_stated or not numeric_task else numeric_task
        _require_named(view.labels, len(source.classes), source.path)
        return view
    labels = _as_labels(source.labels, source.path)
    _require_named(labels, len(source.classes), source.path)
    if not isinstance(getattr(type(source), "labels", None), property):
        source.labels = labels
    return source


def _names_targets(classes: Any, labels: Any) -> bool:
    """Otherwise each label is a class's number, and the class's name is its value."""
    return classes is None or len(classes) == np.size(_plain(labels[0]))


class MapSource(Source):
    """An image is PIL, a path, encoded bytes or uint8 pixels; a label is a number or a row."""

    format = "map-style"

    def __init__(self, dataset: Any, numeric_task: str | None = None) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, (str, bytes)):
            raise SettingsError(
                "A dataset comes from headrace.open_dataset(path), or has a length and gives an "
                f"(image, label) pair for each index. This is a {type(dataset).__name__}."
            )
        self.path = f"the {type(dataset).__name__}"
        inner, self._indices = _without_subsets(dataset)
        self._dataset = inner.samples if _is_plain_image_folder(inner) else inner
        classes = (
            None if getattr(inner, "target_transform", None) else getattr(inner, "classes", None)
        )
        self._stated_classes = range(classes) if isinstance(classes, int) else classes
        self.thread_safe = type(self._dataset) in (list, tuple)
        if not len(self):
            raise DatasetError(f"There are no samples in {self.path}.")
        if numeric_task and _names_targets(self._stated_classes, [self._pair(0)[1]]):
            self.task = numeric_task
        self._as_labels = _as_targets if self.stated_task else _as_labels

    def __len__(self) -> int:
        return len(self._indices)

    @functools.cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        stated = self._stated_labels()
        if stated is not None:
            return stated
        samples = progress(range(len(self)), len(self), "Reading labels", "sample")
        return self._as_labels([_plain(self._pair(index)[1]) for index in samples], self.path)

    @functools.cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        names = self._stated_classes
        if names is None and self.label_kind == "numbers":
            return target_names(self.labels.shape[1])
        if names is None:
            names = range(self.labels.shape[1] if self.multi_label else int(self.labels.max()) + 1)
        _require_named(self.labels, len(names), self.path)
        return [str(name) for name in names]

    @functools.cached_property
    def applied_pixels(self) -> Mapping[str, Any]:  # type: ignore[override]
        """A wrapper around an opened dataset, such as torch's Subset, gives decoded images."""
        image = self._pair(0)[0]
        return image.info.get(APPLIED, {}) if isinstance(image, Image.Image) else {}

    def name(self, index: int) -> str:
        return self._file(index) or f"sample {index} of {self.path}"

    def id(self, index: int) -> str:
        return self._file(index) or str(index)

    def read(self, indices: np.ndarray) -> list[Any]:
        images = []
        for index in indices.tolist():
            image, label = self._pair(index)
            if not _is_same(label, self.labels[index]):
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
            labels = self._as_labels(stated, self.path)[self._indices]
        except DatasetError:  # such as names, which __getitem__ turns into numbers
            return None
        probed = np.unique(np.linspace(0, len(self) - 1, LABEL_PROBES).astype(int))
        agrees = all(_is_same(self._pair(i)[1], labels[i]) for i in probed)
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


def _is_same(label: Any, known: Any) -> bool:
    return np.array_equal(np.ravel(_plain(label)), np.ravel(known))


def _as_targets(given: Any, owner: str) -> np.ndarray:
    try:
        targets = np.asarray(given, np.float64).reshape(len(given), -1)
    except (TypeError, ValueError):
        raise DatasetError(
            f"The labels of {owner} must be numbers, or rows of them of one length. They are "
            f"{given!r:.60}."
        ) from None
    for index in np.flatnonzero(~(np.abs(targets) <= LARGEST).all(axis=1)):
        raise DatasetError(
            f"Sample {index} of {owner} has the label {given[index]}. Give it a finite number."
        )
    return targets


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
        f"They are {given!r:.60}. To predict numbers, give task='regression'."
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
    return to_stored(image)
