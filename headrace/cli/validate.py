"""Score a checkpoint or a pretrained model on a dataset."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from headrace.cli import flags
from headrace.cli.trained import MODEL_FLAGS, RUNNING_FLAGS, add_checkpoint, open_trained
from headrace.cli.tuning import tune_process
from headrace.config.settings import FIELDS, Config
from headrace.errors import DatasetError

if TYPE_CHECKING:
    from headrace.datasets.sources.base import Source
    from headrace.models.checkpoint import Trained

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--checkpoint PATH | --model NAME --pretrained) [--data-path PATH] ..."
    add_checkpoint(parser)
    parser.add_argument(
        "--split", choices=("train", "validation", "val"), help="default validation"
    )
    flags.add_settings(parser, FIELDS, ("data", "data_path", *MODEL_FLAGS, *RUNNING_FLAGS))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    stated = flags.stated_settings(arguments)
    trained = open_trained(arguments.checkpoint, stated)

    from headrace.backends import open_backend
    from headrace.train.evaluation import describe_score, evaluate, under_classes

    tune_process()
    source = open_for(trained, stated, arguments.split)
    is_imagenet = all(re.fullmatch(r"n\d{8}", name) for name in source.classes)
    if is_imagenet and not arguments.checkpoint and "exif_rotation" not in stated:
        source.exif_rotation = False  # as in every published ImageNet figure
    source = under_classes(source, trained.classes)
    with open_backend(trained.config) as (device, cluster):
        score = evaluate(device, trained.classifier, trained.config, source).summary()
    if cluster.rank == 0 and not arguments.json:
        loss = "not finite" if score["loss"] is None else f"{score['loss']:.4f}"
        print(f"{describe_score(score)}, top-5 {score['top5']:.1%}, loss {loss}")
    return score


def open_for(trained: Trained, stated: Mapping[str, Any], split: str | None) -> Source:
    """The run's own split, wherever its dataset now lies; or a split of another dataset."""
    from headrace.datasets import factory
    from headrace.datasets.sources import find_splits

    config = trained.config
    if "data_path" not in stated:
        if config.data_path and not os.path.exists(config.data_path):
            raise DatasetError(
                f"The run's dataset is no longer at {config.data_path}. Give its new place as "
                "--data-path."
            )
        if (
            trained.dataset
            and factory.open_data(config).held_out
            and not _is_runs_own(trained, config)
        ):
            if "holdout" in stated:
                raise DatasetError(
                    "--holdout picks other images than the run held out. Leave it out."
                )
            raise DatasetError(
                f"{config.data_path} has changed since the run, so its held-out images cannot be "
                "told from those it trained on. Restore it, or give other images as --data-path."
            )
        return factory.open_data(config).split(split or "validation")
    if "data" not in stated:
        config = replace(config, data="auto")
    if "validation" in find_splits(stated["data_path"]) or stated.get("holdout"):
        return factory.open_data(config).split(split or "validation")
    if config.holdout and trained.dataset and _is_runs_own(trained, config):
        return factory.open_data(config).split(split or "validation")
    if split is None:
        seen = ", even images that the run trained on" if trained.dataset else ""
        log.info(f"{config.data_path} has no validation split, so all of it is scored{seen}.")
    return factory.open_data(replace(config, holdout=0.0)).split(split or "train")


def _is_runs_own(trained: Trained, config: Config) -> bool:
    """Whether holding out from this dataset leaves the images that the run trained on."""
    from headrace.datasets import factory
    from headrace.datasets.sources.base import hold_out

    whole = factory.open_data(replace(config, holdout=0.0)).split("train")
    with contextlib.suppress(DatasetError):  # too small to split, and so another dataset
        found = hold_out(whole, config.holdout)[0].fingerprint()
        return found.items() <= (trained.dataset or {}).items()
    return False
