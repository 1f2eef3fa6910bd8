"""All that a run needs to carry on, besides its settings and its weights."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class PhaseState:
    """What the parts that last for one phase gave as their `state_dict`."""

    device: Mapping[str, Any] | None = None
    ema: Mapping[str, Any] = field(default_factory=dict)
    average: Mapping[str, Any] = field(default_factory=dict)
    """SWA's."""
    weights: Mapping[str, Any] | None = None
    """The model's own, where the checkpoint holds an average in their stead."""
    losses: list[float] = field(default_factory=list)
    """Since the last line of metrics."""


@dataclass
class TrainState:
    step: int = 0
    """Updates done. The place in the data and in every schedule follows from this."""
    epoch: int = 0
    finished: bool = False
    """Whether a callback has ended the run early."""
    line: dict[str, Any] | None = None
    """The line of metrics that is due at this step, until it has been scored and written."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    overrides: list[str] = field(default_factory=list)
    """The arguments of `fit` that the run began with."""
    stated: list[str] = field(default_factory=list)
    """The settings that the user began it with."""
    cautions: list[str] = field(default_factory=list)
    """Why its validation scores may be too high."""
    suspects: list[dict[str, Any]] = field(default_factory=list)
    """Images whose labels the linear probe doubts, the most doubtful first."""
    probe: Mapping[str, Any] = field(default_factory=dict)
    """The linear probe's out-of-fold outputs and reference features, to calibrate it with."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """What its earlier launches took, as `Stopwatch.read` gives it."""
    length_changes: list[int] = field(default_factory=list)
    """The setting, with those that `time_limit` has made since."""
    continued: Mapping[str, Any] = field(default_factory=dict)
    """The run that it continues: its `classes`, and its score on those `before` any change."""
    objective: Mapping[str, Any] = field(default_factory=dict)
    callbacks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    phase: PhaseState = field(default_factory=PhaseState)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's `step`, `epoch` and `training`."""
        own = dict(vars(self))
        top = {name: own.pop(name) for name in ("step", "epoch")}
        renamed = {"parts": own.pop("overrides"), **vars(own.pop("phase"))}
        return {**top, "training": {**own, **renamed}}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """What an earlier release did not store keeps its default."""
        stored = checkpoint["training"]
        for part in (self, self.phase):
            vars(part).update({f.name: stored[f.name] for f in fields(part) if f.name in stored})
        self.step, self.epoch = checkpoint["step"], checkpoint["epoch"]
        self.overrides = stored.get("parts", [])
