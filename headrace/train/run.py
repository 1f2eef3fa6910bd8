"""One launch of a run, from its folder to its summary."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.backends import open_backend
from headrace.config.recipes import to_yaml
from headrace.config.sections.run import RunSpec
from headrace.errors import HeadraceError
from headrace.train.callbacks.base import Callback, State
from headrace.train.callbacks.early_stopping import EarlyStopping
from headrace.train.callbacks.loggers import Loggers
from headrace.train.callbacks.progress import Progress
from headrace.train.callbacks.report import Report
from headrace.train.claiming import Claim
from headrace.train.compiling import compile_run
from headrace.train.conclusion import Conclusion
from headrace.train.evaluation import EvaluationStopped
from headrace.train.introduction import introduce
from headrace.train.job import Job
from headrace.train.loop import Trainer
from headrace.train.meter import Diverged
from headrace.train.preparing import prepare
from headrace.train.probing import run_probe
from headrace.train.record import Record
from headrace.train.request import Parts, Request
from headrace.train.scores import describe_score
from headrace.train.signals import StopRequest


@dataclass(frozen=True)
class Run:
    """What `fit` returns, the same on every process."""

    path: Path
    summary: dict[str, Any]
    """summary.json. A run that has been stopped has none yet, and gives `steps` and `stopped`."""
    metrics: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics.jsonl."""

    def __repr__(self) -> str:
        score = self.summary.get("best")
        result = f", validation {describe_score(score)}" if score else ""
        state = "stopped after" if self.summary.get("stopped") else "of"
        return f"<Run {state} {self.summary.get('steps', 0):,} updates in {self.path}{result}>"


def train(request: Request, parts: Parts) -> tuple[Run, int]:
    """Also returns the signal that stopped the run, or 0."""
    with contextlib.ExitStack() as stack:
        device, cluster = stack.enter_context(open_backend(request.config))
        claim = stack.enter_context(Claim(request, cluster))
        config = replace(request.config, run_dir=claim.name)
        checkpoint = claim.latest_checkpoint()
        job = prepare(replace(request, config=config), parts, device, checkpoint)
        if device.only_compiles:
            return Run(claim.path, compile_run(job)), 0
        job.config = replace(job.config, run_dir=claim.take())

        saved_step = checkpoint["step"] if checkpoint else None
        resumed = checkpoint["training"] if checkpoint else {}
        state = _state(job, claim.path.absolute(), checkpoint)
        del checkpoint
        introduce(job, saved_step)
        if job.config.linear_probe and saved_step is None:
            resumed = {"line": run_probe(job)}
        record = Record(claim.folder, cluster, job.config.spec(RunSpec), saved_step)
        conclusion = Conclusion(job, record)
        stop = stack.enter_context(StopRequest())
        callbacks = _start_callbacks(stack, conclusion, state, resumed)
        trainer = Trainer(job, record, state, callbacks, stop, resumed)
        del resumed
        summary = _train_and_conclude(trainer, conclusion)
        if not summary:
            stopped = {"steps": state.step, "stopped": True, "best": record.best.summary()}
            number = max(cluster.gather(stop.signal_number))
            return Run(state.path, stopped, record.metrics()), number
        for callback in callbacks:
            callback.on_finish(state, summary)
        return Run(state.path, summary, list(conclusion.metrics)), 0


def _state(job: Job, path: Path, checkpoint: Mapping[str, Any] | None) -> State:
    steps, epochs = job.schedules[-1].end, sum(schedule.epochs for schedule in job.schedules)
    done = (checkpoint["step"], checkpoint["epoch"]) if checkpoint else ()
    return State(job.model, path, job.device.cluster.rank, steps, epochs, *done)


def _start_callbacks(
    stack: contextlib.ExitStack, conclusion: Conclusion, state: State, resumed: Mapping[str, Any]
) -> list[Callback]:
    job, record = conclusion.job, conclusion.record
    callbacks: list[Callback] = []
    if record.folder:
        logged_step = state.step - (not resumed or bool(resumed.get("line")))
        record.folder.begin(to_yaml(job.stored_config), logged_step)
        loggers = Loggers(job.stored_config.as_dict(), job.run_id, logged_step)
        callbacks += [Progress(), loggers, Report(record.folder, conclusion)]
    if job.config.early_stopping:
        callbacks.append(EarlyStopping(record.best, job.config.early_stopping))
    for name, callback in job.parts.named_callbacks().items():
        if name in resumed.get("callbacks", ()):
            callback.load_state_dict(resumed["callbacks"][name])
        callbacks.append(callback)
    for callback in callbacks:
        callback.on_start(state)
        stack.callback(callback.on_end, state)
    return callbacks


def _train_and_conclude(trainer: Trainer, conclusion: Conclusion) -> dict[str, Any] | None:
    """None if the run was stopped first."""
    try:
        if trainer.run():
            return conclusion.reach(trainer.state.step, trainer.scores, trainer.is_interrupted)
    except EvaluationStopped:
        pass
    except Diverged as error:
        last = trainer.state.path / "checkpoints" / "last.pt"
        saved = f"{last} is the last good checkpoint." if last.exists() else "Nothing was saved."
        raise HeadraceError(f"{error} {saved} Try a lower lr or a longer warm-up.") from None
    return None
