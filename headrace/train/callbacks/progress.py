"""What a person sees of a run: a bar in a terminal or a notebook, and lines that suit a log."""

from __future__ import annotations

import logging
import sys
import time
import warnings
from collections.abc import Mapping
from typing import Any

from headrace.tasks.base import Task
from headrace.train.callbacks.base import Callback, State

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # a notebook without ipywidgets gets a bar of text
    from tqdm.auto import tqdm

log = logging.getLogger(__name__)

QUIET_SECONDS = 30
BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} updates, {remaining} left{postfix}"


class Progress(Callback):
    def __init__(self, task: Task) -> None:
        self._task = task

    def on_start(self, state: State) -> None:
        self._first, self._is_printed = state.step, False
        self._began = self._printed = time.monotonic()
        self._bar = tqdm(
            total=state.steps,
            initial=state.step,
            bar_format=BAR,
            leave=False,
            dynamic_ncols=True,
            disable=state.step == state.steps or (False if "ipykernel" in sys.modules else None),
        )

    def on_step(self, state: State, metrics: Mapping[str, Any]) -> None:
        self._bar.set_description_str(_title(state), refresh=False)
        self._bar.total = state.steps
        self._bar.update(state.step - self._bar.n)

    def on_log(self, state: State, metrics: Mapping[str, Any]) -> None:
        if not state.step:
            if "validation" in metrics and state.steps:
                log.info(
                    f"Before any update: validation {self._task.describe(metrics['validation'])}"
                )
            return
        self._bar.set_postfix_str(_loss_and_speed(metrics), refresh=False)
        self._is_printed = (
            bool(self._bar.disable) and time.monotonic() - self._printed > QUIET_SECONDS
        )
        if self._is_printed:
            self._print(state, metrics)

    def on_epoch(self, state: State, metrics: Mapping[str, Any]) -> None:
        if not self._is_printed:
            self._print(state, metrics)

    def on_finish(self, state: State, summary: Mapping[str, Any]) -> None:
        self._bar.close()

    def on_end(self, state: State) -> None:
        self._bar.close()

    def _print(self, state: State, line: Mapping[str, Any]) -> None:
        self._printed = time.monotonic()
        parts = [f"{_title(state)}, step {state.step:,}: {_loss_and_speed(line)}"]
        if "validation" in line:
            parts.append(f"validation {self._task.describe(line['validation'])}")
        if self._first < state.step < state.steps:
            pace = (self._printed - self._began) / (state.step - self._first)
            parts.append(f"{tqdm.format_interval(pace * (state.steps - state.step))} left")
        log.info(", ".join(parts))


def _title(state: State) -> str:
    return f"Epoch {state.epoch}/{state.epochs}"


def _loss_and_speed(line: Mapping[str, Any]) -> str:
    return f"loss {line['loss']:.3f}, {line['images_per_second']:,.0f} images/s"
