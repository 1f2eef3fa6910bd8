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
SPLITS = ("train", "validation", "test", "unlabelled")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE TARGET [--format FORMAT] [--SETTING VALUE]... [--json]"
    add = parser.add_argument
    add("source", metavar="SOURCE", help="the dataset's folder, archive, table or URL")
    add("target", metavar="TARGET", help="a new or empty folder for the shards")
    formats = "webdataset", "tfrecord"
    add("--format", choices=formats, default="webdataset", help="(default: webdataset)")
    size = "images per shard (default: 1000)"
    add("--shard-size", type=flags.positive, default=1000, metavar="N", help=size)
    keep = "copy JPEGs as they are, without adding the restart markers that speed up cropping"
    add("--keep-bytes", action="store_true", help=keep)
    for split in ("train", "validation"):
        text = f"transforms to apply to the {split} images, such as 'Resize(256)' 'CenterCrop(224)'"
        add(f"--{split}-steps", nargs="+", default=[], metavar="TRANSFORM", help=text)
    quality = "store transformed images as JPEGs of this quality (default: lossless PNG)"
    add("--jpeg-quality", type=flags.positive, metavar="N", help=quality)
    add("--skip-damaged", action="store_true", help="leave out corrupt images")
    add("--workers", type=flags.positive, metavar="N", help="parallel workers (default: all cores)")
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
