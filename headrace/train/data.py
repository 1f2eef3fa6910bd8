"""The images of one run: opened once, checked, and under the training set's classes."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.config.sections.data import SYNTHETIC_DATA, DataSpec
from headrace.config.sections.pixels import PixelSpec
from headrace.config.settings import Config, names_in
from headrace.datasets import factory
from headrace.datasets.sources.base import Source, with_pixels
from headrace.datasets.sources.holdout import hold_out, take_fold
from headrace.datasets.sources.map_style import as_source
from headrace.datasets.sources.pixel_range import settle_pixels
from headrace.errors import DatasetError, SettingsError
from headrace.train.evaluation import under_classes
from headrace.train.request import Parts

log = logging.getLogger(__name__)


@dataclass
class RunData:
    train: Source
    validation: Source | None = None
    test: Source | None = None
    held_out: bool = False
    settled: dict[str, Any] = field(default_factory=dict)
    """Settings that the data decided."""
    with_unlabelled: Source | None = None

    @property
    def trained_on(self) -> Source:
        return self.train if self.with_unlabelled is None else self.with_unlabelled


def open_run_data(config: Config, parts: Parts) -> RunData:
    wants_scores = config.validation_mode != "none"
    if parts.train_set is None:
        data = _from_settings(config, wants_scores, parts.validation_set is None)
    else:
        data = _from_caller(as_source(parts.train_set), config.spec(DataSpec), parts.validation_set)
    if parts.objective is None and config.data not in SYNTHETIC_DATA:
        factory.require_trainable(data.train)
    _require_apart(data.train, Path(config.run_dir or ""))
    if parts.validation_set is not None:
        data.validation = with_pixels(as_source(parts.validation_set), data.train.pixels)
    if not wants_scores:
        data.validation = None
    elif data.validation is None:
        log.warning(
            f"{data.train.path} has no validation split, so this run is not scored. "
            "--holdout 0.1 would keep a tenth of it for that."
        )
    else:
        data.validation = under_classes(data.validation, data.train.classes, data.train.multi_label)
    _require_metric(config.best_metric, data.train)
    return data


def _from_settings(config: Config, wants_scores: bool, wants_validation: bool) -> RunData:
    dataset = factory.open_data(config)
    data = RunData(dataset.split("train"), held_out=dataset.held_out)
    if wants_scores and wants_validation and "validation" in dataset.splits:
        data.validation = dataset.split("validation")
    if wants_scores and "test" in dataset.splits and not dataset.test_is_validation:
        data.test = _scorable(dataset, data.train)
    data.settled = dataset.settled()
    return data


def _scorable(dataset: factory.Dataset, training_set: Source) -> Source | None:
    """A test split that cannot be scored is no reason not to train."""
    try:
        return under_classes(dataset.split("test"), training_set.classes, training_set.multi_label)
    except DatasetError as error:
        log.warning(f"The test split will not be scored. {error}")
        return None


def _from_caller(source: Source, spec: DataSpec, validation_set: object) -> RunData:
    is_opened = isinstance(source.pixels, DataSpec)  # and so has pixel settings of its own
    pixels = source.pixels if is_opened else settle_pixels(source, spec)
    source = with_pixels(source, pixels)
    data = RunData(source, held_out=bool(spec.holdout or spec.folds) and validation_set is None)
    data.settled = {name: getattr(pixels, name) for name in names_in(PixelSpec)}
    if data.held_out and spec.folds:
        data.train, data.validation = take_fold(source, spec.folds, spec.fold)
    elif data.held_out:
        data.train, data.validation = hold_out(source, spec.holdout, spec.holdout_by)
    return data


def _require_apart(source: Source, run_dir: Path) -> None:
    if source.class_folders and source.class_folders.resolve() in run_dir.resolve().parents:
        raise SettingsError(
            f"The run's folder {run_dir} would be read as a class of {source.path}. "
            "Launch from another folder, or give a --run-dir outside the dataset."
        )


def _require_metric(best_metric: str, source: Source) -> None:
    if best_metric == "mean_average_precision" and not source.multi_label:
        raise SettingsError(
            f"best_metric {best_metric} is for multi-label data, and each image of {source.path} "
            "has one class. Use top1, balanced_accuracy, macro_f1 or loss."
        )
