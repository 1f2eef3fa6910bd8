"""Running averages of weights: EMA over updates, and SWA or EMA over epochs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from headrace.backends.device import Device
from headrace.config.sections.schedule import ScheduleSpec
from headrace.train.checkpoint.state import PhaseState
from headrace.train.schedule import Schedule


@dataclass
class WeightAverage:
    count: int = 0
    weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def add(
        self, weights: Mapping[str, torch.Tensor], decay: float | None, debias: bool = True
    ) -> None:
        """With no decay, a plain mean. Norm statistics are averaged too, and counters are not.

        Without `debias`, the first weights also keep the share of all that would precede them.
        """
        self.count += 1
        if decay is None:
            share = 1 / self.count
        else:
            share = (1 - decay) / (1 - decay**self.count if debias else 1)
        old, new = [], []
        for key, value in weights.items():
            if self.count > 1 and value.is_floating_point():
                self.weights[key] = self.weights[key].to(value.device)
                old.append(self.weights[key])
                new.append(value)
            else:
                self.weights[key] = value.clone(memory_format=torch.contiguous_format)
        if old:
            torch._foreach_lerp_(old, new, share)

    def on_host(self) -> dict[str, torch.Tensor]:
        return {key: value.to("cpu", copy=True) for key, value in self.weights.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "weights": self.on_host()}


class Averages:
    """A phase's averages. Where one applies, it is validated and saved in the model's stead."""

    def __init__(self, schedule: Schedule, device: Device, model: nn.Module) -> None:
        self._schedule, self._spec = schedule, schedule.phase.config.spec(ScheduleSpec)
        self._device, self._model = device, model
        self._of_updates, self._of_epochs = WeightAverage(), WeightAverage()

    def add(self, step: int) -> None:
        spec, schedule = self._spec, self._schedule
        if spec.ema_decay:
            self._device.collect()
            decay = spec.ema_decay**self._device.updates_per_call
            self._of_updates.add(self._model.state_dict(), decay)
        if spec.weight_avg_strategy != "none" and schedule.ends_epoch(step):
            remaining = -(-(schedule.end - step) // schedule.steps_per_epoch)
            if not 0 < spec.weight_avg_N <= remaining:
                exponential = spec.weight_avg_strategy == "exponential"
                per_epoch = spec.weight_avg_exp_decay if exponential else None
                self._of_epochs.add(self._device.weights(), per_epoch, spec.weight_avg_debias)

    def weights(self, step: int) -> dict[str, torch.Tensor] | None:
        """The average that stands for the model at this step, if one does."""
        average = self._applying(step)
        return average.on_host() if average.count else None

    def apply_for_good(self, step: int) -> None:
        weights = self.weights(step)
        if weights:
            self._device.set_weights(weights)

    def state_dict(self, step: int) -> dict[str, Any]:
        return {
            "average": self._of_epochs.state_dict(),
            "ema": self._of_updates.state_dict(),
            "weights": self._device.weights() if self._applying(step).count else None,
        }

    def load_state_dict(self, saved: PhaseState) -> None:
        self._of_updates, self._of_epochs = (
            WeightAverage(**saved.ema),
            WeightAverage(**saved.average),
        )
        if saved.weights:
            self._model.load_state_dict(saved.weights)

    def _applying(self, step: int) -> WeightAverage:
        at_end = step == self._schedule.end and self._of_epochs.count
        return self._of_epochs if at_end else self._of_updates
