"""What a person sees of a run: a bar on a terminal, and lines that also suit a job's log."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from headrace.train.evaluation import describe_score

log = logging.getLogger(__name__)

QUIET_SECONDS = 30
BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} updates, {remaining} left{postfix}"


class Progress:
    def __init__(self, step: int, steps: int, epochs: int) -> None:
        self._first, self._steps, self._epochs = step, steps, epochs
        self._began = self._printed = time.monotonic()
        self._bar = tqdm(
            total=steps, initial=step, bar_format=BAR, leave=False, dynamic_ncols=True, disable=None
        )

    def advance(self, step: int, epoch: int) -> None:
        self._bar.set_description_str(self._title(epoch), refresh=False)
        self._bar.update(step - self._bar.n)

    def show(self, line: Mapping[str, Any], ends_epoch: bool) -> None:
        figures = f"loss {line['loss']:.3f}, {line['images_per_second']:,.0f} images/s"
        self._bar.set_postfix_str(figures, refresh=False)
        now = time.monotonic()
        if not ends_epoch and not (self._bar.disable and now - self._printed > QUIET_SECONDS):
            return
        self._printed = now
        left = (now - self._began) * (self._steps - line["step"]) / (line["step"] - self._first)
        parts = [f"{self._title(line['epoch'])}, step {line['step']:,}: {figures}"]
        parts += (
            [f"validation {describe_score(line['validation'])}"] if "validation" in line else []
        )
        parts += [f"{tqdm.format_interval(left)} left"] if line["step"] < self._steps else []
        log.info(", ".join(parts))

    def close(self) -> None:
        self._bar.close()

    def _title(self, epoch: int) -> str:
        return f"Epoch {epoch}/{self._epochs}"
