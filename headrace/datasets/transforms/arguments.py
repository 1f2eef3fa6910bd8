"""Checks on what a user passes to a step or a pipeline. Each error names the argument."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from headrace.config.sections.preprocessing import ImageSize
from headrace.errors import SettingsError

LARGEST_SIZE = 16384


def as_size(name: str, size: Any) -> ImageSize:
    is_pair = isinstance(size, (tuple, list)) and len(size) == 2
    sides = size if is_pair else [size]
    if not all(isinstance(side, Integral) and 1 <= int(side) <= LARGEST_SIZE for side in sides):
        raise SettingsError(
            f"{name} must be a whole number of pixels, such as 224, or (height, width), "
            f"not {size!r}."
        )
    return (int(size[0]), int(size[1])) if is_pair else int(size)


def require_choice(name: str, given: Any, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise SettingsError(f"{name} is {' or '.join(choices)}, not '{given}'.")


def require_whole(name: str, given: Any, most: int) -> None:
    if not isinstance(given, Integral) or not 0 <= int(given) <= most:
        raise SettingsError(f"{name} must be a whole number from 0 to {most}, not {given!r}.")


def require_numbers(name: str, given: Any, count: int, most: float) -> None:
    values = given if count > 1 else [given]
    counted = isinstance(values, (Sequence, np.ndarray)) and len(values) == count
    if not counted or not all(
        isinstance(each, Real) and 0 <= float(each) <= most for each in values
    ):
        wanted = f"{count} numbers" if count > 1 else "a number"
        raise SettingsError(f"{name} must be {wanted} from 0 to {most}, not {given!r}.")


def as_interval(name: str, given: Any, most: float) -> tuple[float, float]:
    require_numbers(name, given, 2, most)
    if not 0 < given[0] <= given[1]:
        raise SettingsError(
            f"{name} must be two rising numbers above 0, such as (0.4, 1), not {given!r}."
        )
    return given[0], given[1]
