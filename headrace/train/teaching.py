"""Fitting a run to its teacher: the view of the images, the classes, and unlabelled images."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec, size_text
from headrace.config.settings import Config, names_in
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.files import FileList
from headrace.errors import DatasetError, SettingsError, some_of
from headrace.export.optimized import OptimizedModel
from headrace.models.checkpoint import Trained
from headrace.train.data import RunData
from headrace.train.evaluation import under_classes

log = logging.getLogger(__name__)

MOST_DISTORTION = 1.35
"""Between the two models' aspect ratios. Rounding their sides to whole strides stays within it."""


def with_teachers_view(config: Config, stated: Collection[str], teacher: Trained) -> Config:
    """One decode serves both models, so the student takes the teacher's pixels and framing."""
    names = [name for name in (*names_in(PixelSpec), "resize_mode") if name not in stated]
    taken = {name: getattr(teacher.config, name) for name in names}
    taken.update(
        {"resize_mode": teacher.config.spec(PreprocessingSpec).resize_mode}
        if "resize_mode" in taken
        else {}
    )
    return replace(
        config, **taken, auto_settings=tuple(n for n in config.auto_settings if n not in taken)
    )


def shared_size(size: tuple[int, int], config: Config, teacher: Trained) -> tuple[int, int]:
    """That at which an image is decoded for a student of this size, and then shrunk for each."""
    taught = teacher.config.spec(PreprocessingSpec).size
    if config.spec(PreprocessingSpec).resize_mode == "squash":
        return max(size[0], taught[0]), max(size[1], taught[1])
    scale = max(taught[0] / size[0], taught[1] / size[1], 1)
    return round(size[0] * scale), round(size[1] * scale)


def require_like_shapes(student: PreprocessingSpec, teacher: Trained) -> None:
    taught = teacher.config.spec(PreprocessingSpec).size
    stretch = student.size[0] * taught[1] / (student.size[1] * taught[0])
    if student.resize_mode != "squash" and max(stretch, 1 / stretch) > MOST_DISTORTION:
        raise SettingsError(
            f"The student's image_size is {size_text(student.size)} and the teacher's "
            f"{size_text(taught)}, so with resize_mode {student.resize_mode} the teacher would see "
            "distorted images. Give an image_size of the teacher's shape."
        )


def for_teacher(data: RunData, teacher: Trained, unlabeled_path: str | None) -> RunData:
    """Under the teacher's classes, and with any unlabelled images."""
    missing = [name for name in data.train.classes if name not in teacher.classes]
    if missing or teacher.multi_label != data.train.multi_label:
        problem = (
            f"does not know {some_of(missing)}"
            if missing
            else "differs in whether it is multi-label"
        )
        raise DatasetError(
            f"The teacher {problem}. Give one that was trained on {data.train.path}'s classes."
        )
    splits: dict[str, Any] = {name: getattr(data, name) for name in ("train", "validation", "test")}
    splits = {name: s and under_classes(s, teacher.classes) for name, s in splits.items()}
    data = replace(data, **splits)
    return (
        replace(data, with_unlabelled=WithUnlabelled(data, unlabeled_path))
        if unlabeled_path
        else data
    )


def fingerprint(teacher: Trained) -> dict[str, Any]:
    module, digest = teacher.classifier, hashlib.sha256()
    if isinstance(module, OptimizedModel):
        digest.update(ascii(sorted(module.manifest["files"].items())).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return {"weights": digest.hexdigest()}


class WithUnlabelled(Source):
    """A training set and further images. Their label is one more than the last class."""

    def __init__(self, data: RunData, path: str) -> None:
        labelled = data.train
        known = [s for s in (labelled, data.validation, data.test) if s is not None]
        self._parts = labelled, _unseen(FileList([path]), known)
        self.format, self.path, self.classes = labelled.format, labelled.path, labelled.classes
        self.pixels, self.thread_safe = labelled.pixels, labelled.thread_safe
        count, classes = len(self._parts[1]), len(self.classes)
        if labelled.multi_label:
            self.labels = np.pad(labelled.labels, ((0, count), (0, 1)))
            self.labels[len(labelled) :, classes] = 1
        else:
            self.labels = np.pad(labelled.labels, (0, count), constant_values=classes)

    def name(self, index: int) -> str:
        first, second = self._parts
        return first.name(index) if index < len(first) else second.name(index - len(first))

    def read(self, indices: np.ndarray) -> list[Any]:
        first, second = self._parts
        is_first = indices < len(first)
        own = iter(first.read(indices[is_first]) if is_first.any() else ())
        others = iter(() if is_first.all() else second.read(indices[~is_first] - len(first)))
        return [next(own if each else others) for each in is_first]


def _unseen(extra: Source, known: list[Source]) -> Source:
    """Without the files of the dataset itself, so that no validation image is trained on."""
    names = {
        os.path.realpath(source.name(index)) for source in known for index in range(len(source))
    }
    kept = [os.path.realpath(extra.name(index)) not in names for index in range(len(extra))]
    log.info(
        f"{sum(kept):,} unlabelled images join the training set, and {kept.count(False):,} are in "
        "the dataset already."
    )
    return extra.subset(kept)
