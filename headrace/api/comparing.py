"""Runs side by side: their best weights' scores, and the settings in which they differ."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from headrace.config.recipes import from_stored
from headrace.config.settings import FIELDS
from headrace.datasets.sources.fingerprints import differences
from headrace.errors import HeadraceError, first_line
from headrace.models.checkpoint import locate, read_checkpoint
from headrace.tasks import stored_task
from headrace.tasks.base import Task, same_samples

SHOWN_THOUGH_FREE = ("data_path", "weights", "teacher", "unlabeled_path", "device")


def compare(paths: Sequence[str]) -> tuple[dict[str, Any], list[Task]]:
    """What `compare --json` prints, and each run's task."""
    runs, settings, datasets, tasks = zip(*map(_read, paths))
    names = [
        n for n, field in FIELDS.items() if not field.metadata.get("free") or n in SHOWN_THOUGH_FREE
    ]
    differing = [
        name for name in names if any(each[name] != settings[0][name] for each in settings)
    ]
    for run, own in zip(runs, settings):
        run["settings"] = {name: own[name] for name in differing}
    scored = [(run, dataset) for run, dataset in zip(runs, datasets) if run["validation"]]
    warnings = [
        f"{run['run']} was scored on other images or labels than {scored[0][0]['run']}, so their "
        "scores do not compare."
        for run, dataset in scored[1:]
        if differences(scored[0][1], dataset)
        or not same_samples(scored[0][0]["validation"], run["validation"])
    ]
    return {"runs": list(runs), "warnings": warnings}, list(tasks)


def _read(path: str) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], Task]:
    file = locate(path)
    content, summary_file = read_checkpoint(file), file.parent.parent / "summary.json"
    try:
        summary = json.loads(summary_file.read_bytes()) if summary_file.is_file() else {}
    except ValueError as error:
        raise HeadraceError(
            f"{summary_file} is corrupt ({first_line(error)}). Remove it."
        ) from None
    best = summary.get("best") or {}
    is_summarised = best.get("step") == content["step"]
    run = {
        "run": path,
        "step": content["step"],
        "finished": bool(summary),
        "validation": content["validation"],
        "chose_epoch": is_summarised and best.get("chose_epoch", False),
        "test": summary.get("test") if is_summarised else None,
    }
    settings = from_stored(content["settings"]).as_dict()
    return run, settings, content.get("validation_dataset") or {}, stored_task(content)
