"""One launch of a run, from its folder to its summary."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headrace.backends import open_device
from headrace.config.recipes import to_yaml
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.sections.run import RunSpec
from headrace.datasets.sources.correction_copies import copies
from headrace.errors import HeadraceError
from headrace.evaluation.inference import EvaluationStopped, outputs_of
from headrace.tasks.base import Task
from headrace.train.banner import show_banner
from headrace.train.callbacks.base import Callback, State
from headrace.train.callbacks.early_stopping import EarlyStopping
from headrace.train.callbacks.loggers import Loggers
from headrace.train.callbacks.progress import Progress
from headrace.train.callbacks.signals import StopRequest
from headrace.train.checkpoint.record import Record
from headrace.train.checkpoint.run_lock import RunLock
from headrace.train.linear_probe import fit_linear_probe
from headrace.train.meter import Diverged, Stopwatch
from headrace.train.setup.continuing import score_before
from headrace.train.setup.request import Overrides, Request
from headrace.train.setup.training_setup import TrainingSetup, set_up
from headrace.train.summary import summarise
from headrace.train.time_limit import LengthChanges, fit_into_time, warn_if_unused
from headrace.train.trainer import Trainer


@dataclass(frozen=True)
class Run:
    """What `fit` returns, the same on every process."""

    path: Path
    summary: dict[str, Any]
    """summary.json. A run that has been stopped has none yet, and gives `steps` and `stopped`."""
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""
    _task: Task

    def __repr__(self) -> str:
        score = self.summary.get("best")
        result = f", validation {self._task.describe(score)}" if score else ""
        state = "stopped after" if self.summary.get("stopped") else "of"
        return f"<Run {state} {self.summary.get('steps', 0):,} updates in {self.path}{result}>"


def train(request: Request, overrides: Overrides) -> tuple[Run, int]:
    """Also returns the signal that stopped the run, or 0."""
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(open_device(request.config.spec(ExecutionSpec)))
        cluster, named = device.cluster, request.config.run_dir
        lock = stack.enter_context(RunLock(named, request.name, request.resume, cluster))
        checkpoint = lock.latest_checkpoint()
        saved_step = checkpoint["step"] if checkpoint else None
        request = replace(request, config=replace(request.config, run_dir=lock.name))
        setup = set_up(request, overrides, device, checkpoint)
        del checkpoint
        if device.only_compiles:
            return Run(lock.path, {"compiled": _compile(setup)}, [], setup.task), 0
        setup = replace(setup, config=replace(setup.config, run_dir=lock.acquire()))

        show_banner(setup, saved_step)
        warn_if_unused(request.config.time_limit, setup, saved_step)
        earlier, data = setup.config.continue_from, setup.data
        if earlier and data.validation is not None and saved_step is None:
            given = setup.trained, data.train, data.validation
            setup.state.continued = score_before(device, earlier, *given)
        if setup.config.linear_probe and saved_step is None:
            fit_linear_probe(setup)
        deadline = None
        if setup.config.time_limit and setup.schedules[0].steps:
            setup, deadline = fit_into_time(setup, request.began, began - request.began, lock.path)
        record = Record(lock.folder, cluster, setup.config.spec(RunSpec), setup.task, saved_step)
        path, steps = lock.path.absolute(), setup.schedules[-1].end
        epochs = sum(schedule.epochs for schedule in setup.schedules)
        view = State(setup.model, path, cluster.rank, steps, epochs, setup.state)
        stop = stack.enter_context(StopRequest())
        callbacks = [LengthChanges(setup, record.folder, deadline), *_callbacks(setup, record)]
        for callback in callbacks:
            callback.on_start(view)
            stack.callback(callback.on_end, view)

        stopwatch = Stopwatch(device, began, setup.state.seconds)
        ended = _train_to_the_end(Trainer(setup, record, callbacks, view, stop, stopwatch), path)
        if not ended:
            stopped = {"steps": view.step, "stopped": True, "best": record.best.summary()}
            number = max(cluster.gather(stop.signal_number))
            return Run(path, stopped, record.metrics(), setup.task), number
        summary, metrics = ended
        for callback in callbacks:
            callback.on_finish(view, summary)
        return Run(path, summary, metrics, setup.task), 0


def _callbacks(setup: TrainingSetup, record: Record) -> list[Callback]:
    callbacks: list[Callback] = []
    state, settings = setup.state, setup.config.as_dict()
    if record.folder:
        is_unlogged = record.saved_step is None or state.line
        logged_step = state.step - 1 if is_unlogged else state.step
        record.folder.begin(to_yaml(settings), logged_step)
        for name, text in copies(setup.config, setup.data.corrections):
            record.folder.write(name, text)
        callbacks += [Progress(setup.task), Loggers(settings, state.run_id, logged_step)]
    if setup.config.early_stopping:
        callbacks.append(EarlyStopping(record.best, setup.config.early_stopping))
    for name, callback in setup.overrides.named_callbacks().items():
        if name in state.callbacks:
            callback.load_state_dict(state.callbacks[name])
        callbacks.append(callback)
    return callbacks


def _train_to_the_end(
    trainer: Trainer, path: Path
) -> tuple[dict[str, Any], list[dict[str, Any]]] | None:
    """The summary and the metrics, or None if the run was stopped first."""
    try:
        if trainer.run():
            return summarise(
                trainer.setup,
                trainer.record,
                trainer.scores,
                trainer.is_interrupted,
                trainer.stopwatch,
            )
    except EvaluationStopped:
        pass
    except Diverged as error:
        last = path / "checkpoints" / "last.pt"
        saved = f"{last} is the last good checkpoint." if last.exists() else "Nothing was saved."
        raise HeadraceError(f"{error} {saved} Try a lower lr or a longer warm-up.") from None
    return None


def _compile(setup: TrainingSetup) -> list[str]:
    """Build each of the run's programs, to fill the cache and to see that they fit."""
    for schedule in setup.schedules:
        setup.start_phase(schedule, schedule.first_epoch)
        setup.device.finish_phase()
    compiled = [schedule.phase.name for schedule in setup.schedules]
    if setup.data.validation is None:
        return compiled
    list(outputs_of(setup.device, setup.trained, setup.data.validation))
    return [*compiled, "validation"]
