"""Write a dataset as WebDataset or TFRecord shards that load faster."""

from __future__ import annotations

import argparse
from typing import Any

from headrace.cli import flags
from headrace.cli.tuning import exiting_on_termination
from headrace.errors import printable

OPTIONS = (
    "format",
    "shard_size",
    "keep_bytes",
    "train_steps",
    "validation_steps",
    "jpeg_quality",
    "skip_damaged",
    "workers",
)
SPLITS = ("train", "validation", "test")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a dataset in any format")
    add("target", metavar="TARGET", help="a new or empty folder")
    add("--format", choices=("webdataset", "tfrecord"), default="webdataset")
    add("--shard-size", type=flags.positive, default=1000, metavar="N", help="default 1000 images")
    add("--keep-bytes", action="store_true", help="do not rewrite JPEGs with restart markers")
    for split in ("train", "validation"):
        text = f"apply steps such as 'Resize(256)' and 'CenterCrop(224)' to the {split} split"
        add(f"--{split}-steps", nargs="+", default=[], metavar="STEP", help=text)
    add(
        "--jpeg-quality", type=flags.positive, metavar="N", help="after steps; default lossless PNG"
    )
    add("--skip-damaged", action="store_true", help="leave out images that do not decode")
    add("--workers", type=flags.positive, metavar="N", help="default all cores")
    flags.add_data_settings(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from headrace.api.pack import pack

    options = {name: getattr(arguments, name) for name in OPTIONS}
    with exiting_on_termination():
        result = pack(
            arguments.source, arguments.target, **options, **flags.stated_settings(arguments)
        )
    lengths = {split: result["metadata"].get(f"{split}_length") for split in SPLITS}
    counts = " and ".join(f"{count:,} {split}" for split, count in lengths.items() if count)
    print(
        printable(
            f"Packed {counts} images into {result['target']} ({result['bytes'] / 1e6:,.1f} MB)."
        )
    )
    return result
