"""The end of a run: the scores of the weights that `predict` will use, and summary.json."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.train.job import Job
from headrace.train.record import Record
from headrace.train.scores import Scores, warnings_about

log = logging.getLogger(__name__)


@dataclass
class Conclusion:
    """Every rank has one, and `reach` fills it in."""

    job: Job
    record: Record
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Those of best.pt."""
    validation: Scores | None = None
    test: Scores | None = None
    metrics: Sequence[dict[str, Any]] = ()

    @property
    def chose_epoch(self) -> bool:
        """Whether the validation score is the best of several, and so a little too high."""
        return sum("validation" in line for line in self.metrics) > 1

    def reach(
        self, step: int, last: Scores | None, should_stop: Callable[[], bool]
    ) -> dict[str, Any]:
        """`last` is the final weights' score, if that is known. Returns the summary."""
        job, record, data = self.job, self.record, self.job.data
        self.weights, self.metrics = record.best_weights(), record.metrics()
        if data.validation is not None:
            last = last or job.score(data.validation, None, should_stop)
            known = last if record.best.step == step else record.best_scores
            self.validation = known or job.score(data.validation, self.weights, should_stop)
        if data.test is not None:
            self.test = job.score(data.test, self.weights, should_stop)
        best = record.best.summary()
        summary: dict[str, Any] = {
            "steps": step,
            "validation": last and last.summary(),
            "best": best and {**best, "chose_epoch": self.chose_epoch},
            "test": self.test and self.test.summary(),
            "warnings": [*job.cautions, *warnings_about(self.validation.summary())]
            if self.validation
            else [],
            **({"suspects": job.suspects} if job.suspects else {}),
        }
        text = json.dumps(summary, indent=1) + "\n"
        if record.folder:
            record.folder.write("summary.json", text)
        for warning in summary["warnings"]:
            log.warning(warning)
        return json.loads(text)
