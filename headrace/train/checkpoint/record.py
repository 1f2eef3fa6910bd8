"""What a run writes as it goes. Every rank has a record, and only rank 0's has a folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from headrace.backends.distributed.cluster import Cluster
from headrace.config.sections.run import RunSpec
from headrace.models.checkpoint import read_checkpoint
from headrace.tasks.base import Scores, Task
from headrace.train.checkpoint.best import Best
from headrace.train.checkpoint.run_folder import RunFolder
from headrace.train.checkpoint.state import TrainState


class Record:
    def __init__(
        self,
        folder: RunFolder | None,
        cluster: Cluster,
        spec: RunSpec,
        task: Task,
        saved_step: int | None,
    ) -> None:
        self.folder, self._cluster, self._keep = folder, cluster, spec.keep_checkpoints
        self.saved_step = saved_step
        stored = cluster.broadcast(folder.best_score() if folder else (None, 0, 0))
        self.best = Best(task, spec.best_metric, *stored)
        self.best_scores: Scores | None = None
        """Image by image, if this launch has scored the best weights."""

    def log(self, line: Mapping[str, Any]) -> None:
        if self.folder:
            self.folder.log(line)

    def metrics(self) -> list[dict[str, Any]]:
        return self._cluster.broadcast(self.folder.metrics() if self.folder else [])

    def keep_if_best(
        self,
        checkpoint: Callable[[], dict[str, Any]],
        scores: Scores | None,
        state: TrainState,
        rescore: Callable[[], Mapping[str, Any]],
    ) -> None:
        """Make these weights best.pt, if they are better than those that it holds."""
        score = None if scores is None else scores.summary()
        if self.best.is_beaten_by(score, rescore):
            if self.folder:
                self.folder.save_best(checkpoint())
            self.best.score, self.best.step, self.best.epoch = score, state.step, state.epoch
            self.best_scores = scores

    def best_weights(self) -> dict[str, torch.Tensor]:
        weights = read_checkpoint(self.folder.best)["model"] if self.folder else {}
        return self._cluster.broadcast(weights)

    def store_calibrations(self, best: dict[str, Any], last: dict[str, Any] | None) -> None:
        if self.folder:
            self.folder.amend(self.folder.best, calibration=best)
            if last and self.folder.last.exists():
                self.folder.amend(self.folder.last, calibration=last)

    def save(self, checkpoint: Callable[[], dict[str, Any]]) -> None:
        if self.folder:
            content = checkpoint()
            earlier = None if self.saved_step == content["step"] else self.saved_step
            self.folder.sync_metrics()
            self.folder.save_last(content, earlier, self._keep)
            self.saved_step = content["step"]
