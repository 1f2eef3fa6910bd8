"""From settings to a finished run: gathering its parts, and what is written at its end."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from headrace.backends import open_backend
from headrace.backends.device import Device
from headrace.config.model_names import model_file
from headrace.config.phases import phases_of
from headrace.config.sections.data import SYNTHETIC_DATA
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets import factory
from headrace.datasets.decode import native
from headrace.datasets.loading.updates import require_one_update
from headrace.datasets.sources.base import Source
from headrace.datasets.transforms.presets import make_plan
from headrace.errors import DatasetError, HeadraceError, SettingsError, first_line
from headrace.models.checkpoint import restored_model
from headrace.models.module_paths import find_modules
from headrace.models.recompute import kept_modules
from headrace.models.weights import (
    WeightsFile,
    open_weights,
    starting_model,
    warn_of_seen_validation,
    with_weights_preprocessing,
)
from headrace.train import resuming
from headrace.train.compiling import compile_run
from headrace.train.evaluation import under_classes
from headrace.train.loop import Trainer
from headrace.train.meter import Diverged
from headrace.train.record import BlankRecord, Record
from headrace.train.run_folder import RunFolder, default_path, holds_a_run
from headrace.train.schedule import Schedule, schedules_of
from headrace.train.signals import Stopped, StopRequest

log = logging.getLogger(__name__)


def train(config: Config, name: str = "run", resume: bool = False) -> dict[str, Any] | None:
    """Returns the summary on rank 0. `name` names the run's folder, unless `run_dir` does."""
    with contextlib.ExitStack() as stack:
        device, cluster = stack.enter_context(open_backend(config))
        path = cluster.broadcast(Path(config.run_dir or default_path(name, resume)))
        config = _with_absolute_paths(replace(config, run_dir=str(path)))
        weights = open_weights(config.weights)
        folder = RunFolder(path) if cluster.rank == 0 else None
        # A new run's folder is made only once the run is known to be possible.
        claimed, checkpoint = False, None
        if folder and holds_a_run(path):
            claimed = bool(stack.enter_context(folder.claimed(resume)))
            checkpoint = folder.latest_checkpoint()
        checkpoint = cluster.broadcast(checkpoint)
        if checkpoint:
            config = resuming.continued_settings(config, checkpoint)
        config = device.settle(with_weights_preprocessing(config, weights))

        dataset = factory.open_data(config)
        training_set, validation_set = _open_data(dataset, config, device)
        schedules = schedules_of(config, len(training_set), device.updates_per_call)
        fingerprints = resuming.fingerprints(
            training_set, validation_set, schedules[0].steps_per_epoch, checkpoint
        )
        if weights and not checkpoint and dataset.held_out:
            warn_of_seen_validation(weights, training_set.classes, training_set.fingerprint())
        model = _build_model(config, training_set.classes, checkpoint, weights)
        if device.only_compiles:
            return compile_run(device, model, config, training_set, validation_set)
        if folder and not claimed:
            stack.enter_context(folder.claimed(resume=False))

        step, state = (checkpoint["step"], checkpoint["training"]) if checkpoint else (0, {})
        run_id = state.get("run_id") or uuid.uuid4().hex[:12]
        _introduce(config, device, model, training_set, validation_set, schedules, step)
        record = BlankRecord()
        if folder:
            epochs = sum(schedule.epochs for schedule in schedules)
            record = Record(folder, config, run_id, step, schedules[-1].end, epochs)
            stack.callback(record.close)
        stop = stack.enter_context(StopRequest())
        parts = config, model, device, training_set, validation_set, fingerprints
        trainer = Trainer(*parts, run_id, record, stop, step, state)
        del checkpoint, state
        if _run_phases(trainer, schedules):
            if validation_set is not None and trainer.scores is None:
                trainer.validate()
            return _conclude(trainer, record) if isinstance(record, Record) else None
        signal_number = max(cluster.gather(stop.signal_number))
    raise Stopped(
        f"Stopped and saved at step {trainer.step:,}. To carry on:\n"
        f"  {resuming.resume_command(config)}",
        signal_number,
    )


def _with_absolute_paths(config: Config) -> Config:
    """So that the run's checkpoints and config.yaml work from any folder."""
    paths: dict[str, Any] = {n: getattr(config, n) for n in ("data_path", "weights", "run_dir")}
    local = {name: path for name, path in paths.items() if path and ":" not in path.split("/")[0]}
    if model_file(config.model):
        local["model"] = config.model
    return replace(config, **{name: os.path.abspath(path) for name, path in local.items()})


