"""From what was asked to a job: each setting is resolved here, once."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.backends.device import Device
from headrace.config.checks import check_new_run
from headrace.config.model_names import is_transformers_model, model_file
from headrace.config.phases import phases_of
from headrace.config.sections.data import SYNTHETIC_DATA
from headrace.config.settings import Config
from headrace.datasets.loading.updates import require_one_update
from headrace.errors import SettingsError
from headrace.models.weights import (
    open_weights,
    warn_of_seen_validation,
    with_weights_preprocessing,
)
from headrace.train import resuming
from headrace.train.building import build_model, build_objective, restore_objective
from headrace.train.choices import choose_settings
from headrace.train.data import open_run_data
from headrace.train.job import Job
from headrace.train.own_pipeline import adopt_pipeline
from headrace.train.request import Parts, Request
from headrace.train.schedule import schedules_of

PATH_SETTINGS = ("data_path", "weights", "run_dir")


def prepare(
    request: Request, parts: Parts, device: Device, checkpoint: Mapping[str, Any] | None
) -> Job:
    config = _with_absolute_paths(request.config)
    training = checkpoint["training"] if checkpoint else {}
    if checkpoint:
        _require_same_parts(parts, training.get("parts", []))
        config = resuming.continued_settings(config, request.stated, checkpoint)
    else:
        check_new_run(config)
    _require_compilable(parts, device)
    weights = None if checkpoint else request.weights or open_weights(config.weights)

    data = open_run_data(_sized_for_synthetic_data(config, device, weights), parts)
    config = replace(config, **data.settled)
    if parts.pipeline is not None:
        config, pipeline = adopt_pipeline(config, request.stated, parts.pipeline, data.train)
        parts = replace(parts, pipeline=pipeline)
    config = with_weights_preprocessing(config, weights)
    if not checkpoint:
        config = choose_settings(config, data.train, parts)
    config = device.settle(replace(config, auto_settings=(), fallback_model=None))
    for phase in phases_of(config):
        if phase.config.epochs or phase.config.training_steps:
            require_one_update(phase.config, data.train, device.updates_per_call)
    schedules = schedules_of(config, len(data.train), device.updates_per_call)
    fingerprints = resuming.fingerprints(
        data.train, data.validation, schedules[0].steps_per_epoch, checkpoint
    )
    if weights and data.held_out:
        warn_of_seen_validation(weights, data.train.classes, fingerprints["dataset"])

    model, has_head = build_model(config, data.train.classes, parts.model, checkpoint, weights)
    objective = build_objective(
        model, data.train, parts, config.label_smoothing, config.class_balance
    )
    if checkpoint:
        restore_objective(objective, training.get("objective", {}))
    run_id = training.get("run_id") or uuid.uuid4().hex[:12]
    job = Job(config, parts, device, data, model, objective, schedules, fingerprints, run_id)
    job.has_trained_head, job.suspects = has_head, training.get("suspects", [])
    return job


def _sized_for_synthetic_data(config: Config, device: Device, weights: Any) -> Config:
    """It is as large as the model's input, and as long as so many of the device's updates."""
    if config.data not in SYNTHETIC_DATA:
        return config
    return device.settle(with_weights_preprocessing(config, weights))


def _with_absolute_paths(config: Config) -> Config:
    """So that the run's checkpoints and config.yaml work from any folder."""
    paths: dict[str, Any] = {name: getattr(config, name) for name in PATH_SETTINGS}
    local = {name: path for name, path in paths.items() if path and ":" not in path.split("/")[0]}
    if model_file(config.model) or (
        is_transformers_model(config.model) and os.path.isdir(config.model)
    ):
        local["model"] = config.model
    return replace(config, **{name: os.path.abspath(path) for name, path in local.items()})


def _require_same_parts(parts: Parts, then: list[str]) -> None:
    for name in sorted({*then} ^ {*parts.given()}):
        began = "with" if name in then else "without"
        raise SettingsError(
            f"This run began {began} {name}= in `headrace.fit`. Resume it from Python, with the "
            "arguments that it began with."
        )


def _require_compilable(parts: Parts, device: Device) -> None:
    if not device.runs_python and (parts.objective is not None or parts.teacher):
        what = "A teacher" if parts.teacher else "An objective of your own"
        raise SettingsError(
            f"{what} needs Python between the updates, which an IPU runs on its own. "
            "Set device to cuda or cpu."
        )
