"""How a model's probabilities become answers."""

from dataclasses import dataclass

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class PredictionSpec:
    threshold: float = setting(
        0.5,
        "probability from which a multi-label model gives a class",
        above=0,
        below=1,
        free=True,
    )
