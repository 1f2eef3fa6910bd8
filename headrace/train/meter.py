"""The loss and the speed between one line of metrics and the next, and a run's whole time."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence

import torch

from headrace.backends.device import Device
from headrace.errors import HeadraceError


class Diverged(HeadraceError):
    pass


class Stopwatch:
    """Where a run's time has gone, over all of its launches."""

    def __init__(self, device: Device, began: float, earlier: Mapping[str, float]) -> None:
        self._device, self._began, self._earlier, self._updating = device, began, earlier, 0.0

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        began, compiled = time.perf_counter(), self._device.compile_time
        yield
        self._updating += time.perf_counter() - began - (self._device.compile_time - compiled)

    def read(self) -> dict[str, float]:
        total = time.perf_counter() - self._began
        own = {"total": total, "training": self._updating, "compiling": self._device.compile_time}
        return {name: round(own[name] + self._earlier.get(name, 0), 3) for name in own}


class Meter:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._pending: list[torch.Tensor] = []
        self.losses: list[float] = []
        self.latest = math.nan
        """The loss of the last update that has been flushed."""
        self._restart()

    def add(self, losses: torch.Tensor, images: int) -> None:
        self._pending.append(losses)
        self._images += images

    def flush(self, step: int) -> None:
        """Wait for the device, and check each loss. Nothing else in the loop waits for it."""
        if self._pending:
            self._accept(self._device.cluster.sum(torch.cat(self._pending).cpu().double()), step)

    def flush_alone(self, step: int) -> None:
        """With the other ranks gone, this one's share of each loss has to stand for theirs."""
        if self._pending:
            self._accept(torch.cat(self._pending).cpu().double() * self._device.cluster.size, step)

    def _accept(self, summed: torch.Tensor, step: int) -> None:
        losses, self._pending = summed.tolist(), []
        for number, loss in enumerate(losses, step - len(losses) + 1):
            if not math.isfinite(loss):
                raise Diverged(f"The loss is not finite ({loss}) at step {number:,}.")
        self.losses += losses
        self.latest = losses[-1]

    def read(self, step: int) -> dict[str, float]:
        self.flush(step)
        seconds = time.perf_counter() - self._began
        metrics = {
            "loss": math.fsum(self.losses) / len(self.losses),
            "images_per_second": round(self._images / seconds, 2),
            "data_wait": round((self._device.data_wait - self._waited) / seconds, 4),
        }
        self.losses = []
        self._restart()
        return metrics

    def state_dict(self) -> list[float]:
        return self.losses

    def load_state_dict(self, losses: Sequence[float]) -> None:
        self.losses = list(losses)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Validating and saving do not count against the training speed."""
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    def _restart(self) -> None:
        self._images, self._began, self._waited = 0, time.perf_counter(), self._device.data_wait
