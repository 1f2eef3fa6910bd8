"""Scoring a trained model on a dataset."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.api import splits
from headrace.api.outputs import require_room, write_page
from headrace.datasets.factory import Dataset
from headrace.datasets.sources.splits import SPLIT_WORDS
from headrace.evaluation.inference import device_for, evaluate
from headrace.evaluation.trained import Trained
from headrace.models.labels import are_synsets


class Validation(NamedTuple):
    summary: dict[str, Any]
    chose_epoch: bool
    """Whether the run picked these weights by their score on these images."""


def validate(
    trained: Trained,
    stated: Mapping[str, Any],
    split: str | None,
    report: str | os.PathLike[str] | None = None,
    alone: bool = True,
) -> Validation:
    """Unless `alone`, every process of a launcher calls this."""
    if report:
        require_room(report)
    dataset = splits.dataset_for(trained, stated)
    split = split or splits.default_split(trained, dataset, stated)
    source = splits.split_for(trained, dataset, split, stated)
    if are_synsets(source.classes) and not trained.config.run_dir and "exif_rotation" not in stated:
        source.exif_rotation = False  # as in every published ImageNet figure
    source = trained.task.align(source)
    with device_for(trained, alone) as device:
        scores = evaluate(device, trained, source)

    split = SPLIT_WORDS[split.lower()]
    chose_epoch = _chose_epoch(trained, dataset, split)
    if report and device.cluster.rank == 0:
        from headrace.reports.run import Results, render

        is_test = split == "test" and not chose_epoch
        results = Results(
            trained,
            {"test" if is_test else "validation": (source, scores)},
            step=trained.step,
            chose_epoch=chose_epoch,
            training_set=source if splits.is_training_set(trained, source) else None,
            calibration=trained.calibration,
        )
        write_page(report, render(results))
    return Validation(scores.summary(), chose_epoch)


def _chose_epoch(trained: Trained, dataset: Dataset, split: str) -> bool:
    config = trained.config
    was_picked = (
        config.validation_mode == "during"
        and config.epochs + config.linear_probe > 1
        and not trained.is_latest
    )
    is_validation = split == "validation" or (split == "test" and dataset.test_is_validation)
    return was_picked and is_validation and splits.is_split_as_in_run(trained, dataset)
