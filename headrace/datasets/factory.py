"""From a recipe's settings to its dataset, and to a stream of one of its splits."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.config.phases import with_preprocessing
from headrace.config.sections.data import SELECTING, SYNTHETIC_DATA, DataSpec
from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config, names_in
from headrace.config.values import parse_settings
from headrace.datasets.sources.base import Source, Splits, with_pixels
from headrace.datasets.sources.combined import combined, not_yet_in
from headrace.datasets.sources.corrections import Corrections, Part
from headrace.datasets.sources.detection import FORMATS, detect, open_split
from headrace.datasets.sources.duplicates import distinct_samples
from headrace.datasets.sources.files import FileList
from headrace.datasets.sources.filters import included, without_classes
from headrace.datasets.sources.formats import cifar, synthetic
from headrace.datasets.sources.formats.shapes import shapes_folder
from headrace.datasets.sources.holdout import split_off
from headrace.datasets.sources.pixel_range import (
    has_unusual_pixels,
    resolve_pixels,
    with_own_pixels,
    without_heic,
)
from headrace.datasets.sources.splits import SPLIT_WORDS, SPLITS, UNLABELLED
from headrace.datasets.sources.tasks import (
    for_task,
    note_on_grades,
    note_on_measurements,
    require_suitable_settings,
)
from headrace.errors import CorruptImage, DatasetError, SettingsError
from headrace.storage import is_url, locate, without_secrets
from headrace.storage.cache_folder import cache_folder

if TYPE_CHECKING:
    from headrace.datasets.loading.stream import Stream

log = logging.getLogger(__name__)


class Dataset:
    """A dataset, detected once. Each split is opened when it is first asked for."""

    def __init__(
        self,
        spec: DataSpec,
        synthetic_shape: tuple[int, int] = (0, 0),
        format: str | None = None,
        openers: Splits | None = None,
    ) -> None:
        """`synthetic_shape` is the number of images in a host call, and their side. `openers`
        stand in for what is at the spec's path."""
        if spec.fold and not spec.folds:
            raise SettingsError("fold picks one of the folds, and folds is not set. Set that too.")
        self.spec, self.path = spec, without_secrets(spec.data_path or spec.data)
        self._given = spec
        self._stored: dict[str, Source] = {}
        self._unfiltered: dict[str, Source] = {}
        self._parts: dict[str, Source] = {}
        self.corrections = Corrections(spec) if spec.corrections else None
        if openers:
            self._openers = openers
        elif spec.data in SYNTHETIC_DATA:
            self._openers = {
                name: functools.partial(_synthetic, spec, name, *synthetic_shape)
                for name in ("train", "validation")
            }
        else:
            path, stated_format = _locate(spec)
            self._openers = detect(path, spec, format or stated_format)
        has_validation, has_test = "validation" in self._openers, "test" in self._openers
        # Release 0.1 let a test split stand in for validation, even with a holdout.
        is_spare = not has_validation and not (has_test and spec.holdout_by == "position")
        wanted = bool(spec.folds) or (bool(spec.holdout) and is_spare)
        self.held_out = wanted and "train" in self._openers
        """Whether the validation images are taken from the training split."""
        self.test_is_validation = has_test and not has_validation and not self.held_out
        """Whether the test split stands in for validation, so that both names give one source."""
        made = ["validation"] if self.held_out or self.test_is_validation else []
        self.splits = [name for name in SPLITS if name in (*self._openers, *made)]

    def resolved(self) -> dict[str, Any]:
        """The settings that were left to the data, as it decided them. A run stores these."""
        pixels = self._open("train").pixels if "train" in self._openers else self.spec
        given = self._given.non_default_pixels
        return {n: value for n, value in pixels.non_default_pixels.items() if n not in given}

    def unlabelled(self) -> Source | None:
        """Images that came with no labels, such as a competition's test set."""
        return self._open(UNLABELLED) if UNLABELLED in self._openers else None

    def split(self, name: str, corrected: bool = True) -> Source:
        word = SPLIT_WORDS.get(name.lower())
        if word is None:
            raise DatasetError(f"split must be 'train', 'validation' or 'test', not '{name}'.")
        if word not in self._parts:
            self._parts.update(self._make(word))
        return self._corrected[word] if corrected and self.corrections else self._parts[word]

    def parts(self, corrected: bool = True) -> dict[str, Source]:
        """Each split, with no image in two of them."""
        names = [n for n in self.splits if not (n == "test" and self.test_is_validation)]
        return {name: self.split(name, corrected) for name in names}

    def withheld(self) -> list[Source]:
        """What the dataset keeps from training: the other splits, the images that it excludes or
        drops, and files without a label that belong to a held-out split or group."""
        train = self.split("train")
        trained, held = set(map(train.name, range(len(train)))), []
        for name in SPLITS[1:]:
            with contextlib.suppress(DatasetError):  # a run does without a split that cannot open
                held += [self.split(name)] if name in self.splits else []
        groups = {
            group for each in held if each.groups is not None for group in each.groups.tolist()
        }
        rest = [
            each.subset([each.name(index) not in trained for index in range(len(each))])
            for each in self._unfiltered.values()
        ]
        files = sorted({file for each in rest for file in each.relatives(groups)})
        rest += [FileList(files)] if files else []
        return [with_pixels(each, train.pixels) for each in rest if len(each)]

    @functools.cached_property
    def _corrected(self) -> dict[str, Source]:
        """A row may name an image of any split, and must not move one between them."""
        assert self.corrections
        taken_from = "train" if self.held_out else "test" if self.test_is_validation else None
        parts = {}
        for name in self.splits:
            origin = taken_from if name == "validation" and taken_from else name
            with contextlib.suppress(DatasetError):  # `split` raises it, for whoever asks
                parts[name] = Part(self.split(name, corrected=False), origin)
        return self.corrections.apply(parts, self._unfiltered)

    def _whole(self, name: str) -> Source:
        """A split as it is stored, before any of it is held out."""
        source = self._open(name)
        return source.subset(self._distinct[name]) if self.spec.drop_duplicates else source

    def _make(self, name: str) -> dict[str, Source]:
        if self.held_out and name != "test":
            return dict(zip(("train", "validation"), split_off(self._whole("train"), self.spec)))
        if self.test_is_validation and name == "validation":
            test = self.split("test", corrected=False)
            log.warning(
                f"{test.path} has no validation split, so its test split stands in. A holdout "
                "would keep the test split for the end."
            )
            return {name: test}
        return {name: self._whole(name)}

    @functools.cached_property
    def _distinct(self) -> dict[str, np.ndarray]:
        sources = {name: self._open(name) for name in SPLITS if name in self._openers}
        kept = distinct_samples(sources, self.spec.duplicate_match == "similar")
        dropped = (f"{len(sources[name]) - len(kept[name]):,} from {name}" for name in sources)
        log.info(f"Dropped as duplicates: {', '.join(dropped)}.")
        return kept

    def _open(self, name: str) -> Source:
        if name not in self._stored:
            source = open_split(self._openers, name, self.path)
            if name != UNLABELLED:
                self._unfiltered[name] = source
            spec = self.spec = with_own_pixels(source, self._given)
            source.stated_pixels = spec.non_default_pixels
            if spec.include and source.format not in ("folder", "table"):  # those apply it first
                source = included(source, spec.include)
            source = without_heic(source, spec.heic)
            if name != UNLABELLED:
                require_suitable_settings(source, spec)
                if spec.exclude_classes:
                    source = without_classes(source, spec.exclude_classes, name == "train")
                # class_order may name a grade that only the corrections have.
                coming = self.corrections.possible_classes() if self.corrections else ()
                excused = (*spec.exclude_classes, *coming)
                source = for_task(source, replace(spec, exclude_classes=excused))
            source.shuffle_window = spec.shuffle_window or source.shuffle_window
            source.pixels, source.cache_size = self._pixels(name, source), spec.cache_size
            self._stored[name] = source
        return self._stored[name]

    def _pixels(self, name: str, source: Source) -> PixelSpec:
        """Every split takes the training split's range, which is opened only if one is needed."""
        if self.spec.data in SYNTHETIC_DATA:
            return self.spec
        follows = name != "train" and "train" in self._openers and not self.spec.pixel_range
        if follows and ("train" in self._stored or has_unusual_pixels(source, self.spec)):
            return resolve_pixels(source, self._open("train").pixels)
        return self.spec if follows else resolve_pixels(source, self.spec)


