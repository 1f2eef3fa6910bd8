"""Datasets as random-access tables, whatever their format."""

from __future__ import annotations

import logging
from typing import Any

UNFINISHED_MARKER = "UNFINISHED_PACK"


def open_dataset(*arguments: Any, **settings: Any) -> Any:
    """Moved to `factory`."""
    from headrace.datasets import factory

    return factory.open_dataset(*arguments, **settings)


def find_splits(path: Any) -> list[str]:
    """Superseded by `factory.Dataset.splits`."""
    from headrace.datasets import factory

    return [s for s in factory.Dataset(factory.data_spec(path, {})).splits if s != "test"]


def warn_of_unread_split(path: str) -> list[str]:
    """For commands that do not yet read a test split."""
    from headrace.datasets import factory

    dataset = factory.Dataset(factory.data_spec(path, {}))
    if "test" not in dataset.splits or dataset.test_is_validation:
        return []
    note = f"The test split of {path} is left out. To read it, give a folder with it alone."
    logging.getLogger(__name__).warning(note)
    return [note]
