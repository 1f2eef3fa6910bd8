"""How a model's probabilities become answers."""

from dataclasses import dataclass
from typing import Any, Tuple

from headrace.config.sections.data import parse_names
from headrace.config.sections.setting import setting
from headrace.errors import SettingsError


def _parse_classes(given: Any) -> Tuple[str, ...]:
    """A name may hold commas, unless it is the only one."""
    names = parse_names(given if given is None or isinstance(given, str) else list(given))
    names = parse_names(names[0].split(",")) if len(names) == 1 else names
    if len(names) == 1 or len({name.casefold() for name in names}) < len(names):
        raise SettingsError(
            f"classes needs two or more different names to choose between, not {', '.join(names)}."
        )
    return names


@dataclass(frozen=True)
class PredictionSpec:
    threshold: float = setting(
        0.5,
        "probability at which a multi-label class is predicted; if given, none is fitted",
        above=0,
        below=1,
        free=True,
    )
    calibrate: bool = setting(
        True,
        "end a run by fitting a temperature, confidence cuts and a novelty score",
        free=True,
        released=False,
    )
    novelty: bool = setting(
        True, "with calibrate, fit a novelty score too, which takes one more pass", free=True
    )
    classes: Tuple[str, ...] = setting(
        (), "zero-shot class names, for SigLIP or CLIP", parse=_parse_classes
    )
