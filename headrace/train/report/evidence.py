"""What a report is made from."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.datasets.sources.base import Source
from headrace.models.checkpoint import Trained
from headrace.models.labels import readable_names
from headrace.train.scores import Scores


class Split(NamedTuple):
    name: str
    source: Source
    scores: Scores
    summary: dict[str, Any]


@dataclass(frozen=True)
class Evidence:
    trained: Trained
    """The weights that `predict` will use. Every score here is theirs."""
    validation: tuple[Source, Scores] | None = None
    test: tuple[Source, Scores] | None = None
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
    """Those of its images whose labels look wrong, as summary.json lists them."""
    models: Mapping[str, Trained] = field(default_factory=dict)
    """By title, models to score and time side by side. `trained` may be among them."""

    @functools.cached_property
    def names(self) -> list[str]:
        return readable_names(self.trained.classes)

    @functools.cached_property
    def splits(self) -> list[Split]:
        """Those that were scored. The first is the one whose mistakes are studied."""
        found: list[Split] = []
        for name, scored in (("validation", self.validation), ("test", self.test)):
            if scored and not (found and scored[0] is found[0].source):
                title = "training" if scored[0] is self.training_set else name
                found.append(Split(title, *scored, scored[1].summary()))
        return found
