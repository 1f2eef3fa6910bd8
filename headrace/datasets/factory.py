"""From a recipe's settings to sources, pipelines and streams. Only this module reads a Config."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.config.phases import with_preprocessing
from headrace.config.settings import SYNTHETIC_DATA, Config
from headrace.datasets.loading.stream import Stream
from headrace.datasets.order import BatchSampler
from headrace.datasets.sources import FORMATS, find_splits, open_dataset
from headrace.datasets.sources.base import Source, hold_out
from headrace.datasets.sources.formats import cifar, synthetic
from headrace.datasets.sources.formats.shapes import shapes_folder
from headrace.datasets.sources.index import cache_folder
from headrace.datasets.transforms import pipeline, policies, steps
from headrace.datasets.transforms.plan import Plan
from headrace.errors import CorruptImage, SettingsError

if TYPE_CHECKING:
    from headrace.datasets.loading.loader import UpdateLoader

log = logging.getLogger(__name__)


def open_split(config: Config, split: str) -> Source:
    if config.data in SYNTHETIC_DATA:
        return _synthetic(with_preprocessing(config), split)
    path, format = _locate(config)
    held_out = is_held_out(config)
    source = open_dataset(
        path, "train" if held_out else split, format=format, exif_rotation=config.exif_rotation
    )
    if not held_out:
        return source
    train, validation = hold_out(source, config.holdout)
    if split != "train":
        log.info(
            f"{path} has no validation split, so {config.holdout:.0%} of each class is held out: "
            f"{len(validation):,} of {len(source):,} images, the same ones on every run."
        )
    return train if split == "train" else validation


def is_held_out(config: Config) -> bool:
    """Whether the validation images are taken from the training split."""
    if config.data in SYNTHETIC_DATA or not config.holdout:
        return False
    return "validation" not in find_splits(*_locate(config))


def has_validation(config: Config) -> bool:
    if config.data in SYNTHETIC_DATA or config.holdout:
        return True
    return "validation" in find_splits(*_locate(config))


def make_pipeline(config: Config, augment: bool) -> pipeline.Pipeline:
    c = with_preprocessing(config)
    assert c.image_size and c.crop_ratio and c.interpolation and c.mean and c.std
    size = c.image_size
    shaping: list[Any] = pipeline.centre_crop_steps(size, c.crop_ratio, c.interpolation)
    if augment and c.train_crop == "resized":
        area = c.min_crop_area, 1.0
        shaping = [steps.RandomResizedCrop(size, area, c.interpolation, c.use_bbox_info)]
    elif augment and c.train_crop == "shifted":
        shaping = [shaping[0], steps.RandomCrop(size, size // 8)]
    if augment and c.horizontal_flip:
        shaping.append(steps.RandomHorizontalFlip())
    if augment and c.auto_augment != "none":
        others = {
            "rand": policies.RandAugment(c.rand_augment_magnitude),
            "trivial": policies.TrivialAugment(),
        }
        shaping.append(others.get(c.auto_augment, policies.AutoAugment(c.auto_augment)))
    half, normalize = c.precision.startswith("16."), c.normalizes_on_host
    conversion = pipeline.conversion_steps(half, normalize, c.eight_bit_io, c.mean, c.std)
    return pipeline.Pipeline(shaping + conversion)


def make_plan(config: Config, augment: bool, applied_steps: tuple[str, ...] = ()) -> Plan:
    """Only random crops decode at reduced scale: a score must not depend on that shortcut."""
    return Plan(make_pipeline(config, augment), applied_steps, augment and config.reduced_decode)


def make_stream(config: Config, source: Source, train: bool, fine_tuning: bool = False) -> Stream:
    plan = make_plan(config, train and not fine_tuning, source.applied_steps)
    return Stream(
        source, plan, train, config.seed, replace_corrupt=train and config.max_damaged > 0
    )


def corruption_limit(config: Config, train: bool) -> float:
    """Validation reports what it skips, and so needs no limit unless the first is to be fatal."""
    return config.max_damaged if train or not config.max_damaged else 1.0


def require_one_update(config: Config, source: Source, updates_per_call: int = 1) -> None:
    needed = config.global_batch_size * updates_per_call
    if needed > len(source):
        factors = f"micro_batch_size {config.micro_batch_size} × gradient_accumulation "
        factors += f"{config.gradient_accumulation} × replicas {config.replicas or 1}"
        factors += f" × device_iterations {updates_per_call}" if updates_per_call > 1 else ""
        raise SettingsError(
            f"One batch takes {needed:,} images ({factors}), but {source.path} has only "
            f"{len(source):,} for training. Lower one of those settings."
        )


def make_loader(
    config: Config, stream: Stream, rank: int, world_size: int, drop_last: bool
) -> UpdateLoader:
    from headrace.datasets.loading.loader import UpdateLoader

    if drop_last:
        require_one_update(config, stream.source)
    sampler = BatchSampler(
        config.global_batch_size, config.micro_batch_size, rank, world_size, drop_last
    )
    limit = corruption_limit(config, train=stream.shuffle)
    return UpdateLoader(stream, sampler, config.workers, limit, config.dataloader_rebatch_size)


def _locate(config: Config) -> tuple[str | Path, str | None]:
    """The dataset's path, and its format if `data` insists on one."""
    if config.data == "shapes":
        return shapes_folder(), None
    if config.data in ("cifar10", "cifar100"):
        path = Path(config.data_path or cache_folder() / config.data)
        is_url = "://" in (config.data_path or "")
        if not is_url and _is_vacant(path):
            cifar.download(config.data, path)
        published = not is_url and FORMATS[config.data](path)
        return config.data_path or path, config.data if published else None
    if not config.data_path:
        kind = "a dataset" if config.data == "auto" else f"{config.data} data"
        raise SettingsError(
            f"This needs {kind}. Give its folder with --data-path PATH, or try it on random "
            "images with --data generated."
        )
    return config.data_path, config.data if config.data in FORMATS else None


def _is_vacant(path: Path) -> bool:
    if not path.is_dir():
        return not path.exists()
    return all(entry.name == "lock" or entry.name.startswith(".") for entry in path.iterdir())


def _synthetic(config: Config, split: str) -> Source:
    assert config.image_size
    length = config.iterations * config.device_iterations * config.global_batch_size
    if config.data != "real":
        return synthetic.GeneratedSource(split, length, config.image_size, config.data)
    jpegs = []
    if config.data_path:
        photos = open_dataset(config.data_path)
        chosen = np.linspace(0, len(photos) - 1, synthetic.DISTINCT_JPEGS).astype(np.int64)
        stored = [each for each in photos.read(chosen) if not isinstance(each, CorruptImage)]
        jpegs = [each.tobytes() if isinstance(each, memoryview) else each for each in stored]
    return synthetic.RepeatedSource(split, length, jpegs)
