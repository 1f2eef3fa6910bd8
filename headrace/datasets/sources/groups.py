"""Which cells of a `group_column` name one group."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from headrace.hashing import derive


def group_numbers(cells: Iterable[Any], data_version: int) -> dict[Any, int]:
    """p7, P7, p-007 and p7.0 share a number. To join two groups in error only makes the holdout
    coarser, while to divide one leaks it."""
    firsts: dict[Any, Any] = {}
    numbers = {}
    for cell in sorted(set(cells), key=ascii):
        key = _essence(cell) if data_version > 1 and isinstance(cell, str) else None
        numbers[cell] = group_number(firsts.setdefault(key or cell, cell))
    return numbers


def group_number(name: Any) -> int:
    return derive(ascii(name)) >> 1


def _essence(cell: str) -> tuple[str, ...]:
    """Its letters and whole numbers, so that 1-23 is not 12-3."""
    plain = re.sub(r"(?<=\d)[.,]0+\s*$", "", unicodedata.normalize("NFKD", cell).casefold())
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\W_]", plain))
