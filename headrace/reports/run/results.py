"""What a report is made from."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.datasets.sources.base import Source
from headrace.evaluation.calibration import Calibration
from headrace.evaluation.trained import Trained
from headrace.tasks.base import Scores


class Split(NamedTuple):
    name: str
    source: Source
    scores: Scores
    summary: dict[str, Any]


@dataclass(frozen=True)
class Results:
    trained: Trained
    """The weights that `predict` will use. Every score here is theirs."""
    scored: Mapping[str, tuple[Source, Scores]]
    """Under `validation` and `test`. The first is the one whose mistakes are studied."""
    metrics: Sequence[Mapping[str, Any]] = ()
    """The lines of metrics.jsonl."""
    step: int | None = None
    """The update that the weights are from."""
    chose_epoch: bool = False
    """Whether they were picked among others by their score on `validation`."""
    cautions: Sequence[str] = ()
    """Other reasons why the scores on `validation` may be too high."""
    training_set: Source | None = None
    suspects: Sequence[Mapping[str, Any]] = ()
    """Training and validation images whose labels look wrong, as summary.json lists them."""
    models: Mapping[str, Trained] = field(default_factory=dict)
    """By title, models to score and time side by side. `trained` may be among them."""
    stated: Sequence[str] = ()
    """The settings that the user gave, as opposed to a recipe or a default."""
    calibration: Calibration = field(default_factory=Calibration)
    continued: Mapping[str, Any] | None = None
    """As in summary.json."""

    @functools.cached_property
    def splits(self) -> list[Split]:
        return [
            Split(
                "training" if source is self.training_set else name,
                source,
                scores,
                scores.summary(),
            )
            for name, (source, scores) in self.scored.items()
        ]
