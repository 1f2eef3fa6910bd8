"""The flags that point a command at a model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from headrace.api.trained import open_trained as open_trained
from headrace.cli import flags
from headrace.cli.tuning import tune_process

if TYPE_CHECKING:
    from headrace.evaluation.trained import Trained

MODEL_FLAGS = ("model", "pretrained", "weights", "classes")
RUNNING_FLAGS = (
    "threshold",
    "micro_batch_size",
    "workers",
    "device",
    "precision",
    "image_size",
    "resize_mode",
    "crop_ratio",
    "crop_mode",
    "interpolation",
    "max_damaged",
    "feature_cache",
    "engine",
    "rank_timeout",
)


def add_checkpoint(
    parser: argparse.ArgumentParser, text: str = "a checkpoint, a run folder or an export"
) -> None:
    parser.add_argument("--checkpoint", metavar="PATH", help=text)


def add_min_precision(parser: argparse.ArgumentParser) -> None:
    text = "give the status ok only to answers that are right this often, such as 0.95"
    parser.add_argument("--min-precision", type=float, metavar="P", help=text)


def add_model_and_images(parser: argparse.ArgumentParser) -> None:
    """For a command that runs a model on files, or on a split of a dataset."""
    images = "image files or folders; with --split or a data setting, the path of one dataset"
    parser.add_argument("images", nargs="*", metavar="IMAGES", help=images)
    add_checkpoint(parser)
    split = "use the train, validation or test split of the given dataset, or else of the run's"
    parser.add_argument("--split", metavar="SPLIT", help=split)
    parser.add_argument(
        "--pretrained",
        action="store_const",
        const=True,
        dest="setting:pretrained",
        default=argparse.SUPPRESS,
        help="use --model's pretrained weights from the Hugging Face Hub",
    )
    common = "data_path", "model", "weights", "classes", "threshold", "micro_batch_size", "device"
    flags.add_settings(parser, common, {*common, *RUNNING_FLAGS, *flags.DATA_SETTINGS})


def trained_from(arguments: argparse.Namespace) -> Trained:
    trained = open_trained(arguments.checkpoint, flags.stated_settings(arguments))
    tune_process()
    return trained