def _open_data(
    dataset: factory.Dataset, config: Config, device: Device
) -> tuple[Source, Source | None]:
    training_set = dataset.split("train")
    if config.data not in SYNTHETIC_DATA:
        _require_classes(training_set, Path(config.run_dir or ""))
    for phase in phases_of(config):
        require_one_update(phase.config, training_set, device.updates_per_call)
    if config.validation_mode == "none":
        return training_set, None
    if "validation" not in dataset.splits:
        log.warning(
            f"{training_set.path} has no validation split, so this run is not scored. "
            "--holdout 0.1 would keep a tenth of it for that."
        )
        return training_set, None
    validation_set = dataset.split("validation")
    return training_set, under_classes(validation_set, training_set.classes)


def _require_classes(source: Source, run_dir: Path) -> None:
    if source.labels.min() == source.labels.max():
        raise DatasetError(
            f"{source.path} has only the class '{source.classes[source.labels[0]]}', so there is "
            "nothing to learn. Give the folder that holds a folder of images for each class."
        )
    if source.class_folders and source.class_folders.resolve() in run_dir.resolve().parents:
        raise SettingsError(
            f"The run's folder {run_dir} would be read as a class of {source.path}. "
            "Launch from another folder, or give a --run-dir outside the dataset."
        )


def _build_model(
    config: Config,
    classes: Sequence[str],
    checkpoint: Mapping[str, Any] | None,
    weights: WeightsFile | None,
) -> nn.Module:
    if checkpoint:
        model = restored_model(config, checkpoint, f"The checkpoint in {config.run_dir}")
    else:
        model = starting_model(config, classes, weights)
    # A misspelt place should fail now, and not when its phase begins.
    kept_modules(model, config.recompute_mode, config.recompute_checkpoints)
    if config.fine_tune_first_trainable_layer:
        find_modules(
            model, config.fine_tune_first_trainable_layer, "fine_tune_first_trainable_layer"
        )
    return model


def _introduce(
    config: Config,
    device: Device,
    model: nn.Module,
    training_set: Source,
    validation_set: Source | None,
    schedules: Sequence[Schedule],
    step: int,
) -> None:
    size = sum(parameter.numel() for parameter in model.parameters())
    held = f"; {len(validation_set):,} for validation" if validation_set is not None else ""
    plan = make_plan(
        schedules[0].phase.config.spec(PreprocessingSpec), True, training_set.applied_steps
    )
    rows = {
        "Data": f"{training_set}{held}",
        "Input": f"{plan.transform} ({native.describe()})",
        "Model": f"{config.model}, {size:,} parameters",
        "Device": f"{device.name}, {device.cluster.name}",
        "Length": ", then ".join(
            f"{s.steps:,} updates of {s.phase.config.global_batch_size:,} images" for s in schedules
        ),
        "Folder": f"{config.run_dir}" + (f", resuming at step {step:,}" if step else ""),
    }
    log.info("\n".join(f"{title:<8}{text}" for title, text in rows.items()))


def _run_phases(trainer: Trainer, schedules: Sequence[Schedule]) -> bool:
    try:
        pending = (schedule for schedule in schedules if trainer.step < schedule.end)
        return all(map(trainer.run_phase, pending)) or trainer.step == schedules[-1].end
    except Diverged as error:
        last = RunFolder(Path(trainer.config.run_dir or "")).last
        saved = f"{last} is the last good checkpoint." if last.exists() else "Nothing was saved."
        raise HeadraceError(f"{error} {saved} Try a lower lr or a longer warm-up.") from None


def _conclude(trainer: Trainer, record: Record) -> dict[str, Any]:
    summary = {
        "steps": trainer.step,
        "validation": trainer.scores and trainer.scores.summary(),
        "best": record.best,
    }
    record.folder.write("summary.json", json.dumps(summary, indent=1) + "\n")
    try:
        from headrace.train.report import render_report

        metrics = record.folder.metrics()
        page = render_report(trainer.config, metrics, trainer.scores, trainer.validation_set)
        record.folder.write("report.html", page)
    except Exception as error:  # the weights are safe, and matter more
        log.warning(f"The report could not be written: {first_line(error)}.")
    return {**summary, "run_dir": trainer.config.run_dir}
