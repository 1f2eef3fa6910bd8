"""Write the embeddings of images: what a model's head sees."""

from __future__ import annotations

import argparse
from typing import Any

from headrace.cli import flags
from headrace.cli.trained import add_model_and_images, trained_from
from headrace.config.launch import detect_launch
from headrace.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s (--checkpoint PATH | --model NAME --pretrained) [IMAGES...] [--split SPLIT] "
        "[--output FILE]"
    )
    output = "an .npz of embeddings, files and ids, or an .npy (default: embeddings.npz)"
    parser.add_argument("--output", default="embeddings.npz", metavar="FILE", help=output)
    add_model_and_images(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    trained, stated = trained_from(arguments), flags.stated_settings(arguments)

    from headrace.api.prediction import embed
    from headrace.api.splits import images_for

    source = images_for(trained, arguments.images, stated, arguments.split)
    result = embed(trained, source, arguments.output)
    if detect_launch().rank == 0 and not arguments.json:
        images, features = result["shape"]
        print(printable(f"Wrote {images:,} × {features:,} embeddings to {arguments.output}"))
    return result