def open_dataset(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    format: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    **settings: Any,
) -> Source:
    """One split, "train", "validation" or "test", of the dataset at `path`.

    Any data setting is a keyword. `transform` applies only when the source is indexed, as by
    torch's own DataLoader.
    """
    source = Dataset(data_spec(path, settings), format=format).split(split)
    source.transform = transform
    return source


def data_spec(path: str | os.PathLike[str], settings: Mapping[str, Any]) -> DataSpec:
    """The dataset at `path`, under data settings as a user gave them."""
    given = parse_settings(settings)
    known = [name for name in names_in(DataSpec) if name not in ("data_path", "iterations")]
    for name in given:
        if name not in known:
            raise SettingsError(f"{name} is not a data setting. These are: {', '.join(known)}.")
    stated = {name: value for name, value in given.items() if value is not None}
    return DataSpec(data_path=os.fspath(path) or ".", **stated)


def require_trainable(source: Source, resuming: bool = False) -> None:
    """Raise the DatasetError with which `train` refuses a training set, if there is one.

    A run that is `resuming` keeps its classes, even if they look like measurements.
    """
    counts, note = source.label_counts(), "" if resuming else note_on_measurements(source)
    if note and 2 * (counts == 1).sum() > np.count_nonzero(counts):
        raise DatasetError(note)
    if note := note or note_on_grades(source):
        source.notes += (note,)
        log.warning(note)
    present, is_constant = np.flatnonzero(counts), (source.labels == source.labels[:1]).all(axis=0)
    if source.label_kind == "numbers" and is_constant.any():
        raise DatasetError(
            f"Every image of {source.path} has the same {source.classes[is_constant.argmax()]}, "
            "so there is nothing to learn. Check label_column."
        )
    if source.multi_label and is_constant.all():
        raise DatasetError(
            f"Every image of {source.path} has the same labels, so there is nothing to learn. "
            "Check label_column."
        )
    if source.labels.ndim == 1 and len(present) < 2:
        found = f"only the class '{source.classes[present[0]]}'" if len(present) else "no images"
        raise DatasetError(
            f"{source.path} has {found}, so there is nothing to learn. Give the folder that holds "
            "a folder of images for each class, or say where the classes are: with labels, "
            "label_pattern or class_depth. If there are no labels yet, `headrace suggest` helps."
        )


