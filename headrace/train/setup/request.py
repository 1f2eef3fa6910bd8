"""What a caller asks of a run."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from headrace.config.settings import Config

if TYPE_CHECKING:
    from torch import nn

    from headrace.models.weights import WeightsFile
    from headrace.objectives.base import Objective
    from headrace.train.callbacks.base import Callback


@dataclass(frozen=True)
class Overrides:
    """What the caller brings, in place of what the settings would make."""

    model: nn.Module | None = None
    train_set: Any = None
    validation_set: Any = None
    loss: Callable[..., Any] | None = None
    objective: Objective | None = None
    pipeline: Callable[[Any], Any] | None = None
    callbacks: Sequence[Callback] = ()

    @property
    def has_loss(self) -> bool:
        return self.loss is not None or self.objective is not None

    def given(self) -> list[str]:
        """Those that shape the updates, and that no setting or fingerprint records."""
        names = ("model", "loss", "objective", "pipeline")
        return [name for name in names if getattr(self, name) is not None]

    def named_callbacks(self) -> dict[str, Callback]:
        """Under names that do not change when a callback of another class is added."""
        kinds = [type(callback).__qualname__ for callback in self.callbacks]
        names = (f"{kind} {kinds[:i].count(kind) + 1}" for i, kind in enumerate(kinds))
        return dict(zip(names, self.callbacks))


@dataclass(frozen=True)
class Request:
    config: Config
    name: str = "run"
    """Of the run's folder, unless `run_dir` gives one."""
    resume: bool = False
    stated: Collection[str] = ()
    """The settings that the user gave, as opposed to a shipped recipe or a default."""
    weights: WeightsFile | None = None
    """The starting weights, if they have been read already."""
    began: float = field(default_factory=time.perf_counter)
    """When it was asked for, which is where `time_limit` counts from."""
