"""Writing report.html when a run is complete."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from headrace.datasets.sources.base import Source
from headrace.errors import first_line
from headrace.models.checkpoint import Trained
from headrace.train.callbacks.base import Callback, State
from headrace.train.conclusion import Conclusion
from headrace.train.run_folder import RunFolder
from headrace.train.scores import Scores

log = logging.getLogger(__name__)


class Report(Callback):
    def __init__(self, folder: RunFolder, conclusion: Conclusion) -> None:
        self._folder, self._conclusion = folder, conclusion

    def on_finish(self, state: State, summary: Mapping[str, Any]) -> None:
        try:
            with self._conclusion.job.holding(self._conclusion.weights):
                self._folder.write("report.html", self._page())
        except Exception as error:  # the weights are safe, and matter more
            log.warning(f"The report could not be written: {first_line(error)}.")

    def _page(self) -> str:
        from headrace.train.report import Evidence, render

        end, job = self._conclusion, self._conclusion.job
        data, teacher = job.data, job.parts.teacher
        classifier = job.classifier().eval()
        trained = Trained(
            classifier, job.stored_config, data.train.classes, multi_label=data.train.multi_label
        )
        evidence = Evidence(
            trained,
            validation=_scored(data.validation, end.validation),
            test=_scored(data.test, end.test),
            metrics=end.metrics,
            step=end.record.best.step,
            chose_epoch=end.chose_epoch,
            cautions=job.cautions,
            training_set=data.train,
            suspects=job.suspects,
            models={"teacher": teacher, "student": trained} if teacher else {},
        )
        return render(evidence)


def _scored(source: Source | None, scores: Scores | None) -> tuple[Source, Scores] | None:
    return None if source is None or scores is None else (source, scores)
