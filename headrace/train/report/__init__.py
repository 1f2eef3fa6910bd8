"""The page that says how good a model is, and helps to find out why. It needs no other file."""

from __future__ import annotations

import os

from headrace import pages
from headrace.config.recipes import to_yaml
from headrace.train.report import curves, examples, results, side_by_side
from headrace.train.report.evidence import Evidence

__all__ = ["Evidence", "render"]


def render(evidence: Evidence) -> str:
    """One process calls this, and the others need not wait for it."""
    config = evidence.trained.config
    return pages.page(
        os.path.basename((config.run_dir or config.model).rstrip("/")),
        _subtitle(evidence),
        results.headlines(evidence),
        side_by_side.models(evidence),
        results.by_class(evidence),
        examples.mistakes(evidence),
        examples.heat_maps(evidence),
        examples.suspects(evidence),
        curves.training(evidence.metrics),
        pages.details("Settings", pages.preformatted(to_yaml(config))),
    )


def _subtitle(evidence: Evidence) -> str:
    config, splits = evidence.trained.config, evidence.splits
    data = splits[0].source.path if splits else config.data_path or config.data
    weights = "the weights that predict uses"
    if evidence.step and evidence.metrics:
        weights += f", from update {evidence.step:,} of {evidence.metrics[-1]['step']:,}"
    elif evidence.step == 0 and evidence.metrics and evidence.metrics[-1]["step"]:
        weights += ", which are the linear probe's, since no later epoch scored higher"
    elif evidence.step:
        weights = f"the weights from update {evidence.step:,}"
    return f"{config.model} on {data}" + f": {weights}" * bool(evidence.metrics or evidence.step)