def has_data(spec: DataSpec) -> bool:
    return bool(spec.data_path) or spec.data != "auto"


def open_earlier(link: Mapping[str, Any], like: DataSpec) -> Dataset | None:
    """The dataset of a run that is continued. `link` has that run's data settings, and as
    `earlier` the link of any that it continued in turn."""
    own = parse_settings({name: link.get(name, getattr(DataSpec, name)) for name in SELECTING})
    spec = replace(like, **own)
    if link["earlier"]:
        return _continued(spec, link["earlier"])
    return Dataset(spec) if has_data(spec) else None


def _continued(spec: DataSpec, link: Mapping[str, Any]) -> Dataset | None:
    """Each of the two is split on its own. The settings that are about classes apply to both."""
    earlier, added = open_earlier(link, spec), {}
    if has_data(spec):
        task = "classification" if spec.label_kind == "grade" else spec.task
        own = replace(spec, task=task, class_order=(), exclude_classes=(), corrections=None)
        added = Dataset(own).parts()
    if earlier:
        added = not_yet_in(earlier.parts(corrected=False), added)
    parts = combined(earlier.parts() if earlier else {}, added, link.get("classes", ()))
    unsplit = replace(spec, holdout=0, folds=None, fold=0, include=(), drop_duplicates=False)
    openers: Splits = {name: functools.partial(parts.__getitem__, name) for name in parts}
    return Dataset(unsplit, openers=openers) if parts else None


def open_data(config: Config) -> Dataset:
    link = config.earlier_data and json.loads(config.earlier_data)
    if both := link and _continued(config.spec(DataSpec), link):
        return both
    size = max(with_preprocessing(config).spec(PreprocessingSpec).size)
    return Dataset(
        config.spec(DataSpec), (config.device_iterations * config.global_batch_size, size)
    )


def make_stream(config: Config, source: Source, train: bool, fine_tuning: bool = False) -> Stream:
    # These import torch, which `check` and `pack` do without.
    from headrace.datasets.loading import updates
    from headrace.datasets.transforms.presets import make_plan

    preprocessing = with_preprocessing(config).spec(PreprocessingSpec)
    plan = make_plan(preprocessing, train and not fine_tuning, source.applied_steps)
    return updates.make_stream(config.spec(LoadingSpec), source, plan, train)


def _locate(spec: DataSpec) -> tuple[str | Path, str | None]:
    """The dataset's path, and its format if `data` insists on one."""
    if spec.data == "shapes":
        return shapes_folder(), None
    if spec.data in ("cifar10", "cifar100"):
        path = Path(spec.data_path or cache_folder() / spec.data)
        is_local = not is_url(spec.data_path or "")
        if is_local and _is_vacant(path):
            cifar.download(spec.data, path)
        published = is_local and FORMATS[spec.data](locate(path), spec)
        return spec.data_path or path, spec.data if published else None
    if not spec.data_path:
        kind = "a dataset" if spec.data == "auto" else f"{spec.data} data"
        raise SettingsError(
            f"This needs {kind}. Give its folder with --data-path PATH, or try it on random "
            "images with --data generated."
        )
    return spec.data_path, spec.data if spec.data in FORMATS else None


def _is_vacant(path: Path) -> bool:
    if not path.is_dir():
        return not path.exists()
    return all(entry.name == "lock" or entry.name.startswith(".") for entry in path.iterdir())


def _synthetic(spec: DataSpec, split: str, call_size: int, side: int) -> Source:
    length = spec.iterations * call_size
    if spec.data != "real":
        return synthetic.GeneratedSource(spec, split, length, side)
    jpegs = []
    if spec.data_path:
        photos = open_dataset(spec.data_path)
        chosen = np.linspace(0, len(photos) - 1, synthetic.DISTINCT_JPEGS).astype(np.int64)
        stored = [each for each in photos.read(chosen) if not isinstance(each, CorruptImage)]
        jpegs = [each.tobytes() if isinstance(each, memoryview) else each for each in stored]
    return synthetic.RepeatedSource(spec, split, length, jpegs)
