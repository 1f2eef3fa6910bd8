"""From what was asked to a job: each setting is resolved here, once."""

from __future__ import annotations

import logging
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
from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.loading.updates import require_one_update
from headrace.datasets.sources.base import Source
from headrace.errors import SettingsError
from headrace.models.weights import (
    WeightsFile,
    open_weights,
    with_weights_preprocessing,
)
from headrace.train import resuming, teaching
from headrace.train.building import (
    build_model,
    build_objective,
    open_teacher,
    restore_objective,
    with_teacher,
)
from headrace.train.choices import choose_settings
from headrace.train.data import RunData, open_run_data
from headrace.train.job import Job
from headrace.train.leaks import cautions_about_holdout
from headrace.train.own_pipeline import adopt_pipeline
from headrace.train.request import Parts, Request
from headrace.train.schedule import Schedule, schedules_of

log = logging.getLogger(__name__)

PATH_SETTINGS = ("data_path", "weights", "run_dir", "teacher", "unlabeled_path")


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
    parts = replace(parts, teacher=open_teacher(config.spec(ObjectiveSpec)))
    if parts.teacher and not checkpoint:
        config = teaching.with_teachers_view(config, request.stated, parts.teacher)
    _require_compilable(parts, device)
    weights = None if checkpoint else request.weights or open_weights(config.weights)

    data = open_run_data(_sized_for_synthetic_data(config, device, weights), parts)
    config = replace(config, **data.settled)
    if parts.teacher:
        data = teaching.for_teacher(data, parts.teacher, config.unlabeled_path)
    if parts.pipeline is not None:
        config, pipeline = adopt_pipeline(config, request.stated, parts.pipeline, data.train)
        parts = replace(parts, pipeline=pipeline)
    config = with_weights_preprocessing(config, weights)
    if not checkpoint:
        config = choose_settings(config, data.train, parts, weights)
    config = device.settle(replace(config, auto_settings=(), fallback_model=None))
    schedules = _schedules(config, data.trained_on, device.updates_per_call)
    fingerprints = _fingerprints(data, parts, schedules[0].steps_per_epoch, checkpoint)
    cautions = training.get("cautions", [])
    if data.held_out and not checkpoint:
        seen = data.train.classes, fingerprints["dataset"]
        cautions = list(cautions_about_holdout(config, *seen, weights, parts.teacher))
    for caution in cautions:
        log.warning(caution)

    model, has_head = build_model(config, data.train.classes, parts.model, checkpoint, weights)
    loss = config.spec(ObjectiveSpec)
    objective = build_objective(model, data.train, parts, loss, config.class_balance)
    if parts.teacher:
        teaching.require_like_shapes(config.spec(PreprocessingSpec), parts.teacher)
        objective = with_teacher(objective, parts.teacher, config.spec(PreprocessingSpec), loss)
    if checkpoint:
        restore_objective(objective, training.get("objective", {}))
    run_id, suspects = training.get("run_id") or uuid.uuid4().hex[:12], training.get("suspects", [])
    return Job(
        config,
        parts,
        device,
        data,
        model,
        objective,
        schedules,
        fingerprints,
        run_id,
        has_head,
        suspects,
        cautions,
    )


def _schedules(config: Config, source: Source, updates_per_call: int) -> list[Schedule]:
    for phase in phases_of(config):
        if phase.config.epochs or phase.config.training_steps:
            require_one_update(phase.config, source, updates_per_call)
    return schedules_of(config, len(source), updates_per_call)


def _fingerprints(
    data: RunData, parts: Parts, updates_per_epoch: int, checkpoint: Mapping[str, Any] | None
) -> dict[str, Any]:
    found = resuming.fingerprints(data.train, data.validation, updates_per_epoch, checkpoint)
    if parts.teacher:
        teacher = teaching.fingerprint(parts.teacher)
        found["teacher"] = resuming.same_teacher(teacher, data.with_unlabelled, checkpoint)
    return found


def _sized_for_synthetic_data(
    config: Config, device: Device, weights: WeightsFile | None
) -> Config:
    """It is as large as the model's input, and as long as so many of the device's updates."""
    if config.data not in SYNTHETIC_DATA:
        return config
    return device.settle(with_weights_preprocessing(config, weights))


def _with_absolute_paths(config: Config) -> Config:
    """So that the run's checkpoints and config.yaml work from any folder."""
    paths: dict[str, Any] = {name: getattr(config, name) for name in PATH_SETTINGS}
    local = {name: path for name, path in paths.items() if path and ":" not in path.split("/")[0]}
    if config.labels and os.path.exists(config.labels):  # or else it is inside the dataset
        local["labels"] = config.labels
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
