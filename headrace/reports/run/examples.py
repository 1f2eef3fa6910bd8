"""Pictures: the worst mistakes, and heat maps."""

from __future__ import annotations

import contextlib

import numpy as np

from headrace.datasets.sources.base import image_at
from headrace.errors import CorruptImage
from headrace.evaluation.heat_maps import NoHeatMap, explain
from headrace.models.classifier import Classifier
from headrace.reports import pages
from headrace.reports.run.results import Results, Split

MISTAKES, HEAT_MAPS = 18, 6


def mistakes(results: Results) -> str:
    if not results.splits:
        return ""
    split, task = results.splits[0], results.trained.task
    pictures = []
    for rank, row in enumerate(_worst(split, MISTAKES), 1):
        index = int(split.scores.columns["index"][row])
        caption = f"#{rank} ", *_caption(split, row), f"; {task.error_text(split.scores, row)}"
        with contextlib.suppress(CorruptImage):  # it has changed since it was scored
            image = image_at(split.source, index)
            pictures.append(pages.picture(image, *caption, file=split.source.name(index)))
    how = (
        f"The worst {len(pictures)} of the {len(split.scores.labels):,} {split.name} images, "
        f"{task.errors_order}. The label is in bold."
    )
    return pages.section(
        task.errors_title, pages.paragraph(how) if pictures else "", pages.gallery(pictures)
    )


def heat_maps(results: Results) -> str:
    """Of the worst mistakes, and of the surest right answer in some of the classes."""
    trained = results.trained
    if not results.splits or not isinstance(trained.classifier, Classifier):
        return ""
    split = results.splits[0]
    columns, worst = split.scores.columns, _worst(split, HEAT_MAPS // 2)
    by_loss = np.argsort(columns["loss"], kind="stable")
    right = by_loss[trained.task.errors(split.scores)[by_loss] == 0]
    surest = right[np.sort(np.unique(columns["output"][right], return_index=True)[1])]
    pictures = []
    for row in [*surest[: HEAT_MAPS - len(worst)], *worst]:
        index, said = int(columns["index"][row]), int(columns["output"][row])
        caption = _caption(split, row)
        with contextlib.suppress(CorruptImage, NoHeatMap):
            image = explain(trained, image_at(split.source, index), said).overlay()
            pictures.append(pages.picture(image, *caption, file=split.source.name(index)))
    if not pictures:
        return ""
    how = (
        "Which parts of each image drove the prediction: the brighter, the more. First come some "
        "of the best answers, and then the worst."
    )
    return pages.section("Heat maps", pages.paragraph(how), pages.gallery(pictures))


def _worst(split: Split, count: int) -> list[int]:
    errors = split.scores.task.errors(split.scores)
    return np.argsort(-errors, kind="stable")[: min(count, (errors > 0).sum())].tolist()


def _caption(split: Split, row: int) -> list[str]:
    label, answer = split.scores.task.caption(split.scores, row)
    return [pages.bold(label), f", {answer}"]
