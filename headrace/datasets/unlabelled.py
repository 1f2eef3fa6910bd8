"""Images with no labels: on their own, or added to a training set without any that it holds out."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode.pillow import decode
from headrace.datasets.sources import tree
from headrace.datasets.sources.base import Source, with_pixels
from headrace.datasets.sources.duplicates import resembles
from headrace.datasets.sources.files import FileList
from headrace.datasets.sources.splits import visible
from headrace.datasets.sources.tables.joining import tables_among
from headrace.datasets.transforms.pipeline import parse_step
from headrace.errors import CorruptImage
from headrace.storage import locate

log = logging.getLogger(__name__)


def unlabelled_folder(spec: DataSpec, unlabeled_path: str | None) -> str | None:
    """Where a run's images are, if they come with no labels at all."""
    if spec.data != "auto" or spec.labels or spec.label_pattern:
        return None
    if not spec.data_path:
        return unlabeled_path
    folder = locate(spec.data_path, spec)
    if not folder.is_dir() or tree.subfolders(folder) or not tree.first_image(folder):
        return None
    return None if tables_among([e.name for e in visible(folder)], spec) else spec.data_path


class UnlabelledFolder(FileList):
    def __init__(self, path: str) -> None:
        super().__init__([path])

    def key(self, index: int) -> str:
        return os.path.relpath(self.name(index), self.path)


def with_unlabelled(
    labelled: Source, path: str, known: Sequence[Source], withheld: Sequence[Source]
) -> Source:
    extra = with_pixels(FileList([path]), labelled.pixels)
    return WithUnlabelled(labelled, _unseen(extra, known, withheld))


class WithUnlabelled(Source):
    """A training set and further images, which are marked by one more class or column."""

    def __init__(self, labelled: Source, unlabelled: Source) -> None:
        self._parts = labelled, unlabelled
        self.format, self.path = labelled.format, labelled.path
        self.classes = [*labelled.classes, "unlabelled"]
        self.pixels, self.thread_safe = labelled.pixels, labelled.thread_safe
        count, mark = len(unlabelled), len(labelled.classes)
        if labelled.labels.ndim == 2:
            self.labels = np.pad(labelled.labels, ((0, count), (0, 1)))
            self.labels[len(labelled) :, mark] = 1
        else:
            self.labels = np.pad(labelled.labels, (0, count), constant_values=mark)

    def name(self, index: int) -> str:
        first, second = self._parts
        return first.name(index) if index < len(first) else second.name(index - len(first))

    def read(self, indices: np.ndarray) -> list[Any]:
        first, second = self._parts
        is_first = indices < len(first)
        own = iter(first.read(indices[is_first]) if is_first.any() else ())
        others = iter(() if is_first.all() else second.read(indices[~is_first] - len(first)))
        return [next(own if each else others) for each in is_first]


class AsPacked(Source):
    """Original images after the steps that a pack's have had, so that the two can be compared."""

    def __init__(self, originals: Source, steps: Sequence[str]) -> None:
        self._originals, self._steps = originals, list(filter(None, map(parse_step, steps)))
        self.classes, self.labels = originals.classes, originals.labels

    def read(self, indices: np.ndarray) -> list[Any]:
        return list(map(self._packed, self._originals.read(indices)))

    def _packed(self, stored: Any) -> Any:
        try:
            image = decode(stored, self._originals.pixels)
        except CorruptImage as error:
            return error
        for step in self._steps:
            image = step(image)
        return np.asarray(image)


def _unseen(extra: Source, known: Sequence[Source], withheld: Sequence[Source]) -> Source:
    """Without the files of the dataset itself, and any that show one of the `withheld` images."""
    names = {
        os.path.realpath(source.name(index))
        for source in (*known, *withheld)
        for index in range(len(source))
    }
    new = extra.subset([os.path.realpath(extra.name(n)) not in names for n in range(len(extra))])
    leaks = np.zeros(len(new), bool)
    for steps in {source.applied_steps for source in withheld if len(new)}:
        alike = [source for source in withheld if source.applied_steps == steps]
        leaks |= resembles(AsPacked(new, steps) if steps else new, alike)
    log.info(
        f"{(~leaks).sum():,} unlabelled images join the training set. {len(extra) - len(new):,} "
        f"are in the dataset already, and {leaks.sum():,} duplicate images that it holds out."
    )
    return new.subset(~leaks)
