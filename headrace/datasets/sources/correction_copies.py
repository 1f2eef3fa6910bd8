"""A run folder's copies of the corrections that the run, and those it continued, were given.

They stand in for the tables themselves, which may since have been edited or moved.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.config.settings import Config
from headrace.datasets.sources.corrections import RUN_COPY, Corrections
from headrace.errors import DatasetError


def copies(config: Config, own: Corrections | None) -> Iterator[tuple[str, str]]:
    """The name and the text of each."""
    if own:
        yield RUN_COPY, own.as_csv()
    for name, link in _earlier(json.loads(config.earlier_data or "null")).items():
        keys = "corrections", "data_path", "encoding"
        reading: dict[str, Any] = {key: link.get(key) for key in keys}
        with contextlib.suppress(DatasetError):  # it has gone, along with its data
            yield name, Corrections(replace(config.spec(DataSpec), **reading)).as_csv()


def with_copies(config: Config, folder: Path) -> Config:
    config, own = with_earlier_copies(config, folder), folder / RUN_COPY
    return replace(config, corrections=str(own)) if config.corrections and own.is_file() else config


def with_earlier_copies(config: Config, folder: Path) -> Config:
    links = json.loads(config.earlier_data or "null")
    for name, link in _earlier(links).items():
        if (folder / name).is_file():
            link["corrections"] = str(folder.absolute() / name)
    return replace(config, earlier_data=links and json.dumps(links, ensure_ascii=False))


def _earlier(link: dict[str, Any] | None, depth: int = 1) -> dict[str, dict[str, Any]]:
    """The links of `earlier_data` that have corrections, by the name of their copy."""
    if not link:
        return {}
    own = {f"earlier-corrections-{depth}.csv": link} if link.get("corrections") else {}
    return {**own, **_earlier(link["earlier"], depth + 1)}
