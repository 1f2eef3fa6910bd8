"""What a run would do, worked out without data or a device."""

from __future__ import annotations

import textwrap
from dataclasses import replace
from typing import Any

from headrace.config.checks import check_for_ipu, check_new_run
from headrace.config.launch import detect_launch
from headrace.config.phases import phases_of, with_preprocessing
from headrace.config.recipes import to_yaml
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.sources.metadata import read_metadata
from headrace.datasets.transforms.presets import make_plan
from headrace.storage import locate
from headrace.train.setup.request import Request
from headrace.urls import is_url


def dry_run(request: Request, show: bool) -> dict[str, Any]:
    config = request.config
    if not request.resume:
        check_new_run(config)
    if config.pretrained or config.weights or "model" in request.stated:
        from headrace.models.factory import require_known
        from headrace.models.weights import (
            inherited_pixels,
            open_weights,
            with_weights_preprocessing,
        )

        require_known(config.model)
        weights = request.weights or open_weights(config.weights)
        config = replace(config, **inherited_pixels(weights, request.stated))
        config = with_weights_preprocessing(config, weights)
    config = with_preprocessing(config)
    config = replace(config, replicas=config.replicas or detect_launch().size)
    if config.device == "ipu":
        check_for_ipu(config)
    sections = {"Settings": to_yaml(config.as_dict()).rstrip()}
    plans = {}
    for phase in phases_of(config):
        c = phase.config
        length = f"{c.training_steps:,} updates" if c.training_steps else f"{c.epochs:,} epochs"
        if c.time_limit and (config.epochs or config.training_steps):
            length += ", stretched or shrunk to time_limit"
        plans[phase.name] = _plan(
            c.spec(PreprocessingSpec), c.data_path, "train", augment=not phase.fine_tuning
        )
        sections[f"{phase.name.capitalize()} phase, {length}"] = (
            f"global batch {c.global_batch_size:,} = micro-batch {c.micro_batch_size} × "
            f"accumulation {c.gradient_accumulation} × replicas {c.replicas}\n{plans[phase.name]}"
        )
    sections["Validation"] = plans["validation"] = _plan(
        config.spec(PreprocessingSpec), config.data_path, "validation", augment=False
    )
    if config.auto_settings:
        sections["Chosen from the data and the model"] = ", ".join(config.auto_settings)
    if show:
        print("\n\n".join(f"{k}\n{textwrap.indent(v, '  ')}" for k, v in sections.items()))
    return {
        "settings": config.as_dict(),
        "global_batch_size": config.global_batch_size,
        "plans": plans,
    }


def _plan(spec: PreprocessingSpec, path: str | None, split: str, augment: bool) -> str:
    """If the dataset happens to be there, its metadata shows what would be stripped."""
    is_local = path and not is_url(path)
    applied = read_metadata(locate(str(path)), split).applied_steps if is_local else ()
    on_host = spec.normalizes_on_host or spec.normalization_location == "none"
    device = "" if on_host else f"\ndevice   Normalize({spec.mean}, {spec.std})"
    return f"{make_plan(spec, augment, applied)}{device}"
