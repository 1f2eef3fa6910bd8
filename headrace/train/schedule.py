"""The learning rate, the loss scale and the image size, as functions of the step alone."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.config.phases import Phase
from headrace.config.sections.preprocessing import height_width

log = logging.getLogger(__name__)

RESIZING_STAGES = 4


@dataclass(frozen=True)
class Schedule:
    """One phase's part of the run. Steps and epochs count from 0, through the whole run."""

    phase: Phase
    first_step: int
    first_epoch: int
    steps_per_epoch: int
    steps: int
    warmup: int

    @property
    def end(self) -> int:
        return self.first_step + self.steps

    @property
    def epochs(self) -> int:
        return -(-self.steps // self.steps_per_epoch)

    def position(self, step: int) -> tuple[int, int]:
        """The epoch of an update, and the position of its first sample."""
        epoch, update = divmod(step - self.first_step, self.steps_per_epoch)
        return self.first_epoch + epoch, update * self.phase.config.global_batch_size

    def ends_epoch(self, steps_done: int) -> bool:
        return steps_done >= self.end or (steps_done - self.first_step) % self.steps_per_epoch == 0

    def learning_rate(self, step: int) -> float:
        done = step - self.first_step
        ramp = min((done + 1) / self.warmup, 1) if self.warmup else 1
        return self.phase.config.lr * ramp * self._decay(done)

    def stem_learning_rate(self, step: int) -> float:
        """The same schedule, fitted into `stem_epochs`."""
        epochs = self.phase.config.stem_epochs
        steps = min(math.ceil(epochs * self.steps_per_epoch), self.steps) if epochs else self.steps
        return replace(self, steps=steps).learning_rate(step) * (step - self.first_step < steps)

    def loss_scale(self, step: int) -> float:
        c = self.phase.config
        start = c.initial_loss_scaling or c.loss_scaling
        stages = math.ceil(math.log2(c.loss_scaling / start)) + 1
        return min(start * 2 ** ((step - self.first_step) * stages // self.steps), c.loss_scaling)

    def image_size(self, epoch: int, multiple: int) -> tuple[int, int]:
        c = self.phase.config
        assert c.image_size
        height, width = height_width(c.image_size)
        grown, whole = self._growth(epoch - self.first_epoch)
        if not c.initial_image_size or grown >= whole:
            return height, width
        first = min(c.initial_image_size / min(height, width), 1)
        scale = first + (1 - first) * grown / whole
        down, across = (max(round(side * scale / multiple), 1) for side in (height, width))
        return min(down * multiple, height), min(across * multiple, width)

    def _growth(self, done: int) -> tuple[float, float]:
        """How far progressive resizing has come, out of how far. The last epoch is at full size."""
        if self.phase.config.resizing_span and done < self.epochs - 1:
            start, end = self.phase.config.resizing_span
            return max((done + 0.5) / self.epochs - start, 0), end - start
        stages = min(self.epochs, RESIZING_STAGES)
        return done * stages // max(self.epochs, 1), stages - 1

    def _decay(self, done: int) -> float:
        c = self.phase.config
        per_epoch = c.lr_scheduler_freq or self.steps_per_epoch
        changes = math.floor(done * per_epoch / self.steps_per_epoch + 1e-9)
        epochs = changes / per_epoch
        if c.lr_schedule == "exponential":
            return c.lr_decay**changes
        if c.lr_schedule == "step":
            return c.lr_decay ** sum(epochs >= milestone for milestone in c.lr_epoch_decay)
        if c.lr_schedule in ("cosine", "linear"):
            start = self.warmup if c.decay_after_warmup else 0
            along = max(epochs * self.steps_per_epoch - start, 0) / max(self.steps - start, 1)
            return 1 - along if c.lr_schedule == "linear" else (1 + math.cos(math.pi * along)) / 2
        return 1.0


def schedules_of(
    phases: Sequence[Phase], samples: int, updates_per_call: int = 1
) -> list[Schedule]:
    schedules: list[Schedule] = []
    step = epoch = 0
    for phase in phases:
        c = phase.config
        calls = samples // (c.global_batch_size * updates_per_call)
        per_epoch = max(calls, 1) * updates_per_call  # a run of no updates may have few images
        steps = (
            -(-(c.training_steps or c.epochs * per_epoch) // updates_per_call) * updates_per_call
        )
        warmup = round(c.warmup_epochs * per_epoch) if c.warmup_steps is None else c.warmup_steps
        if warmup > steps > 0:
            log.info(f"The warm-up of {warmup:,} updates is clipped to the run's {steps:,}.")
        schedules.append(Schedule(phase, step, epoch, per_epoch, steps, min(warmup, steps)))
        step, epoch = step + steps, epoch + schedules[-1].epochs
    return schedules
