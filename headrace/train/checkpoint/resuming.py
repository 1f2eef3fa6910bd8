"""Making sure that a resumed run is the run that was started."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.config.launch import detect_launch
from headrace.config.model_names import model_file, timm_name
from headrace.config.recipes import from_stored
from headrace.config.sections.schedule import FITTED_SETTINGS
from headrace.config.settings import FIELDS, Config
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.fingerprints import differences, run_fingerprint
from headrace.errors import SettingsError
from headrace.storage import is_url, without_secrets


def continued_settings(
    config: Config, stated: Collection[str], checkpoint: Mapping[str, Any]
) -> Config:
    """The run's own settings wherever the user has stated none, since a recipe or a default may
    have changed. Those that leave the updates alone follow `config`."""
    first = from_stored(checkpoint["settings"])
    fixed = [name for name, field in FIELDS.items() if not field.metadata.get("free")]
    own = [n for n in fixed if n not in stated or getattr(config, n) in (None, "auto")]
    if first.earlier_data:  # config.yaml may name other copies of the same corrections
        own.append("earlier_data")
    if "calibrate" not in stated:
        own.append("calibrate")
    if "weights" not in stated and "pretrained" not in stated:
        own += ["pretrained", "weights"]
    if config.time_limit:
        own += ["time_limit", *FITTED_SETTINGS]
    if config.data == "auto" and not config.data_path:
        own += ["data", "data_path"]
    movable = "teacher", "unlabeled_path", "encoding", "corrections", "continue_from"
    own += [name for name in movable if not getattr(config, name)]
    config = replace(config, **{name: getattr(first, name) for name in own})
    if timm_name(config.model) == timm_name(first.model):
        config = replace(config, model=first.model)
    if model_file(config.model) and Path(config.model).name == Path(first.model).name:
        first = replace(first, model=config.model)  # the file may have moved
    changes = [
        f"{name} was {getattr(first, name)} and is now {getattr(config, name)}"
        for name in sorted(fixed)
        if getattr(first, name) != storable(getattr(config, name))
    ]
    if changes:
        raise SettingsError(
            f"Cannot resume {config.run_dir} with other settings: {'; '.join(changes)}. "
            "Restore them, or start a new run in another --run-dir."
        )
    return config


def storable(value: Any) -> Any:
    return without_secrets(value) if isinstance(value, str) else value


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
        "dataset": {**run_fingerprint(training_set), "updates per epoch": updates_per_epoch},
        "validation_dataset": None if validation_set is None else run_fingerprint(validation_set),
    }
    then = {key: (checkpoint or {}).get(key) for key in now}
    for key in now:
        _require_same(key.replace("_", " "), then[key], now[key], training_set.path)
    return {key: now[key] or then[key] for key in now}


def require_same_overrides(now: Collection[str], then: Collection[str]) -> None:
    for name in sorted({*then} ^ {*now}):
        began = "with" if name in then else "without"
        raise SettingsError(
            f"This run began {began} {name}= in `headrace.fit`. Resume it from Python, with the "
            "arguments that it began with."
        )


def _require_same(name: str, then: Any, now: Any, path: str) -> None:
    for what in differences(then, now) if then and now else ():
        counted = isinstance(now[what], int)
        counts = f" ({then[what]:,} then, {now[what]:,} now)" if counted else ""
        raise SettingsError(
            f"Cannot resume on {path}: the {name} differs from the run's in its {what}"
            f"{counts}. Give the original as --data-path (or --corrections), or start a new run."
        )


def resume_command(run_dir: object) -> str:
    launch = detect_launch()
    command = f"headrace train --config {shlex.quote(f'{run_dir}/config.yaml')} --resume"
    if is_url(run_dir):
        command = f"headrace train --run-dir {shlex.quote(str(run_dir))} --resume"
    if launch.launcher == "torchrun" and launch.local_size == launch.size:
        return f"torchrun --standalone --nproc-per-node {launch.size} -m {command}"
    return command if launch.size == 1 else f"{command}  (under {launch.launcher}, as before)"
