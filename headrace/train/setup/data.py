"""The images of one run: opened once, checked, and labelled for its task."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.config.sections.data import SYNTHETIC_DATA, DataSpec
from headrace.config.sections.pixels import PixelSpec
from headrace.config.settings import Config, names_in
from headrace.datasets import factory
from headrace.datasets.sources.base import Source, with_pixels
from headrace.datasets.sources.corrections import Corrections, Part
from headrace.datasets.sources.holdout import split_off
from headrace.datasets.sources.map_style import as_source
from headrace.datasets.sources.pixel_range import resolve_pixels, with_own_pixels
from headrace.datasets.sources.splits import SPLITS
from headrace.errors import DatasetError, SettingsError
from headrace.tasks import task_for
from headrace.tasks.base import Task
from headrace.train.setup.request import Overrides

log = logging.getLogger(__name__)


@dataclass
class RunData:
    train: Source
    validation: Source | None = None
    test: Source | None = None
    held_out: bool = False
    resolved: dict[str, Any] = field(default_factory=dict)
    """Settings that the data decided."""
    withheld: Callable[[], list[Source]] = list
    """The images that no other route may bring to training, whether or not the run scores them."""
    corrections: Corrections | None = None

    @property
    def splits(self) -> list[Source]:
        return [each for each in (self.train, self.validation, self.test) if each is not None]

    def aligned(self, task: Task) -> RunData:
        test = None
        try:
            test = None if self.test is None else task.align(self.test)
        except DatasetError as error:  # no reason not to train
            log.warning(f"The test split will not be scored. {error}")
        validation = None if self.validation is None else task.align(self.validation)
        return replace(self, train=task.align(self.train), validation=validation, test=test)


def open_run_data(config: Config, overrides: Overrides, resuming: bool) -> RunData:
    wants_scores, own_validation = config.validation_mode != "none", overrides.validation_set
    spec = config.spec(DataSpec)
    if overrides.train_set is None:
        data = _from_dataset(factory.open_data(config), wants_scores, own_validation is None)
    else:
        data = _from_caller(as_source(overrides.train_set, spec), spec, own_validation)
    if overrides.objective is None and config.data not in SYNTHETIC_DATA:
        factory.require_trainable(data.train, resuming)
    _require_apart(data.train, Path(config.run_dir or ""))
    if own_validation is not None:
        like = DataSpec(**task_for(data.train).data_settings())
        data.validation = with_pixels(as_source(own_validation, like), data.train.pixels)
    if config.data_version == 1:
        data.withheld = list
    elif data.validation is not None and (
        overrides.train_set is not None or own_validation is not None
    ):
        others, given = data.withheld, data.validation
        data.withheld = lambda: [*others(), given]
    if not wants_scores:
        data.validation = None
    elif data.validation is None:
        log.warning(
            f"{data.train.path} has no validation split, so this run is not scored. "
            "--holdout 0.1 would keep a tenth of it for that."
        )
    return data


def _from_dataset(dataset: factory.Dataset, wants_scores: bool, wants_validation: bool) -> RunData:
    data = RunData(dataset.split("train"), held_out=dataset.held_out, withheld=dataset.withheld)
    if wants_scores and wants_validation and "validation" in dataset.splits:
        data.validation = dataset.split("validation")
    if wants_scores and "test" in dataset.splits and not dataset.test_is_validation:
        try:
            data.test = dataset.split("test")
        except DatasetError as error:
            log.warning(f"The test split will not be scored. {error}")
    data.resolved, data.corrections = dataset.resolved(), dataset.corrections
    return data


def _from_caller(source: Source, spec: DataSpec, validation_set: object) -> RunData:
    pixels: PixelSpec = with_own_pixels(source, spec)
    if isinstance(source.pixels, DataSpec):  # it was opened, so its range has been detected
        pixels = replace(source.pixels, **pixels.non_default_pixels)
    else:
        pixels = resolve_pixels(source, pixels)
    source = with_pixels(source, pixels)
    data = RunData(source, held_out=bool(spec.holdout or spec.folds) and validation_set is None)
    data.resolved = {name: getattr(pixels, name) for name in names_in(PixelSpec)}
    if data.held_out:
        data.train, data.validation = split_off(source, spec)
    if spec.corrections:
        data.corrections = Corrections(spec)
        parts = {name: Part(each, "train") for name, each in zip(SPLITS, data.splits)}
        found = data.corrections.apply(parts, {"train": source})
        data.train, data.validation = found["train"], found.get("validation")
    return data


def _require_apart(source: Source, run_dir: Path) -> None:
    if source.class_folders and source.class_folders.resolve() in run_dir.resolve().parents:
        raise SettingsError(
            f"The run's folder {run_dir} would be read as a class of {source.path}. "
            "Launch from another folder, or give a --run-dir outside the dataset."
        )
