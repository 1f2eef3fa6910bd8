"""The page that says how good a model is, and helps to find out why. It needs no other file."""

from __future__ import annotations

import os

from headrace.reports import pages
from headrace.reports.run import (
    confidence,
    curves,
    examples,
    scores,
    settings,
    side_by_side,
    suspects,
)
from headrace.reports.run.results import Results
from headrace.urls import without_secrets

__all__ = ["Results", "render"]


def render(results: Results) -> str:
    """One process calls this, and the others need not wait for it."""
    config = results.trained.config
    return pages.page(
        os.path.basename(without_secrets(config.run_dir or config.model).rstrip("/")),
        _subtitle(results),
        scores.headlines(results),
        scores.earlier_run(results),
        side_by_side.models(results),
        scores.breakdowns(results),
        confidence.section(results),
        examples.mistakes(results),
        examples.heat_maps(results),
        suspects.section(results),
        curves.training(results.trained.task, results.metrics),
        settings.chosen_first(config.as_dict(), results.stated),
    )


def _subtitle(results: Results) -> str:
    config, splits = results.trained.config, results.splits
    data = splits[0].source.path if splits else without_secrets(config.data_path or config.data)
    weights = "the weights that predict uses"
    if results.step and results.metrics:
        weights += f", from update {results.step:,} of {results.metrics[-1]['step']:,}"
    elif results.step == 0 and results.metrics and results.metrics[-1]["step"]:
        weights += ", which are the linear probe's, since no later epoch scored higher"
    elif results.step:
        weights = f"the weights from update {results.step:,}"
    return f"{config.model} on {data}" + (f": {weights}" if results.metrics or results.step else "")
