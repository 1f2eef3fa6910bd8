"""Ending a run whose score has stopped improving."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from headrace.train.callbacks.base import Callback, State
from headrace.train.checkpoint.best import Best

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    def __init__(self, best: Best, patience: int) -> None:
        self._best, self._patience = best, patience

    def on_epoch(self, state: State, metrics: Mapping[str, Any]) -> None:
        waited = state.epoch - self._best.epoch
        if "validation" in metrics and waited >= self._patience and state.step < state.steps:
            metric = self._best.task.key_for(self._best.metric)
            log.info(f"Stopping early: {metric} has not improved since epoch {self._best.epoch}.")
            state.finish()
