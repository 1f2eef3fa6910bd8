"""How long each part of a run takes, from a short trial that leaves nothing behind."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from headrace.config.sections.run import RunSpec
from headrace.datasets.sources.base import Source, image_at
from headrace.errors import CorruptImage
from headrace.evaluation.inference import evaluate
from headrace.evaluation.trained import Trained
from headrace.reports.pages.pictures import data_url
from headrace.train.callbacks.base import Callback, State
from headrace.train.callbacks.signals import StopRequest
from headrace.train.checkpoint.record import Record
from headrace.train.checkpoint.run_folder import RunFolder
from headrace.train.checkpoint.state import TrainState
from headrace.train.meter import Stopwatch
from headrace.train.schedule import Schedule
from headrace.train.setup.training_setup import TrainingSetup
from headrace.train.trainer import Trainer

ENDLESS = 10**9
FEWEST_TIMED = 3


@dataclass(frozen=True)
class Pace:
    """In seconds, at one image size."""

    pixels: int
    update: float
    epoch: float
    """What ending an epoch adds, without validation."""


def pace_at(
    setup: TrainingSetup, schedule: Schedule, epoch: int, seconds: float, path: Path
) -> Pace:
    """The real loop, at that epoch's image size, in a scratch folder below `path`."""
    size, phase = setup.image_size(schedule, epoch), schedule.phase
    steady = replace(phase, config=replace(phase.config, image_size=size, initial_image_size=None))
    endless = replace(schedule, phase=steady, first_step=0, first_epoch=0, steps=ENDLESS)
    trial = replace(setup, state=TrainState(), data=replace(setup.data, validation=None))
    cluster, timer = setup.device.cluster, _Timer(seconds)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_restoring(nn.ModuleList([setup.model, setup.objective])))
        scratch = not cluster.rank and stack.enter_context(tempfile.TemporaryDirectory(dir=path))
        folder = RunFolder(Path(scratch)) if scratch else None
        record = Record(folder, cluster, setup.config.spec(RunSpec), setup.task, None)
        record.best.score = {}  # as in most epochs, no best.pt is written
        view = State(setup.model, path, cluster.rank, ENDLESS, ENDLESS, trial.state)
        stopwatch = Stopwatch(setup.device, 0, {})
        Trainer(trial, record, [timer], view, StopRequest(), stopwatch).run_phase(endless)
        saving = time.perf_counter() - timer.times[-1]
    settled = len(timer.times) // 5
    gaps = np.diff(timer.times)[settled:]
    ends = np.array([endless.ends_epoch(step) for step in timer.steps[settled:-1]])
    if ends.all():
        return Pace(math.prod(size), gaps.mean(), 0.0)
    update = gaps[~ends].mean()
    ending = max(gaps[ends].mean() - update, 0) if ends.any() else saving
    per_call = setup.device.updates_per_call
    return Pace(math.prod(size), update / per_call, ending)


def scoring_time(setup: TrainingSetup, trained: Trained, source: Source, seconds: float) -> float:
    """For each image, from ever more of them until that takes long enough to time."""
    cluster = setup.device.cluster
    count = max(trained.config.micro_batch_size * cluster.size, 1)
    evaluate(setup.device, trained, source.subset(range(min(count, len(source)))))
    while True:
        count, began = min(2 * count, len(source)), time.perf_counter()
        evaluate(setup.device, trained, source.subset(range(count)))
        taken = cluster.broadcast(time.perf_counter() - began)
        if count == len(source) or taken > seconds / 2:
            return taken / count


def picture_time(source: Source) -> float:
    """For each picture in a report, which decodes a whole image."""
    indices, began = range(0, len(source), math.ceil(len(source) / 4)), time.perf_counter()
    for index in indices:
        with contextlib.suppress(CorruptImage):
            data_url(image_at(source, index))
    return (time.perf_counter() - began) / len(indices)


class _Timer(Callback):
    """Its time starts after the first update, which may compile."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.steps: list[int] = []
        self.times: list[float] = []

    def on_step(self, state: State, metrics: Mapping[str, Any]) -> None:
        self.steps.append(state.step)
        self.times.append(time.perf_counter())
        if len(self.times) > FEWEST_TIMED and self.times[-1] - self.times[0] > self._seconds:
            state.stop()


@contextlib.contextmanager
def _restoring(module: nn.Module) -> Iterator[None]:
    values = {key: value.to("cpu", copy=True) for key, value in module.state_dict().items()}
    trainable: Sequence[Any] = [(each, each.requires_grad) for each in module.parameters()]
    yield
    module.load_state_dict(values)
    for parameter, is_trained in trainable:
        parameter.requires_grad_(is_trained)
