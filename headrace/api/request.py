"""From a recipe, settings and `resume` to the request for a run. This needs no torch."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Union

from headrace.api.settings import combine_with_weights
from headrace.config.recipes import layers_of, stated_in
from headrace.config.sections.pixels import DECODING_SETTINGS
from headrace.config.settings import FIELDS, Config
from headrace.config.values import parse_settings
from headrace.errors import SettingsError
from headrace.train.setup.request import Request
from headrace.urls import is_url

Recipe = Union[str, "os.PathLike[str]", Config, None]


def request_for(
    recipe: Recipe,
    config_file: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    resume: bool,
    has_data: bool = False,
) -> Request:
    """`has_data` says that the caller brings a training set."""
    began, settings = time.perf_counter(), parse_settings(settings)
    if isinstance(recipe, Config):
        layers = layers_of(None, config_file, settings)
        config, weights = combine_with_weights(layers, vars(recipe))
        unset = {*DECODING_SETTINGS} - {*config.non_default_pixels, *stated_in(layers)}
        stated = {*FIELDS} - {"auto_settings", *config.auto_settings, *unset}
        return Request(config, _name_of(None, config.model), resume, stated, weights, began)
    run_dir = settings.get("run_dir")
    own = Path(recipe or Path(run_dir or "", "config.yaml"))
    is_a_runs = own.name == "config.yaml" and own.is_file() and _is_begun(own.parent)
    if resume and is_a_runs and not config_file:
        # The run may have been moved or copied since it wrote its own folder's name.
        recipe, settings = own, {**settings, "run_dir": run_dir or str(own.parent)}
    layers = layers_of(recipe, config_file, settings)
    config, weights = combine_with_weights(layers)
    has_data = has_data or config.data != "auto" or bool(config.data_path)
    if (
        resume
        and run_dir
        and not (has_data or is_url(run_dir))
        and not any(Path(run_dir).glob("checkpoints/*.pt"))
    ):
        raise SettingsError(_nothing_to_resume(Path(run_dir)))
    name = _name_of(recipe, config.model)
    return Request(config, name, resume, stated_in(layers), weights, began)


def _is_begun(folder: Path) -> bool:
    return (folder / "metrics.jsonl").exists()


def _nothing_to_resume(folder: Path) -> str:
    if _is_begun(folder):
        return (
            f"The run in {folder} was killed before it had stored its settings, so nothing is "
            "lost. Give the command that began it again."
        )
    return (
        f"{folder} holds no run to resume. Check the path, or give a --data-path to start one "
        "there."
    )


def _name_of(recipe: str | os.PathLike[str] | None, model: str) -> str:
    return Path(recipe or model.replace(":", "-")).stem
