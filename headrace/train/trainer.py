"""The training loop. A run's whole position is its step: the rest follows from the schedules."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from headrace.config.sections.run import RunSpec
from headrace.errors import HeadraceError
from headrace.evaluation.inference import EvaluationStopped
from headrace.models.checkpoint import make_checkpoint
from headrace.objectives.base import state_beside_model
from headrace.tasks.base import Scores
from headrace.train.callbacks.base import Callback, State
from headrace.train.callbacks.signals import Aborted, StopRequest
from headrace.train.checkpoint.record import Record
from headrace.train.checkpoint.state import PhaseState, TrainState
from headrace.train.ema import Averages
from headrace.train.meter import Diverged, Meter, Stopwatch
from headrace.train.schedule import Schedule
from headrace.train.setup.training_setup import TrainingSetup

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        setup: TrainingSetup,
        record: Record,
        callbacks: Sequence[Callback],
        view: State,
        stop: StopRequest,
        stopwatch: Stopwatch,
    ) -> None:
        """`view` is what the callbacks are shown."""
        self.setup, self.record, self.state = setup, record, setup.state
        self._device, self._run = setup.device, setup.config.spec(RunSpec)
        self._callbacks, self._view, self._stop = callbacks, view, stop
        self.stopwatch = stopwatch
        self.scores: Scores | None = None
        """Of the weights as they are now, if they have been validated."""

    def run(self) -> bool:
        """Returns whether the run is complete, as opposed to stopped on request."""
        for schedule in self.setup.schedules:
            is_due = self.state.line and self.state.step == schedule.end
            if (is_due or self._has_updates(schedule)) and not self.run_phase(schedule):
                break
        return not self.state.line and not self._has_updates(self.setup.schedules[-1])

    def run_phase(self, schedule: Schedule) -> bool:
        """Returns whether to go on to the next."""
        self._start(schedule)
        with self._saving_on_failure():
            going = self._after_update(self.state.step) if self.state.line else True
            entry = self.state.step
            while going and self._has_updates(schedule):
                before = self.state.step
                epoch, position = schedule.position(before)
                with self.stopwatch.updating():
                    if position == 0 or before == entry:
                        stream = self.setup.stream(schedule, epoch)
                        self._device.start_epoch(stream, epoch, position)
                    self._update(epoch)
                going = self._after_update(before)
        self._averages.apply_for_good(self.state.step)
        self._device.finish_phase()
        return going

    def _start(self, schedule: Schedule) -> None:
        state, self._schedule = self.state, schedule
        is_within = state.step > schedule.first_step or state.line
        saved, state.phase = state.phase if is_within else PhaseState(), PhaseState()
        self._averages = Averages(schedule, self._device, self.setup.model)
        self._averages.load_state_dict(saved)
        self.setup.start_phase(schedule, schedule.position(state.step)[0])
        if saved.device is not None:
            self._device.load_state_dict(saved.device)
        self._meter = Meter(self._device)
        self._meter.load_state_dict(saved.losses)

    def _update(self, epoch: int) -> None:
        schedule, state, before = self._schedule, self.state, self.state.step
        self._lr = schedule.learning_rate(before)
        scale, stem_lr = schedule.loss_scale(before), schedule.stem_learning_rate(before)
        losses = self._device.train(self._lr, scale, stem_lr)
        self._is_sound = False  # until all that belongs to this update has been done
        state.step, state.epoch, self.scores = before + len(losses), epoch + 1, None
        self._device.after_update(state.step, self._view.steps)
        self._averages.add(state.step)
        self._meter.add(losses, len(losses) * schedule.phase.config.global_batch_size)
        # A user's callbacks get each loss, and a rank that outlives another should have them all.
        if self.setup.overrides.callbacks or not self._device.capabilities.streams:
            self._meter.flush(state.step)
        metrics = {"step": state.step, "epoch": state.epoch, "lr": self._lr}
        if schedule.ends_epoch(state.step) or self._passed(self._run.log_every, before):
            own = {name: float(value) for name, value in self.setup.objective.metrics().items()}
            self.state.line = {**metrics, **self._meter.read(state.step), **own}
        self._is_sound = True
        self._call("on_step", {**metrics, "loss": self._meter.latest})

    def _after_update(self, before: int) -> bool:
        """Score, log and save, as is due. Returns whether to go on."""
        state, cluster = self.state, self._device.cluster
        ends_epoch = bool(self.state.line) and self._schedule.ends_epoch(state.step)
        with self._meter.paused():
            if ends_epoch:
                self._end_epoch()
            elif self.state.line:
                self._log()
        stopping, state.finished = cluster.any(self._is_asked(), state.finished)
        leaving = stopping or state.finished
        if ends_epoch or leaving or self._passed(self._run.checkpoint_every, before):
            self._meter.flush(state.step)
            with self._meter.paused():
                if state.finished and self.scores is None:
                    self._validate(is_due=True)
                self._save()
        return not leaving

    def _end_epoch(self) -> None:
        assert self.state.line
        state, run = self.state, self._run
        is_due = run.validation_mode == "during" and state.epoch % run.validation_frequency == 0
        self._validate(is_due or state.step == self._view.steps)
        if self.scores is not None:
            score = self.scores.summary()
            self.state.line["validation"] = {key: score[key] for key in score if key != "per_class"}
        line = self._log()
        if state.step:
            self._call("on_epoch", line)

    def _validate(self, is_due: bool) -> None:
        """Score the weights that this step stands for, and keep them if they are the best."""
        setup, state = self.setup, self.state
        averaged = self._averages.weights(state.step)
        if is_due and setup.data.validation is not None:
            scores = setup.score(setup.data.validation, averaged, self.is_interrupted)
            if averaged and state.step == self._schedule.end:
                self._warn_if_below_last(scores.summary())
            self.scores = scores
        self._device.collect()
        self.record.keep_if_best(self._checkpoint, self.scores, state, self._score_best)

    def _warn_if_below_last(self, average: Mapping[str, Any]) -> None:
        assert self.setup.data.validation is not None
        last = self.setup.score(self.setup.data.validation, None, self.is_interrupted).summary()
        best, describe = self.record.best, self.setup.task.describe
        if best.merit(average)[0] < best.merit(last)[0]:
            log.warning(
                f"The average of the weights has {describe(average)}, which is below the "
                f"last weights' {describe(last)}. Average over less of the run."
            )

    def _score_best(self) -> dict[str, Any]:
        assert self.setup.data.validation is not None
        weights = self.record.best_weights()
        return self.setup.score(self.setup.data.validation, weights, self.is_interrupted).summary()

    def _log(self) -> dict[str, Any]:
        line = self.state.line
        assert line
        self.record.log(line)
        self.state.line = None
        self._call("on_log", line)
        return line

    def _save(self) -> None:
        self._device.collect()
        self.record.save(lambda: {**self._checkpoint(), **self._snapshot().state_dict()})

    def _checkpoint(self) -> dict[str, Any]:
        setup, step = self.setup, self.state.step
        weights = self._averages.weights(step) or self._device.weights()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise Diverged(f"The weights, and so the next loss, are not finite at step {step:,}.")
        score = self.scores and self.scores.summary()
        place = {"step": step, "epoch": self.state.epoch, "validation": score}
        return make_checkpoint(
            weights, setup.config, **setup.task.stored(), **place, **setup.provenance
        )

    def _snapshot(self) -> TrainState:
        named = self.setup.overrides.named_callbacks()
        callbacks = {name: callback.state_dict() for name, callback in named.items()}
        averages, losses = self._averages.state_dict(self.state.step), self._meter.state_dict()
        return replace(
            self.state,
            seconds=self.stopwatch.read(),
            objective=state_beside_model(self.setup.objective),
            callbacks={name: state for name, state in callbacks.items() if state},
            phase=PhaseState(device=self._device.state_dict(), losses=losses, **averages),
        )

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """This asks nothing of the other ranks, which may be gone."""
        self._is_sound = True
        try:
            yield
        except (Diverged, Aborted):
            raise
        except BaseException as error:
            is_new = self.state.step != self.record.saved_step and (
                self.state.step > 0 or self.state.line
            )
            if is_new and self._is_sound and self._device.rewind():
                with contextlib.suppress(HeadraceError):  # the first error is the one to report
                    self._meter.flush_alone(self.state.step)
                    self._save()
                    if not isinstance(error, EvaluationStopped):
                        log.info(f"Saved at step {self.state.step:,}, from where it can resume.")
            raise

    def _has_updates(self, schedule: Schedule) -> bool:
        return self.state.step < schedule.end and not self.state.finished

    def is_interrupted(self) -> bool:
        return bool(self._stop.signal_number)

    def _is_asked(self) -> bool:
        return self.is_interrupted() or self._view.stop_requested

    def _passed(self, interval: int, before: int) -> bool:
        return interval > 0 and self.state.step // interval > before // interval

    def _call(self, hook: str, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self._view, metrics)
