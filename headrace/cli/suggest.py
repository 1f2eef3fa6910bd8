"""Pick the images most worth labelling, and write a page on which to label them."""

from __future__ import annotations

import argparse
from typing import Any

from headrace.cli import flags
from headrace.cli.tuning import tune_process
from headrace.config.model_names import ZERO_SHOT_MODEL
from headrace.config.sections.pixels import DECODING_SETTINGS
from headrace.errors import counted, printable

SETTINGS = (
    *("model", "pretrained", "weights"),
    *DECODING_SETTINGS,
    *("image_size", "resize_mode", "micro_batch_size", "workers", "device", "precision"),
    *("probe_amp", "feature_cache", "cache_size", "seed"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FOLDER [--count N] [--labels CSV] [--classes A B ...] [--output FILE]"
    parser.add_argument("folder", metavar="FOLDER", help="images, at any depth")
    count = "how many images to pick (default: 30)"
    parser.add_argument("--count", type=flags.positive, default=30, metavar="N", help=count)
    parser.add_argument("--labels", metavar="CSV", help="the labels so far, as the page saves them")
    classes = "class names, for the page to offer and a zero-shot model to propose"
    parser.add_argument("--classes", nargs="+", metavar="CLASS", help=classes)
    model = f"a SigLIP or CLIP model, or none (default: {ZERO_SHOT_MODEL})"
    parser.add_argument("--zero-shot-model", default=ZERO_SHOT_MODEL, metavar="NAME", help=model)
    output = "the review page (default: review.html)"
    parser.add_argument("--output", default="review.html", metavar="FILE", help=output)
    flags.add_settings(parser, ("model", "weights", "seed", "device"), SETTINGS)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    settings, model = flags.stated_settings(arguments), arguments.zero_shot_model

    from headrace.api.suggesting import FILE, suggest

    tune_process()
    images = suggest(
        arguments.folder,
        arguments.count,
        arguments.labels,
        arguments.classes,
        output=arguments.output,
        zero_shot_model=None if model.lower() == "none" else model,
        **settings,
    )
    picked = f"Picked {counted(len(images), 'image')}."
    print(printable(f"{picked} Open {arguments.output}, label them, and save {FILE}."))
    return {"images": images, "output": arguments.output}
