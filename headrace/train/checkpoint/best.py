"""Which weights are the run's best. Scores on different samples are never compared."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.tasks.base import Task, same_samples

log = logging.getLogger(__name__)

MOST_LOST_SHARE = 0.05


@dataclass
class Best:
    """Every rank holds the same one."""

    task: Task
    metric: str
    score: Mapping[str, Any] | None = None
    step: int = 0
    epoch: int = 0

    def is_beaten_by(
        self, score: Mapping[str, Any] | None, rescore: Callable[[], Mapping[str, Any]]
    ) -> bool:
        """`rescore` validates the best weights again. Until any are scored, the newest are best."""
        if self.score is None or score is None:
            return self.score is None
        rival = self.score
        if score["samples"] < (1 - MOST_LOST_SHARE) * rival["samples"]:
            log.warning(
                f"{score['skipped']:,} validation images could not be read, so these weights do "
                "not compete for best.pt."
            )
            return False
        if not same_samples(score, rival):
            rival = rescore()
        return same_samples(score, rival) and self.merit(score) > self.merit(rival)

    def merit(self, score: Mapping[str, Any]) -> tuple[float, float]:
        return self.task.merit(score, self.metric)

    def summary(self) -> dict[str, Any] | None:
        return None if self.score is None else {**self.score, "step": self.step}
