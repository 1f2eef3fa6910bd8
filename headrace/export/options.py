"""What a user may choose about an export, and what must be installed for one."""

from __future__ import annotations

import importlib.util
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

from headrace.errors import HeadraceError, SettingsError
from headrace.export.runtimes import select
from headrace.extras import install_command

PerOutput = Union[float, "Sequence[float]", "Mapping[str, float]"]
"""One number for all of a model's outputs, or one for each, in order or by name."""


@dataclass(frozen=True)
class Options:
    metric_drop: PerOutput = 0.01
    tolerance: PerOutput = 1e-3
    candidates: str | Sequence[str] | None = None
    batch_sizes: Sequence[int] = (1, 8)
    """Each is timed, and the first decides which candidate is the fastest."""
    samples: int = 1000
    time_limit: float = 600.0
    measure_time: float = 3.0
    threads: int | None = None

    def __post_init__(self) -> None:
        select(self.candidates)
        if not all(_is_within(drop, 0, 1) for drop in _values(self.metric_drop)):
            raise SettingsError(
                f"metric_drop is a fraction from 0 to below 1, not {self.metric_drop!r}. "
                "For one point of accuracy, give 0.01."
            )
        if not all(_is_within(tolerance, 0) for tolerance in _values(self.tolerance)):
            raise SettingsError(f"tolerance must be a number from 0 up, not {self.tolerance!r}.")
        sizes = self.batch_sizes
        if not isinstance(sizes, Sequence) or not sizes or not all(map(_is_count, sizes)):
            raise SettingsError(f"batch_sizes must be a list such as [1, 8], not {sizes!r}.")
        for name, count in (("samples", self.samples), ("threads", self.threads)):
            if not _is_count(count) and (name, count) != ("threads", None):
                raise SettingsError(f"{name} must be a whole number of at least 1, not {count!r}.")
        for name, seconds in (("time_limit", self.time_limit), ("measure_time", self.measure_time)):
            if not seconds or not _is_within(seconds, 0):
                raise SettingsError(f"{name} must be a number of seconds above 0, not {seconds!r}.")


def for_each_output(setting: str, given: PerOutput, names: Sequence[str]) -> list[float]:
    if isinstance(given, Mapping):
        keys = [name if name in given else name.rpartition(".")[2] for name in names]  # 0.boxes
        if set(given) == set(keys):
            return [given[key] for key in keys]
    elif not isinstance(given, Sequence):
        return [given] * len(names)
    elif len(given) == len(names):
        return list(given)
    raise SettingsError(
        f"{setting} is {given!r}, but the model's outputs are {', '.join(names)}. "
        "Give one number, or one for each output."
    )


def require_extra() -> None:
    needed = ("onnx", "onnxruntime", "onnxscript")
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    if missing:
        where = " under Python 3.10 or later" if sys.version_info < (3, 10) else ""
        raise HeadraceError(
            f"Exporting needs {', '.join(missing)}. Run `{install_command('export')}`{where}."
        )


def _values(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _is_within(value: Any, least: float, below: float = math.inf) -> bool:
    return isinstance(value, numbers.Real) and least <= float(value) < below


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value >= 1
