"""Making sure that a resumed run is the run that was started."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.config.launch import detect_launch
from headrace.config.model_names import timm_name
from headrace.config.recipes import from_stored
from headrace.config.settings import FIELDS, PREPROCESSING_SETTINGS, Config
from headrace.errors import SettingsError


def continued_settings(config: Config, checkpoint: Mapping[str, Any]) -> Config:
    """`config`, with what the first launch decided for itself."""
    first = from_stored(checkpoint["settings"])
    decided = [n for n in (*PREPROCESSING_SETTINGS, "replicas") if getattr(config, n) is None]
    config = replace(config, **{name: getattr(first, name) for name in decided})
    if timm_name(config.model) == timm_name(first.model):
        config = replace(config, model=first.model)
    changes = [
        f"{name} was {getattr(first, name)} and is now {getattr(config, name)}"
        for name, field in FIELDS.items()
        if not field.metadata.get("free") and getattr(first, name) != getattr(config, name)
    ]
    if changes:
        raise SettingsError(
            f"Cannot resume {config.run_dir} with other settings: {'; '.join(changes)}. "
            "Restore them, or start a new run in another --run-dir."
        )
    return config


def require_same_dataset(now: Mapping[str, Any], checkpoint: Mapping[str, Any], path: str) -> None:
    then = checkpoint["dataset"]
    for what in then:
        if then[what] != now[what]:
            counted = isinstance(now[what], int)
            figures = f" ({then[what]:,} then, {now[what]:,} now)" if counted else ""
            raise SettingsError(
                f"Cannot resume on {path}: the dataset differs from the run's in its {what}"
                f"{figures}. Give the original as --data-path, or start a new run."
            )


def resume_command(config: Config) -> str:
    launch = detect_launch()
    command = f"headrace train --config {shlex.quote(f'{config.run_dir}/config.yaml')} --resume"
    if launch.launcher == "torchrun" and launch.local_size == launch.size:
        return f"torchrun --standalone --nproc-per-node {launch.size} -m {command}"
    return command if launch.size == 1 else f"{command}  (under {launch.launcher}, as before)"
