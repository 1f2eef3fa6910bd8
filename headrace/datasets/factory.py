"""From a recipe's settings to its dataset, and to a stream of one of its splits."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from headrace.config.phases import with_preprocessing
from headrace.config.sections.data import SYNTHETIC_DATA, DataSpec
from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.loading import updates
from headrace.datasets.loading.stream import Stream
from headrace.datasets.sources import FORMATS, find_splits, open_dataset, open_split
from headrace.datasets.sources.base import Source, Splits, hold_out
from headrace.datasets.sources.formats import cifar, synthetic
from headrace.datasets.sources.formats.shapes import shapes_folder
from headrace.datasets.sources.index import cache_folder
from headrace.datasets.sources.splits import SPLIT_WORDS
from headrace.datasets.transforms.presets import make_plan
from headrace.errors import CorruptImage, SettingsError

log = logging.getLogger(__name__)


class Dataset:
    """A dataset, detected once. Each split is opened when it is first asked for."""

    def __init__(self, spec: DataSpec, synthetic_shape: tuple[int, int] = (0, 0)) -> None:
        """`synthetic_shape` is the number of images in a host call, and their side."""
        self.spec = spec
        self._opened: dict[str, Source] = {}
        if spec.data in SYNTHETIC_DATA:
            self._openers: Splits = {
                name: functools.partial(_synthetic, spec, name, *synthetic_shape)
                for name in ("train", "validation")
            }
        else:
            self._openers = find_splits(*_locate(spec))
        self.held_out = bool(spec.holdout) and "validation" not in self._openers
        """Whether the validation images are taken from the training split."""

    @property
    def splits(self) -> list[str]:
        return [*self._openers, *["validation"] * self.held_out]

    def settled(self) -> dict[str, Any]:
        """The settings that were left to the data, as it decided them. A run stores these."""
        return {}

    def split(self, name: str) -> Source:
        name = SPLIT_WORDS.get(name.lower(), name)
        if name not in self._opened and self.held_out:
            whole = self._open("train")
            self._opened["train"], self._opened["validation"] = hold_out(whole, self.spec.holdout)
            log.info(
                f"{whole.path} has no validation split, so {self.spec.holdout:.0%} of each class "
                f"is held out: {len(self._opened['validation']):,} of {len(whole):,} images, the "
                "same ones on every run."
            )
        elif name not in self._opened:
            self._opened[name] = self._open(name)
        return self._opened[name]

    def _open(self, name: str) -> Source:
        source = open_split(self._openers, name, self.spec.data_path)
        source.pixels = self.spec
        return source


def open_data(config: Config) -> Dataset:
    size = with_preprocessing(config).spec(PreprocessingSpec).image_size
    return Dataset(
        config.spec(DataSpec), (config.device_iterations * config.global_batch_size, size)
    )


def make_stream(config: Config, source: Source, train: bool, fine_tuning: bool = False) -> Stream:
    preprocessing = with_preprocessing(config).spec(PreprocessingSpec)
    plan = make_plan(preprocessing, train and not fine_tuning, source.applied_steps)
    return updates.make_stream(config.spec(LoadingSpec), source, plan, train)


def _locate(spec: DataSpec) -> tuple[str | Path, str | None]:
    """The dataset's path, and its format if `data` insists on one."""
    if spec.data == "shapes":
        return shapes_folder(), None
    if spec.data in ("cifar10", "cifar100"):
        path = Path(spec.data_path or cache_folder() / spec.data)
        is_url = "://" in (spec.data_path or "")
        if not is_url and _is_vacant(path):
            cifar.download(spec.data, path)
        published = not is_url and FORMATS[spec.data](path)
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
        return synthetic.GeneratedSource(split, length, side, spec.data)
    jpegs = []
    if spec.data_path:
        photos = open_dataset(spec.data_path)
        chosen = np.linspace(0, len(photos) - 1, synthetic.DISTINCT_JPEGS).astype(np.int64)
        stored = [each for each in photos.read(chosen) if not isinstance(each, CorruptImage)]
        jpegs = [each.tobytes() if isinstance(each, memoryview) else each for each in stored]
    return synthetic.RepeatedSource(split, length, jpegs)
