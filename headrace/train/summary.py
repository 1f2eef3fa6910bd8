"""The end of a run: the scores of the weights that `predict` will use, and its files."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from typing import Any

from headrace.errors import first_line
from headrace.reports.run import Results, render, suspects
from headrace.tasks.base import Scores, warnings_about
from headrace.train.calibration import calibrate
from headrace.train.checkpoint.record import Record
from headrace.train.meter import Stopwatch
from headrace.train.setup.continuing import with_score_after
from headrace.train.setup.training_setup import TrainingSetup

log = logging.getLogger(__name__)


def summarise(
    setup: TrainingSetup,
    record: Record,
    last: Scores | None,
    should_stop: Callable[[], bool],
    stopwatch: Stopwatch,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Every rank calls this, and gets the summary and the lines of metrics.

    `last` is the final weights' score, if that is known.
    """
    data, state = setup.data, setup.state
    weights, metrics, step = record.best_weights(), record.metrics(), record.best.step
    validated, threshold = None, setup.config.threshold
    if data.validation is not None:
        last = last or setup.score(data.validation, None, should_stop)
        known = last if step == state.step else record.best_scores
        validated = known or setup.score(data.validation, weights, should_stop)
    calibration, latest = calibrate(setup, record, weights, validated, last, should_stop)
    tested = None if data.test is None else setup.score(data.test, weights, should_stop)
    splits = {"validation": (data.validation, validated), "test": (data.test, tested)}
    scored = {
        name: (source, calibration.applied_to(scores, threshold))
        for name, (source, scores) in splits.items()
        if source is not None and scores
    }
    summaries = {name: scores.summary() for name, (_, scores) in scored.items()}
    best, chose_epoch = record.best.summary(), sum("validation" in line for line in metrics) > 1
    warnings = []
    if "validation" in summaries:
        best = best and {**summaries["validation"], "step": step}
        warnings = [*state.cautions, *warnings_about(setup.task, summaries["validation"])]
    summary: dict[str, Any] = {
        "steps": state.step,
        "validation": last and latest.applied_to(last, threshold).summary(),
        "best": best and {**best, "chose_epoch": chose_epoch},
        "test": summaries.get("test"),
        "warnings": warnings,
        "seconds": setup.device.cluster.broadcast(stopwatch.read()),
        **suspects.by_split(state.suspects),
    }
    if state.continued and "validation" in scored:
        summary["continued"] = with_score_after(state.continued, *scored["validation"])
    text = json.dumps(summary, indent=1) + "\n"
    for warning in warnings:
        log.warning(warning)
    if record.folder:
        record.folder.write("summary.json", text)
        trained, others = setup.trained, setup.supervision.models
        results = Results(
            trained,
            scored,
            metrics,
            step,
            chose_epoch,
            state.cautions,
            data.train,
            state.suspects,
            {**others, setup.supervision.role: trained} if others else {},
            state.stated,
            calibration,
            continued=summary.get("continued"),
        )
        try:
            if state.suspects:
                record.folder.write(suspects.PAGE, suspects.review_page(results, data.corrections))
            with setup.holding(weights):
                trained.classifier.eval()
                record.folder.write("report.html", render(results))
        except Exception as error:  # the weights are safe, and matter more
            log.warning(f"The report could not be written: {first_line(error)}.")
    return json.loads(text), metrics
