"""Checking a dataset, from Python or for `headrace check`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.api.outputs import require_room, write_page
from headrace.api.settings import load_config
from headrace.config.phases import with_preprocessing
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.values import parse_settings
from headrace.datasets.factory import data_spec
from headrace.datasets.sources.tables.reading import FINDINGS_SUFFIX
from headrace.datasets.tools.checking import Checked, check_dataset
from headrace.datasets.transforms.presets import make_pipeline
from headrace.files import user_path
from headrace.storage import without_secrets


def check(
    path: str | os.PathLike[str],
    *,
    audit: bool = True,
    strict: bool = False,
    report: str | os.PathLike[str] | None = None,
    recipe: str | None = None,
    workers: int | None = None,
    seek_points: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Decode every image, and return what `headrace check --json` prints.

    Any data setting is a keyword. `strict` counts the audit's findings among the `problems`.
    `report` names a page to write, which previews the augmentation of `recipe`. Beside
    NAME.html, NAME.findings.csv lists every image at fault. `seek_points` also stores those, so
    that a first epoch loads as fast as later ones.
    """
    return checked(path, settings, audit, strict, report, recipe, workers, seek_points).as_dict()


def checked(
    path: str | os.PathLike[str],
    settings: dict[str, Any],
    audit: bool,
    strict: bool,
    report: str | os.PathLike[str] | None,
    recipe: str | None,
    workers: int | None,
    seek_points: bool,
) -> Checked:
    recipe = os.fspath(recipe or "finetune")
    preprocessing = _preprocessing(recipe)
    spec, listing = data_spec(path, settings), _listing_for(report) if report else None
    for file in filter(None, (report, listing)):
        require_room(file)
    found = check_dataset(spec, workers, audit, seek_points)
    if report:
        from headrace.reports.audit import findings_csv, render

        stated = {name: _shown(name, value) for name, value in parse_settings(settings).items()}
        where, name = _shown("data_path", os.fspath(path)), listing.name if listing else ""
        pipeline = make_pipeline(preprocessing, augment=True)
        write_page(report, render(found, where, stated, recipe, pipeline, name))
        if listing and (found.problems or found.findings or listing.exists()):
            write_page(listing, findings_csv(found))
    if strict:
        found.problems += [finding.message for finding in found.findings]
    return found


def _listing_for(report: str | os.PathLike[str]) -> Path | None:
    """The CSV beside the page. A page that goes to a pipe or a device has none."""
    page = user_path(report)
    is_stream = page.exists() and not page.is_file()
    return None if is_stream else page.resolve().with_suffix(FINDINGS_SUFFIX)


def _shown(name: str, value: Any) -> Any:
    """A setting as a command on the page has it, which may be run from any folder."""
    if name in ("data_path", "labels") and value and os.path.exists(user_path(value)):
        return os.path.abspath(user_path(value))
    return without_secrets(value) if isinstance(value, str) else value


def _preprocessing(recipe: str) -> PreprocessingSpec:
    config = load_config(recipe)
    mode = "squash" if "resize_mode" in config.auto_settings else config.resize_mode
    return with_preprocessing(replace(config, resize_mode=mode, eight_bit_io=True)).spec(
        PreprocessingSpec
    )
