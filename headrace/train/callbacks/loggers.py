"""Weights & Biases and TensorBoard. Whatever goes wrong in one of them, the run goes on."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from headrace.errors import first_line
from headrace.train.callbacks.base import Callback, State

log = logging.getLogger(__name__)


class Wandb:
    """A run that the caller has open is logged to, and keeps its config, its steps and its life."""

    _last_opened: Any = None

    def __init__(self, settings: Mapping[str, Any], folder: Path, run_id: str, step: int) -> None:
        import wandb

        project = os.environ.get("WANDB_PROJECT", "headrace")
        if wandb.run is not None and wandb.run is Wandb._last_opened:  # left by a failure
            wandb.run.finish()
        self._is_own = wandb.run is None
        if self._is_own:
            Wandb._last_opened = wandb.init(
                project=project, id=run_id, name=folder.name, dir=str(folder), resume="allow"
            )
        self._run = cast(Any, wandb.run)
        kept = () if self._is_own else self._run.config.keys()
        added = {name: value for name, value in settings.items() if name not in kept}
        self._run.config.update(added, allow_val_change=True)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._is_own:
            self._run.log(dict(values), step=step, commit=True)
        else:  # wandb drops a step that is below the run's latest
            self._run.log({**values, "step": step})

    def close(self) -> None:
        if self._is_own:
            self._run.finish()


class TensorBoard:
    def __init__(self, settings: Mapping[str, Any], folder: Path, run_id: str, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


LOGGERS: dict[str, Any] = {"wandb": Wandb, "tensorboard": TensorBoard}
"""Each is named as its setting and its package are."""


class Loggers(Callback):
    def __init__(self, settings: Mapping[str, Any], run_id: str, logged_step: int) -> None:
        """Whatever an earlier launch logged after `logged_step` is about to be logged again."""
        self._settings, self._run_id, self._step = settings, run_id, logged_step
        self._open: dict[str, Any] = {}

    def on_start(self, state: State) -> None:
        for name, kind in LOGGERS.items():
            if self._settings[name]:
                with self._guarding(name):
                    self._open[name] = kind(self._settings, state.path, self._run_id, self._step)

    def on_log(self, state: State, metrics: Mapping[str, Any]) -> None:
        scores = {f"validation/{k}": value for k, value in metrics.get("validation", {}).items()}
        values = {k: v for k, v in {**metrics, **scores}.items() if isinstance(v, (int, float))}
        step = int(values.pop("step"))
        for name, logger in list(self._open.items()):
            with self._guarding(name):
                logger.write(step, values)

    def on_end(self, state: State) -> None:
        for name, logger in list(self._open.items()):
            with self._guarding(name):
                logger.close()

    @contextlib.contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            cure = f" Run `pip install {name}`." if isinstance(error, ImportError) else ""
            log.warning(f"The run goes on without {name}: {first_line(error)}.{cure}")
