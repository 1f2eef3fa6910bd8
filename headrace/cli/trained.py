"""The flags that point a command at a model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from headrace.api.trained import open_trained as open_trained
from headrace.cli import flags
from headrace.cli.tuning import tune_process

if TYPE_CHECKING:
    from headrace.models.checkpoint import Trained

MODEL_FLAGS = ("model", "pretrained", "weights")
RUNNING_FLAGS = (
    "threshold",
    "micro_batch_size",
    "workers",
    "device",
    "precision",
    "image_size",
    "resize_mode",
    "crop_ratio",
    "interpolation",
    "max_damaged",
    "engine",
    "rank_timeout",
)


def add_checkpoint(
    parser: argparse.ArgumentParser, text: str = "a checkpoint, a run's folder, or an export"
) -> None:
    parser.add_argument("--checkpoint", metavar="PATH", help=text)


def add_model_and_images(parser: argparse.ArgumentParser) -> None:
    """For a command that runs a model on files, or on a split of a dataset."""
    parser.add_argument(
        "images",
        nargs="*",
        metavar="IMAGES",
        help="files, and folders to search; or with --split or a data setting, one dataset",
    )
    add_checkpoint(parser)
    parser.add_argument(
        "--split", metavar="NAME", help="train, validation or test, of that dataset or the run's"
    )
    parser.add_argument(
        "--pretrained",
        action="store_const",
        const=True,
        dest="setting:pretrained",
        default=argparse.SUPPRESS,
        help="use the model hub's weights",
    )
    flags.add_settings(parser, {*MODEL_FLAGS, *RUNNING_FLAGS} - {"pretrained"})
    flags.add_settings(parser, ("data_path", *flags.DATA_SETTINGS), title="Data")


def trained_from(arguments: argparse.Namespace) -> Trained:
    trained = open_trained(arguments.checkpoint, flags.stated_settings(arguments))
    tune_process()
    return trained
