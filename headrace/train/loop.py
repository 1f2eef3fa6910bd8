"""The training loop. A run's whole place is its step: the rest follows from the schedules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from headrace.backends.device import Device
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.factory import make_stream
from headrace.datasets.sources.base import Source
from headrace.models.checkpoint import make_checkpoint
from headrace.models.classifier import Classifier
from headrace.models.module_paths import freeze_before
from headrace.objectives.classification import Objective
from headrace.train.averaging import WeightAverage
from headrace.train.evaluation import Scores, evaluate
from headrace.train.meter import Diverged, Meter
from headrace.train.record import BlankRecord
from headrace.train.schedule import Schedule
from headrace.train.signals import StopRequest


@dataclass
class Trainer:
    config: Config
    model: nn.Module
    device: Device
    training_set: Source
    validation_set: Source | None
    fingerprints: Mapping[str, Any]
    run_id: str
    record: BlankRecord
    stop: StopRequest
    step: int = 0
    resumed: Mapping[str, Any] = field(default_factory=dict)
    """The `training` part of the checkpoint at `step`."""
    scores: Scores | None = None
    """Of the weights as they are now, if they have been validated."""

    def run_phase(self, schedule: Schedule) -> bool:
        """Returns whether the phase is complete, as opposed to stopped on request."""
        device, config = self.device, self.config
        self._start(schedule)
        while self.step < schedule.end:
            before = self.step
            epoch, position = schedule.place(before)
            if position == 0 or before == self._entry_step:
                device.start_epoch(epoch, position)
            rate = schedule.rate(before)
            losses = device.train(rate, schedule.loss_scale(before))
            self.step, self.scores = before + len(losses), None
            self._meter.add(losses, len(losses) * schedule.phase.config.global_batch_size)
            self.record.advance(self.step, epoch + 1)

            ends_epoch = schedule.ends_epoch(self.step)
            if ends_epoch or self._passed(config.log_every, before):
                line: dict[str, Any] = {"step": self.step, "epoch": epoch + 1, "lr": rate}
                line.update(self._meter.read(self.step))
                if ends_epoch:
                    line.update(self._end_epoch(schedule, epoch))
                self.record.log(line, ends_epoch)
            stopping = device.cluster.any(bool(self.stop.signal_number))
            if ends_epoch or stopping or self._passed(config.checkpoint_every, before):
                self._meter.settle(self.step)
                with self._meter.paused():
                    device.collect()
                    self.record.save(lambda: self._snapshot(schedule), judge=ends_epoch)
            if stopping:
                return False
        device.finish_phase()
        return True

    def validate(self) -> Scores:
        assert self.validation_set is not None
        classifier = Classifier(self.model, self.config.spec(PreprocessingSpec))
        self.scores = evaluate(self.device, classifier, self.config, self.validation_set)
        return self.scores

    def _start(self, schedule: Schedule) -> None:
        phase, self._entry_step = schedule.phase, self.step
        layer = phase.config.fine_tune_first_trainable_layer
        frozen = freeze_before(self.model, layer) if phase.fine_tuning and layer else []
        objective = Objective(self.model, phase.config, len(self.training_set.classes), frozen)
        stream = make_stream(phase.config, self.training_set, True, phase.fine_tuning)
        state = self.resumed if self.step > schedule.first_step else {}
        self.device.start_phase(objective, phase.config, stream, state.get("device"))
        self._average = WeightAverage(**state.get("average", {}))
        self._meter = Meter(self.device, state.get("losses", ()))
        self.resumed = {}

    def _passed(self, interval: int, before: int) -> bool:
        return interval > 0 and self.step // interval > before // interval

    def _end_epoch(self, schedule: Schedule, epoch: int) -> dict[str, Any]:
        c = schedule.phase.config
        remaining = schedule.first_epoch + schedule.epochs - epoch - 1
        with self._meter.paused():
            if c.weight_avg_strategy != "none" and not 0 < c.weight_avg_N <= remaining:
                decay = c.weight_avg_exp_decay if c.weight_avg_strategy == "exponential" else None
                self._average.add(self.device.weights(), decay)
                if not remaining:
                    self.device.set_weights(self._average.weights)
            is_last = not remaining and (schedule.phase.fine_tuning or not c.fine_tune_epoch)
            is_due = c.validation_mode == "during" and (epoch + 1) % c.validation_frequency == 0
            if self.validation_set is not None and (is_last or is_due):
                return {"validation": self.validate().summary()}
        return {}

    def _snapshot(self, schedule: Schedule) -> dict[str, Any]:
        weights = self.device.weights()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise Diverged(
                f"The weights, and so the next loss, are not finite at step {self.step:,}."
            )
        training = {
            "run_id": self.run_id,
            "device": self.device.training_state(),
            "average": vars(self._average),
            "losses": self._meter.losses,
        }
        return make_checkpoint(
            weights,
            self.config,
            self.training_set.classes,
            step=self.step,
            epoch=schedule.place(self.step - 1)[0] + 1,
            validation=self.scores and self.scores.summary(),
            training=training,
            **self.fingerprints,
        )
