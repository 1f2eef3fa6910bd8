"""Measure a recipe's input pipeline, and say whether the data or the model is the limit."""

from __future__ import annotations

import argparse
import logging
from dataclasses import replace
from typing import Any

from headrace.cli import flags
from headrace.cli.tuning import tune_process
from headrace.config.launch import cores_per_process
from headrace.config.phases import main_phase
from headrace.config.sections.data import IMAGENET_DATA

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --config RECIPE [--SETTING VALUE]... [--data-only] [--json]"
    flags.add_recipe(parser)
    seconds = "how long to time the loader, and then the model (default: 3)"
    parser.add_argument("--seconds", type=flags.positive, default=3, metavar="N", help=seconds)
    parser.add_argument("--data-only", action="store_true", help="time only the data loader")
    flags.add_settings(parser, ("data_path", "model", "micro_batch_size", "workers", "device"))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    config = flags.config_from(arguments)

    from headrace.datasets import factory
    from headrace.datasets.decode import native
    from headrace.models.weights import open_weights, with_weights_preprocessing
    from headrace.train import speed

    if not config.data_path and config.data in ("auto", *IMAGENET_DATA):
        log.info("There is no --data-path, so this measures drawn JPEGs of ImageNet's size.")
        config = replace(config, data="real")
    config = main_phase(with_weights_preprocessing(config, open_weights(config.weights))).config
    stream = factory.make_stream(config, factory.open_data(config).split("train"), train=True)
    cores = cores_per_process()
    workers = cores if config.workers is None else config.workers
    rate = speed.input_speed(config, stream, arguments.seconds)
    result: dict[str, Any] = {"images_per_second": rate, "workers": workers}
    print(f"Input  {rate:,.0f} images/s with {workers} workers ({native.describe()})", flush=True)
    if arguments.data_only:
        return result

    tune_process()
    model_rate, device = speed.model_speed(config, arguments.seconds)
    needed = speed.workers_needed(rate, min(workers, cores), model_rate)
    limit = "data" if rate < model_rate else "model"
    print(f"Model  {model_rate:,.0f} images/s for {config.model} on {device}, with no loading")
    advice = (
        f"{needed} {'workers' if needed > 1 else 'worker'} per device would keep up with the model"
    )
    if needed > cores:
        advice += f", and this process has {cores} cores; `headrace pack` makes decoding cheaper"
    print(f"The {limit} is the limit. {advice}.")
    return {
        **result,
        "model_images_per_second": model_rate,
        "limit": limit,
        "workers_needed": needed,
    }
