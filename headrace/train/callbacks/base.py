"""How code watches a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from headrace.train.checkpoint.state import TrainState


@dataclass
class State:
    """Where a run is."""

    model: nn.Module
    path: Path
    """The run's folder."""
    rank: int
    steps: int
    epochs: int
    _saved: TrainState = field(repr=False)
    stop_requested: bool = False

    @property
    def step(self) -> int:
        """Updates done."""
        return self._saved.step

    @property
    def epoch(self) -> int:
        """That of the latest update, from 1."""
        return self._saved.epoch

    @property
    def finish_requested(self) -> bool:
        return self._saved.finished

    @finish_requested.setter
    def finish_requested(self, value: bool) -> None:
        self._saved.finished = value

    def stop(self) -> None:
        """Save after this update, and return from `fit`. `resume=True` carries on."""
        self.stop_requested = True

    def finish(self) -> None:
        """End the run after this update as if it were the last, with its summary and report."""
        self.finish_requested = True


class Callback:
    """Override any of these. Each process calls them, and `state.rank` says which it is."""

    def on_start(self, state: State) -> None:
        """Before the first update of this launch."""

    def on_step(self, state: State, metrics: Mapping[str, Any]) -> None:
        """After each update, with its `step`, `epoch`, `lr` and `loss`."""

    def on_log(self, state: State, metrics: Mapping[str, Any]) -> None:
        """With each line of metrics.jsonl."""

    def on_epoch(self, state: State, metrics: Mapping[str, Any]) -> None:
        """With the line that ends an epoch. It has `validation` if the epoch was scored."""

    def on_finish(self, state: State, summary: Mapping[str, Any]) -> None:
        """When the run is complete, with what summary.json holds."""

    def on_end(self, state: State) -> None:
        """When this launch ends, for whatever reason."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, to be saved with each checkpoint."""
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """On resume, before `on_start`."""
