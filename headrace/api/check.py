"""Checking a dataset, from Python or for `headrace check`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from headrace.api.outputs import require_room, write_page
from headrace.api.settings import load_config
from headrace.config.phases import with_preprocessing
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.factory import data_spec
from headrace.datasets.tools.checking import Checked, check_dataset
from headrace.datasets.transforms.presets import make_pipeline
from headrace.storage import without_secrets


def check(
    path: str | os.PathLike[str],
    *,
    audit: bool = True,
    strict: bool = False,
    report: str | os.PathLike[str] | None = None,
    recipe: str | None = None,
    workers: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Decode every image, and return what `headrace check --json` prints.

    Any data setting is a keyword. `strict` counts the audit's findings among the `problems`.
    `report` names a page to write, which previews the augmentation of `recipe`.
    """
    return checked(path, settings, audit, strict, report, recipe, workers).as_dict()


def checked(
    path: str | os.PathLike[str],
    settings: dict[str, Any],
    audit: bool,
    strict: bool,
    report: str | os.PathLike[str] | None,
    recipe: str | None,
    workers: int | None,
) -> Checked:
    preprocessing = _preprocessing(recipe)
    if report:
        require_room(report)
    found = check_dataset(data_spec(path, settings), workers, audit)
    if report:
        from headrace.reports.audit import render

        page = render(
            found, without_secrets(os.fspath(path)), make_pipeline(preprocessing, augment=True)
        )
        write_page(report, page)
    if strict:
        found.problems += [finding.message for finding in found.findings]
    return found


def _preprocessing(recipe: str | None) -> PreprocessingSpec:
    config = load_config(recipe or "finetune")
    mode = "squash" if "resize_mode" in config.auto_settings else config.resize_mode
    return with_preprocessing(replace(config, resize_mode=mode, eight_bit_io=True)).spec(
        PreprocessingSpec
    )
