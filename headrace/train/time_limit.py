"""`time_limit`: choosing a run's length from its measured speed, and keeping it on time.

Only those choices depend on the clock. They are stored as settings, which a repeat follows exactly.
"""

from __future__ import annotations

import bisect
import copy
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from headrace.config.phases import phases_of
from headrace.config.recipes import to_yaml
from headrace.config.sections.schedule import ScheduleSpec
from headrace.errors import counted
from headrace.train.calibration import novelty_images
from headrace.train.callbacks.base import Callback, State
from headrace.train.checkpoint.run_folder import RunFolder
from headrace.train.rehearsal import ENDLESS, Pace, pace_at, picture_time, scoring_time
from headrace.train.schedule import Schedule, schedules_of
from headrace.train.setup.training_setup import TrainingSetup

log = logging.getLogger(__name__)

AIM, TOLERANCE = 0.98, 0.04
"""Shares of the limit: where a run is to end, and how far from there before its length changes."""
TRIAL_SHARE, LONGEST_TRIAL = 0.03, 60.0
VALIDATION_SHARE = 0.2
"""Of the time for updates, the most that goes on validating between epochs."""
NOVELTY_SHARE = 0.1
CHECKS, SIZES_SAMPLED = 20, 64
REPORT_IMAGES, REPORT_SAVES = 50, 3
"""The report's heat maps and files take as long as scoring and saving so many."""
EXIT_SHARE = 0.25
"""Of the time that a process took to import torch and the rest, what it takes to exit."""


@dataclass(frozen=True)
class Forecast:
    """The seconds that a run needs."""

    setup: TrainingSetup
    paces: Sequence[Sequence[Pace]]
    """For each phase, at its first image size and at its last."""
    validation: float
    frequency: int
    """Epochs between validations."""
    closing: float
    novelty: bool

    def from_step(self, step: int, schedules: Sequence[Schedule]) -> float:
        """From just after that update, and so before any epoch that it ends is scored."""
        total = self.validation + self.closing
        for schedule, paces in zip(schedules, self.paces):
            first = max(step, schedule.first_step)
            if first >= schedule.end:
                continue
            epochs = np.arange(0, schedule.epochs, math.ceil(schedule.epochs / SIZES_SAMPLED))
            edges = [*(schedule.first_step + epochs * schedule.steps_per_epoch), schedule.end]
            sizes = [self.setup.image_size(schedule, schedule.first_epoch + int(e)) for e in epochs]
            each = np.interp(
                np.prod(sizes, 1), [p.pixels for p in paces], [p.update for p in paces]
            )
            done = schedule.position(max(first - 1, schedule.first_step))[0]
            last = schedule.first_epoch + schedule.epochs
            scored = (last - (schedule is schedules[-1])) // self.frequency - done // self.frequency
            total += np.diff(np.maximum(edges, first)) @ each + scored * self.validation
            total += (last - done) * paces[-1].epoch
        return total


def warn_if_unused(limit: float | None, setup: TrainingSetup, resumed_step: int | None) -> None:
    if limit and not setup.schedules[0].steps:
        log.warning(
            "time_limit has no effect with epochs 0, since a linear probe takes as long as its one "
            "pass over the images. To train for that time, use --config finetune."
        )
    elif limit and resumed_step is not None:
        log.warning("time_limit has no effect on a resumed run, which keeps the length it had.")


