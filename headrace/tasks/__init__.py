"""What labels mean. Each task is a module here, and a line of `TASKS` in config/tasks.py."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from headrace.datasets.sources.base import Source
from headrace.tasks.base import Task


def task_for(training_set: Source) -> Task:
    return _kind(training_set.task).of(training_set)


def stored_task(content: Mapping[str, Any]) -> Task:
    """That of a checkpoint or of an export's manifest."""
    name = content.get("task", "multilabel" if content.get("multi_label") else "classification")
    return _kind(name)(list(content["classes"]), **content.get("label_statistics", {}))


def _kind(name: str) -> type[Task]:
    return getattr(importlib.import_module(f"headrace.tasks.{name}"), name.capitalize())
