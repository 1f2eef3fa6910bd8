"""How a model's probabilities become answers."""

from dataclasses import dataclass

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class PredictionSpec:
    threshold: float = setting(
        0.5, "probability at which a multi-label class is predicted", above=0, below=1, free=True
    )
