"""Write a dataset as WebDataset or TFRecord shards that load faster."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from headrace.cli import flags
from headrace.config.launch import cores_per_process
from headrace.errors import SettingsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a dataset in any format")
    add("target", metavar="TARGET", type=Path, help="a new or empty folder")
    add("--format", choices=("webdataset", "tfrecord"), default="webdataset")
    add("--shard-size", type=flags.positive, default=1000, metavar="N", help="default 1000 images")
    add("--keep-bytes", action="store_true", help="do not rewrite JPEGs with restart markers")
    for split in ("train", "validation"):
        text = f"apply steps such as 'Resize(256)' and 'CenterCrop(224)' to the {split} split"
        add(f"--{split}-steps", nargs="+", default=[], metavar="STEP", help=text)
    add(
        "--jpeg-quality", type=flags.positive, metavar="N", help="after steps; default lossless PNG"
    )
    add("--no-exif-rotation", action="store_true", help="apply steps to the pixels as stored")
    add("--skip-damaged", action="store_true", help="leave out images that do not decode")
    add("--workers", type=flags.positive, metavar="N", help="default all cores")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from headrace.datasets.decode import native
    from headrace.datasets.sources import find_splits, open_dataset, warn_of_unread_split
    from headrace.datasets.tools.packing import PackOptions, pack

    if (arguments.jpeg_quality or 0) > 100:
        raise SettingsError(f"--jpeg-quality goes up to 100, not {arguments.jpeg_quality}.")
    native.warn_if_missing()
    sources = {
        split: open_dataset(arguments.source, split, exif_rotation=not arguments.no_exif_rotation)
        for split in sorted(find_splits(arguments.source))
    }
    warn_of_unread_split(arguments.source)
    steps = {"train": arguments.train_steps, "validation": arguments.validation_steps}
    for split in steps.keys() - sources.keys():
        if steps[split]:
            raise SettingsError(f"{arguments.source} has no {split} split. Drop --{split}-steps.")
    options = PackOptions(
        format=arguments.format,
        shard_size=arguments.shard_size,
        steps=steps,
        jpeg_quality=arguments.jpeg_quality,
        tiles=not arguments.keep_bytes,
        skip_damaged=arguments.skip_damaged,
        workers=arguments.workers or cores_per_process(),
    )
    metadata = pack(sources, arguments.target, options)
    size = sum(file.stat().st_size for file in arguments.target.iterdir())
    counts = " and ".join(f"{metadata[f'{split}_length']:,} {split}" for split in sources)
    print(f"Packed {counts} images into {arguments.target} ({size / 1e6:,.1f} MB).")
    return {"target": str(arguments.target), "bytes": size, "metadata": metadata}
