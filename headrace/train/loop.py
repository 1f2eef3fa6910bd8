"""The training loop. A run's whole position is its step: the rest follows from the schedules."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headrace.errors import HeadraceError
from headrace.train.averaging import Averages
from headrace.train.callbacks.base import Callback, State
from headrace.train.evaluation import EvaluationStopped
from headrace.train.job import Job
from headrace.train.meter import Diverged, Meter
from headrace.train.record import Record
from headrace.train.schedule import Schedule
from headrace.train.scores import Scores, describe_score, merit
from headrace.train.signals import Aborted, StopRequest

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        job: Job,
        record: Record,
        state: State,
        callbacks: Sequence[Callback],
        stop: StopRequest,
        resumed: Mapping[str, Any],
    ) -> None:
        """`resumed` is the `training` part of the checkpoint at `state.step`."""
        self.job, self.record, self.state, self._stop = job, record, state, stop
        self._device, self._run = job.device, job.config
        self._callbacks, self._resumed = callbacks, resumed
        self._line: dict[str, Any] | None = resumed.get("line")
        """The line of metrics that is due at this step, until it has been scored and written."""
        self.scores: Scores | None = None
        """Of the weights as they are now, if they have been validated."""
        state.finish_requested = resumed.get("finished", False)

    def run(self) -> bool:
        """Returns whether the run is complete, as opposed to stopped on request."""
        for schedule in self.job.schedules:
            is_due = self._line and self.state.step == schedule.end
            if (is_due or self._has_updates(schedule)) and not self.run_phase(schedule):
                break
        return not self._line and not self._has_updates(self.job.schedules[-1])

    def run_phase(self, schedule: Schedule) -> bool:
        """Returns whether to go on to the next."""
        self._start(schedule)
        with self._saving_on_failure():
            going = self._after_update(self.state.step) if self._line else True
            entry = self.state.step
            while going and self._has_updates(schedule):
                before = self.state.step
                epoch, position = schedule.position(before)
                if position == 0 or before == entry:
                    self._device.start_epoch(self.job.stream(schedule, epoch), epoch, position)
                self._update(epoch)
                going = self._after_update(before)
        self._averages.apply_for_good(self.state.step)
        self._device.finish_phase()
        return going

    def _start(self, schedule: Schedule) -> None:
        self._schedule, job = schedule, self.job
        within = self.state.step > schedule.first_step or self._line
        saved = self._resumed if within else {}
        self._averages = Averages(schedule, self._device, job.model, saved)
        stream = job.stream(schedule, schedule.position(self.state.step)[0])
        program = job.program(schedule.phase)
        self._device.start_phase(program, schedule.phase.config, stream, saved.get("device"))
        self._objective = program.objective
        self._meter = Meter(self._device, saved.get("losses", ()))
        self._resumed = {}

    def _update(self, epoch: int) -> None:
        schedule, state, before = self._schedule, self.state, self.state.step
        self._lr = schedule.learning_rate(before)
        losses = self._device.train(self._lr, schedule.loss_scale(before))
        self._is_sound = False  # until all that belongs to this update has been done
        state.step, state.epoch, self.scores = before + len(losses), epoch + 1, None
        self._device.after_update(state.step, state.steps)
        self._averages.add(state.step)
        self._meter.add(losses, len(losses) * schedule.phase.config.global_batch_size)
        if self.job.reads_each_loss:
            self._meter.settle(state.step)
        metrics = {"step": state.step, "epoch": state.epoch, "lr": self._lr}
        if schedule.ends_epoch(state.step) or self._passed(self._run.log_every, before):
            figures = {name: float(value) for name, value in self._objective.metrics().items()}
            self._line = {**metrics, **self._meter.read(state.step), **figures}
        self._is_sound = True
        self._call("on_step", {**metrics, "loss": self._meter.latest})

    def _after_update(self, before: int) -> bool:
        """Score, log and save, as is due. Returns whether to go on."""
        state, cluster = self.state, self._device.cluster
        ends_epoch = bool(self._line) and self._schedule.ends_epoch(state.step)
        with self._meter.paused():
            if ends_epoch:
                self._end_epoch()
            elif self._line:
                self._log()
        stopping, state.finish_requested = cluster.any(self._is_asked(), state.finish_requested)
        leaving = stopping or state.finish_requested
        if ends_epoch or leaving or self._passed(self._run.checkpoint_every, before):
            self._meter.settle(state.step)
            with self._meter.paused():
                if state.finish_requested and self.scores is None:
                    self._judge(validate=True)
                self._save()
        return not leaving

    def _end_epoch(self) -> None:
        assert self._line
        state, run = self.state, self._run
        is_due = run.validation_mode == "during" and state.epoch % run.validation_frequency == 0
        self._judge(is_due or state.step == state.steps)
        if self.scores is not None:
            score = self.scores.summary()
            self._line["validation"] = {key: score[key] for key in score if key != "per_class"}
        line = self._log()
        if state.step:
            self._call("on_epoch", line)

    def _judge(self, validate: bool) -> None:
        """Score the weights that this step stands for, and keep them if they are the best."""
        job, state = self.job, self.state
        averaged = self._averages.weights(state.step)
        if validate and job.data.validation is not None:
            scores = job.score(job.data.validation, averaged, self.is_interrupted)
            if averaged and state.step == self._schedule.end:
                self._warn_if_below_last(scores.summary())
            self.scores = scores
        self._device.collect()
        self.record.judge(self._checkpoint, self.scores, state, self._score_best)

    def _warn_if_below_last(self, average: Mapping[str, Any]) -> None:
        assert self.job.data.validation is not None
        last = self.job.score(self.job.data.validation, None, self.is_interrupted).summary()
        if merit(average, self._run.best_metric)[0] < merit(last, self._run.best_metric)[0]:
            log.warning(
                f"The average of the weights has {describe_score(average)}, which is below the "
                f"last weights' {describe_score(last)}. Average over less of the run."
            )

    def _score_best(self) -> dict[str, Any]:
        assert self.job.data.validation is not None
        weights = self.record.best_weights()
        return self.job.score(self.job.data.validation, weights, self.is_interrupted).summary()

    def _log(self) -> dict[str, Any]:
        line = self._line
        assert line
        self.record.log(line)
        self._line = None
        self._call("on_log", line)
        return line

    def _save(self) -> None:
        self._device.collect()
        self.record.save(self._checkpoint, self._training_state)

    def _checkpoint(self) -> dict[str, Any]:
        weights = self._averages.weights(self.state.step) or self._device.weights()
        return self.job.checkpoint(weights, self.state, self.scores)

    def _training_state(self) -> dict[str, Any]:
        return {
            **self.job.training_state(),
            **self._averages.state(self.state.step),
            "device": self._device.training_state(),
            "losses": self._meter.losses,
            "line": self._line,
            "finished": self.state.finish_requested,
        }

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
                self.state.step > 0 or self._line
            )
            if is_new and self._is_sound and self._device.rewind():
                with contextlib.suppress(HeadraceError):  # the first error is the one to report
                    self._meter.settle_alone(self.state.step)
                    self._save()
                    if not isinstance(error, EvaluationStopped):
                        log.info(f"Saved at step {self.state.step:,}, from where it can resume.")
            raise

    def _has_updates(self, schedule: Schedule) -> bool:
        return self.state.step < schedule.end and not self.state.finish_requested

    def is_interrupted(self) -> bool:
        return bool(self._stop.signal_number)

    def _is_asked(self) -> bool:
        return self.is_interrupted() or self.state.stop_requested

    def _passed(self, interval: int, before: int) -> bool:
        return interval > 0 and self.state.step // interval > before // interval

    def _call(self, hook: str, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self.state, metrics)
