"""Making sure that a resumed run is the run that was started."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.config.launch import detect_launch
from headrace.config.model_names import model_file, timm_name
from headrace.config.recipes import from_stored
from headrace.config.settings import FIELDS, PREPROCESSING_SETTINGS, Config
from headrace.datasets.sources.base import Source
from headrace.errors import SettingsError


def continued_settings(config: Config, checkpoint: Mapping[str, Any]) -> Config:
    """`config`, with what the first launch decided for itself."""
    first = from_stored(checkpoint["settings"])
    decided = [n for n in (*PREPROCESSING_SETTINGS, "replicas") if getattr(config, n) is None]
    config = replace(config, **{name: getattr(first, name) for name in decided})
    if timm_name(config.model) == timm_name(first.model):
        config = replace(config, model=first.model)
    if model_file(config.model) and Path(config.model).name == Path(first.model).name:
        first = replace(first, model=config.model)  # the file may have moved
    changes = [
        f"{name} was {getattr(first, name)} and is now {getattr(config, name)}"
        for name, field in sorted(FIELDS.items())
        if not field.metadata.get("free") and getattr(first, name) != getattr(config, name)
    ]
    if changes:
        raise SettingsError(
            f"Cannot resume {config.run_dir} with other settings: {'; '.join(changes)}. "
            "Restore them, or start a new run in another --run-dir."
        )
    return config


def fingerprints(
    training_set: Source,
    validation_set: Source | None,
    updates_per_epoch: int,
    checkpoint: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """What a checkpoint records of its data, checked against the one that is being resumed.

    Validation data counts, since best.pt is chosen by comparing scores across launches.
    """
    now = {
        "dataset": {**training_set.fingerprint(), "updates per epoch": updates_per_epoch},
        "validation_dataset": None if validation_set is None else validation_set.fingerprint(),
    }
    then = {key: (checkpoint or {}).get(key) for key in now}
    for key in now:
        _require_same(key.replace("_", " "), then[key], now[key], training_set.path)
    return {key: now[key] or then[key] for key in now}


def _require_same(name: str, then: Any, now: Any, path: str) -> None:
    for what in then if then and now else ():
        if then[what] != now[what]:
            counted = isinstance(now[what], int)
            figures = f" ({then[what]:,} then, {now[what]:,} now)" if counted else ""
            raise SettingsError(
                f"Cannot resume on {path}: the {name} differs from the run's in its {what}"
                f"{figures}. Give the original as --data-path, or start a new run."
            )


def resume_command(config: Config) -> str:
    launch = detect_launch()
    command = f"headrace train --config {shlex.quote(f'{config.run_dir}/config.yaml')} --resume"
    if launch.launcher == "torchrun" and launch.local_size == launch.size:
        return f"torchrun --standalone --nproc-per-node {launch.size} -m {command}"
    return command if launch.size == 1 else f"{command}  (under {launch.launcher}, as before)"
