"""The images that a trained model is pointed at: its run's own, another dataset's, or files."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from headrace.config.sections.data import READING, SELECTING, DataSpec
from headrace.config.sections.pixels import PixelSpec
from headrace.config.settings import FIELDS, names_in
from headrace.datasets import factory
from headrace.datasets.sources.base import Source, with_pixels
from headrace.datasets.sources.files import FileList
from headrace.datasets.sources.fingerprints import differences, has_images
from headrace.datasets.sources.formats.array_files import ARRAY_FILE
from headrace.datasets.sources.splits import SPLIT_WORDS
from headrace.datasets.sources.tables.reading import is_table
from headrace.datasets.unlabelled import unlabelled_folder
from headrace.errors import DatasetError, SettingsError
from headrace.evaluation.trained import Trained
from headrace.storage import is_url, locate

log = logging.getLogger(__name__)


def dataset_for(trained: Trained, stated: Mapping[str, Any]) -> factory.Dataset:
    """The run's own dataset, wherever it now lies; or another, with none of it held out."""
    if "data_path" not in stated:
        return _stored(trained)
    return (trained.dataset and _moved(trained, stated)) or _another_dataset(trained, stated)


def split_for(
    trained: Trained, dataset: factory.Dataset, name: str, stated: Mapping[str, Any]
) -> Source:
    """A split as the model takes it. Only a holdout depends on the training images."""
    is_validation = SPLIT_WORDS.get(name.lower()) == "validation"
    if is_validation and holdout_has_shifted(trained, dataset, stated):
        others = [name for name in SELECTING if name in stated]
        if others:
            raise DatasetError(
                f"With {' and '.join(others)} as given, other images are held out than in the "
                "run. Leave that out."
            )
        raise DatasetError(
            f"{dataset.path} has changed since the run, so its held-out images cannot "
            "be told from those it trained on. Restore it, or give other images as --data-path."
        )
    return as_trained(dataset.split(name), trained)


def holdout_has_shifted(
    trained: Trained, dataset: factory.Dataset, stated: Mapping[str, Any]
) -> bool:
    is_own = bool(trained.dataset) and "data_path" not in stated
    return is_own and dataset.held_out and not is_split_as_in_run(trained, dataset)


def is_split_as_in_run(trained: Trained, dataset: factory.Dataset) -> bool:
    """Either side shows it. Labels may have been corrected since, or numbered by a teacher."""
    for name, then in (("train", trained.dataset), ("validation", trained.validation_dataset)):
        with contextlib.suppress(DatasetError):  # too small to split, and so another dataset
            if then and any(has_images(then, dataset.split(name, c)) for c in _versions(dataset)):
                return True
    return False


def _versions(dataset: factory.Dataset) -> list[bool]:
    """Corrections that leave images out may have come after the run."""
    return [True, False] if dataset.corrections else [True]


def default_split(trained: Trained, dataset: factory.Dataset, stated: Mapping[str, Any]) -> str:
    if "validation" in dataset.splits or "data_path" not in stated:
        return "validation"
    seen = ", even images that the run trained on" if trained.dataset else ""
    log.info(f"{dataset.path} has no validation split, so all of it is scored{seen}.")
    return "train"


def names_a_dataset(paths: Sequence[str], stated: Mapping[str, Any], split: str | None) -> bool:
    """An .npy file may be one image, so it takes a split to make it a dataset."""
    arrays = [path for path in paths if ARRAY_FILE.search(path) and path[-4:].lower() != ".npy"]
    is_selected = any(name in stated for name in SELECTING)
    return bool(split or arrays) or is_selected or any(map(is_table, paths))


def images_for(
    trained: Trained, paths: Sequence[str], stated: Mapping[str, Any], split: str | None
) -> Source:
    """Images whose labels do not matter: files and folders, or a split of one dataset."""
    if not names_a_dataset(paths, stated, split):
        if not paths:
            raise SettingsError(
                "Give image files or folders, before any flag that takes a list, such as "
                "--classes; or --split for a dataset's images."
            )
        return as_trained(FileList(paths), trained)
    if len(paths) + ("data_path" in stated) > 1:
        raise SettingsError("With --split, a data setting or a table, give one dataset's path.")
    if paths:
        stated = {**stated, "data_path": paths[0]}
    dataset = dataset_for(trained, stated)
    if split in (None, "test") and "test" not in dataset.splits and (split or not dataset.splits):
        unlabelled = dataset.unlabelled()
        if unlabelled is not None:
            return as_trained(unlabelled, trained)
    if split is None and len(dataset.splits) > 1:
        raise SettingsError(
            f"The dataset has the splits {', '.join(dataset.splits)}. Choose one with --split."
        )
    return split_for(trained, dataset, split or dataset.splits[0], stated)


def as_trained(source: Source, trained: Trained) -> Source:
    """A view of the source that is decoded as the model's training images were."""
    view = with_pixels(source, trained.config.spec(PixelSpec))
    view.transform = None
    return view


def is_training_set(trained: Trained, source: Source) -> bool:
    """With the labels that it had then."""
    then = trained.dataset or {}
    return has_images(then, source) and "labels" not in differences(then, source.fingerprint())


def _stored(trained: Trained) -> factory.Dataset:
    path = trained.config.data_path
    if path and not is_url(path) and not locate(path).exists():
        raise DatasetError(
            f"The run's dataset is no longer at {path}. Give its new place as --data-path."
        )
    config = trained.config
    is_taught = config.teacher and not config.earlier_data
    if is_taught and unlabelled_folder(config.spec(DataSpec), config.unlabeled_path):
        raise DatasetError(
            "The run's images have only its teacher's labels. Give labelled ones as --data-path."
        )
    return factory.open_data(config)


def _moved(trained: Trained, stated: Mapping[str, Any]) -> factory.Dataset | None:
    """The stated dataset under the run's settings, if that splits it as the run did."""
    changes = {"data": "auto", **trained.task.data_settings(), **_data_settings(stated)}
    with _quiet(), contextlib.suppress(DatasetError, SettingsError):
        dataset = factory.open_data(replace(trained.config, **changes))
        if is_split_as_in_run(trained, dataset):
            return dataset
    return None


def _another_dataset(trained: Trained, stated: Mapping[str, Any]) -> factory.Dataset:
    defaults = {name: FIELDS[name].default for name in (*SELECTING, "earlier_data")}
    plain = replace(
        trained.config, **{**defaults, **trained.task.data_settings(), **_data_settings(stated)}
    )
    inherited = {
        name: getattr(trained.config, name)
        for name in SELECTING
        if name in READING and name not in stated
        if getattr(trained.config, name) != defaults[name]
    }
    if inherited:
        with contextlib.suppress(DatasetError, SettingsError):  # it is laid out in another way
            dataset = factory.open_data(replace(plain, **inherited))
            dataset.split(dataset.splits[-1])
            listed = ", ".join(f"{name} {value}" for name, value in inherited.items())
            log.info(f"Reading {dataset.path} with the run's {listed}.")
            return dataset
    return factory.open_data(plain)


def _data_settings(stated: Mapping[str, Any]) -> dict[str, Any]:
    return {name: stated[name] for name in names_in(DataSpec) if name in stated}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What is said of a reading that is only being tried would mislead."""
    logger = logging.getLogger("headrace.datasets")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