def fit_into_time(
    setup: TrainingSetup, began: float, importing: float, path: Path
) -> tuple[TrainingSetup, Deadline]:
    """The same run, with as many updates as fit. It was asked for at `began`."""
    config, recipe = setup.config, setup.schedules[0]
    limit, cluster = config.time_limit or 0.0, setup.device.cluster
    forecast = _forecast(setup, limit, path)
    deadline = Deadline(forecast, began + AIM * limit - EXIT_SHARE * importing, TOLERANCE * limit)

    def schedules_under(settings: Mapping[str, Any]) -> list[Schedule]:
        phases = phases_of(replace(setup.config, **settings))
        return schedules_of(phases, len(setup.trained_on), setup.device.updates_per_call)

    steps = deadline.most_steps(0, lambda n: schedules_under(_stretched(config, recipe, n)))
    settings = _stretched(config, recipe, steps)
    rough = schedules_under(settings)  # a phase of whole epochs may leave some time over
    steps = deadline.most_steps(0, lambda n: _with_length(rough, n))
    settings.update(training_steps=steps, epochs=math.ceil(steps / recipe.steps_per_epoch))
    settings.update(time_limit=None, novelty=forecast.novelty)
    if config.validation_mode == "during":
        settings["validation_frequency"] = forecast.frequency
    settings, fitted = cluster.broadcast(settings), copy.copy(setup)  # with the probe's features
    vars(fitted).update(config=replace(config, **settings), schedules=schedules_under(settings))
    late = forecast.from_step(0, fitted.schedules) - deadline.seconds_left()
    if late > deadline.tolerance:
        log.warning(
            f"Even the shortest run needs about {tqdm.format_interval(AIM * limit + late)}, which "
            "is over time_limit. Allow more time, or choose a smaller model or image_size."
        )
    frequency = min(fitted.config.validation_frequency, fitted.config.epochs)
    scored = f", with validation every {frequency:,}" if frequency > 1 else ""
    log.info(
        f"{counted(fitted.schedules[-1].end, 'update')} will fit into time_limit: "
        f"{steps / recipe.steps_per_epoch:,.1f} epochs{scored}."
    )
    return fitted, deadline


def _forecast(setup: TrainingSetup, limit: float, path: Path) -> Forecast:
    config, data, seconds = setup.config, setup.data, min(TRIAL_SHARE * limit, LONGEST_TRIAL)
    ends = [(each.first_epoch, each.first_epoch + each.epochs) for each in setup.schedules]
    sizes = [{setup.image_size(s, e): e for e in own} for s, own in zip(setup.schedules, ends)]
    share = seconds / sum(map(len, sizes))
    paces = [
        [pace_at(setup, schedule, epoch, share, path) for epoch in epochs.values()]
        for schedule, epochs in zip(setup.schedules, sizes)
    ]
    sample = data.train if data.validation is None else data.validation
    own, *others = (
        scoring_time(setup, each, sample, seconds / 3)
        for each in (setup.trained, *setup.supervision.models.values())
    )
    validated, tested = (len(each or ()) for each in (data.validation, data.test))
    closing = own * (tested + REPORT_IMAGES) + sum(others) * (validated + tested)
    closing += REPORT_SAVES * paces[0][-1].epoch
    closing += picture_time(sample) * (REPORT_IMAGES + len(setup.state.suspects))
    extra = own * novelty_images(len(data.train), validated) * (config.calibrate and config.novelty)
    skips = extra > NOVELTY_SHARE * limit and "novelty" not in setup.state.stated
    if skips:
        log.info(
            f"A novelty score would take {tqdm.format_interval(extra)}, so the run trains for that "
            "time instead. To have one, give --novelty."
        )
    else:  # it takes no time at all if the probe stays the best
        closing += max(extra - config.linear_probe * TOLERANCE * limit, 0)
    frequency = config.validation_frequency if config.validation_mode == "during" else ENDLESS
    if "validation_frequency" not in setup.state.stated and not config.early_stopping:
        epoch = paces[0][-1].update * setup.schedules[0].steps_per_epoch
        frequency = max(math.ceil(own * validated / (VALIDATION_SHARE * epoch)), frequency)
    return Forecast(setup, paces, own * validated, frequency, closing, config.novelty and not skips)


def _stretched(spec: ScheduleSpec, recipe: Schedule, steps: int) -> dict[str, Any]:
    """The recipe's schedule over another number of updates."""
    factor = steps / recipe.steps

    def whole(epochs: int) -> int:
        return max(round(epochs * factor), 1) if epochs > 0 else epochs

    is_exponential = spec.lr_schedule == "exponential"
    return {
        "training_steps": steps,
        "warmup_steps": round(recipe.warmup * factor),
        "lr_epoch_decay": tuple(epoch * factor for epoch in spec.lr_epoch_decay),
        "lr_decay": max(spec.lr_decay ** (1 / factor), 1e-9) if is_exponential else spec.lr_decay,
        "stem_epochs": spec.stem_epochs and spec.stem_epochs * factor,
        "weight_avg_N": whole(spec.weight_avg_N),
        "fine_tune_epoch": whole(spec.fine_tune_epoch),
    }


