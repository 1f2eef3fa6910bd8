"""All that a run writes and shows. Only rank 0 has a record; the others get a blank one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from headrace.config.recipes import to_yaml
from headrace.config.settings import Config
from headrace.train.callbacks.loggers import Loggers
from headrace.train.callbacks.progress import Progress
from headrace.train.run_folder import RunFolder


class BlankRecord:
    def advance(self, step: int, epoch: int) -> None:
        pass

    def log(self, line: Mapping[str, Any], ends_epoch: bool) -> None:
        pass

    def save(self, snapshot: Callable[[], dict[str, Any]], judge: bool) -> None:
        pass


class Record(BlankRecord):
    def __init__(
        self, folder: RunFolder, config: Config, run_id: str, step: int, steps: int, epochs: int
    ) -> None:
        self.folder, self._keep = folder, config.keep_checkpoints
        self._saved_step = step or None
        self.best = folder.best_score()
        folder.rewind_metrics(step)
        folder.write("config.yaml", to_yaml(config))
        self._loggers = Loggers(config, folder.path, run_id, step)
        self._progress = Progress(step, steps, epochs)

    def advance(self, step: int, epoch: int) -> None:
        self._progress.advance(step, epoch)

    def log(self, line: Mapping[str, Any], ends_epoch: bool) -> None:
        self.folder.log(line)
        self._loggers.write(line)
        self._progress.show(line, ends_epoch)

    def save(self, snapshot: Callable[[], dict[str, Any]], judge: bool) -> None:
        """With `judge`, the weights may become best.pt. Until one is scored, the newest is best."""
        content = snapshot()
        score = content["validation"]
        if judge and (self.best is None or (score and _merit(score) > _merit(self.best))):
            self.folder.save_best({key: content[key] for key in content if key != "training"})
            self.best = score and {**score, "step": content["step"]}
        self.folder.sync_metrics()
        self.folder.save_last(content, self._saved_step, self._keep)
        self._saved_step = content["step"]

    def close(self) -> None:
        self._progress.close()
        self._loggers.close()


def _merit(score: Mapping[str, Any]) -> tuple[float, float]:
    return score["top1"], -math.inf if score["loss"] is None else -score["loss"]