class Deadline:
    """When a run is to end, and how many updates it can take until then."""

    def __init__(self, forecast: Forecast, end: float, tolerance: float) -> None:
        self._forecast, self._end, self.tolerance = forecast, end, tolerance
        self._slowness = 1.0
        """The machine's, as against the forecast."""
        self._since: tuple[int, float] | None = None

    def seconds_left(self) -> float:
        return self._end - time.perf_counter()

    def most_steps(self, step: int, schedules_for: Callable[[int], Sequence[Schedule]]) -> int:
        """The longest main phase that ends on time. It has at least one update after `step`."""
        left, unit = self.seconds_left(), self._forecast.setup.device.updates_per_call
        low, high = step // unit + 1, ENDLESS
        while low < high:
            middle = (low + high + 1) // 2
            needed = self._slowness * self._forecast.from_step(step, schedules_for(middle * unit))
            low, high = (middle, high) if needed <= left else (low, middle - 1)
        return low * unit

    def corrected(self, step: int, schedules: Sequence[Schedule]) -> int | None:
        """Another length for the main phase, if the run has strayed too far from the forecast."""
        now, needed = time.perf_counter(), self._forecast.from_step(step, schedules)
        if self._since is None:
            self._since = step, now
            return None
        expected = self._forecast.from_step(self._since[0], schedules) - needed
        if max(now - self._since[1], expected) > 2 * self.tolerance:  # less would be mostly noise
            self._slowness = (now - self._since[1]) / expected
        if abs(self._slowness * needed - self.seconds_left()) <= self.tolerance:
            return None
        self._since = step, now
        return self.most_steps(step, lambda steps: _with_length(schedules, steps))


class LengthChanges(Callback):
    """Applies `length_changes`. With a deadline, it makes them as well."""

    def __init__(
        self, setup: TrainingSetup, folder: RunFolder | None, deadline: Deadline | None
    ) -> None:
        self._setup, self._folder, self._deadline = setup, folder, deadline
        self._next_check = 0

    def on_start(self, state: State) -> None:
        """A run that was killed may have stored a change in config.yaml and not in a checkpoint."""
        saved, given = self._setup.state, list(self._setup.config.length_changes)
        saved.length_changes = max(saved.length_changes, given, key=len)
        self._follow(state, is_new=saved.length_changes != given)

    def on_step(self, state: State, metrics: Mapping[str, Any]) -> None:
        setup, main, steps = self._setup, self._setup.schedules[0], None
        # The length decides the image size, which must not change within an epoch.
        is_free = main.ends_epoch(state.step) or not setup.config.initial_image_size
        if self._deadline and is_free and self._next_check <= state.step < main.end:
            self._next_check = state.step + max(main.steps // CHECKS, 2)
            steps = setup.device.cluster.broadcast(
                self._deadline.corrected(state.step, setup.schedules)
            )
        if steps and steps != main.steps:
            log.info(f"To end on time, the run will take {steps:,} updates and not {main.steps:,}.")
            setup.state.length_changes += [state.step, steps]
        self._follow(state, is_new=bool(steps))

    def _follow(self, state: State, is_new: bool) -> None:
        schedules, changes = self._setup.schedules, self._setup.state.length_changes
        due = bisect.bisect_right(changes[::2], state.step)
        if due and changes[2 * due - 1] != schedules[0].steps:
            # In place, since the loop and the weight averages hold them.
            for held, changed in zip(schedules, _with_length(schedules, changes[2 * due - 1])):
                vars(held).update(vars(changed))
            state.steps, state.epochs = schedules[-1].end, sum(each.epochs for each in schedules)
        if is_new and self._folder:
            settings = {**self._setup.config.as_dict(), "length_changes": changes}
            self._folder.write("config.yaml", to_yaml(settings))


def _with_length(schedules: Sequence[Schedule], steps: int) -> list[Schedule]:
    main = replace(schedules[0], steps=steps)
    later = (replace(each, first_step=main.end, first_epoch=main.epochs) for each in schedules[1:])
    return [main, *later]
