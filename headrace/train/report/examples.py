"""Pictures: the worst mistakes, and the labels that look wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from headrace import pages
from headrace.datasets.sources.base import image_at
from headrace.errors import CorruptImage, some_of
from headrace.models.classifier import Classifier
from headrace.models.heat_maps import NoHeatMap, explain
from headrace.train.report.evidence import Evidence, Split

MISTAKES, SUSPECTS, HEAT_MAPS = 18, 30, 6


def mistakes(evidence: Evidence) -> str:
    if not evidence.splits:
        return ""
    split = evidence.splits[0]
    scores = split.scores
    wrong = np.flatnonzero(scores.wrong())
    worst = wrong[np.argsort(-scores.rows["loss"][wrong], kind="stable")[:MISTAKES]]
    pictures = []
    for row in worst.tolist():
        index = int(scores.rows["index"][row])
        caption = _verdict(evidence, split, row)
        with contextlib.suppress(CorruptImage):  # it has changed since it was scored
            image = image_at(split.source, index)
            pictures.append(pages.picture(image, *caption, file=split.source.name(index)))
    return pages.section("Worst mistakes", pages.gallery(pictures))


def suspects(evidence: Evidence) -> str:
    source, pictures = evidence.training_set, []
    for rank, each in enumerate(evidence.suspects[:SUSPECTS], 1):
        assert source is not None
        doubt = f", looks like {each['prediction']} ({each['probability']:.0%})"
        with contextlib.suppress(CorruptImage):
            image, file = image_at(source, each["index"]), source.name(each["index"])
            pictures.append(
                pages.picture(image, f"{rank}. ", pages.bold(each["label"]), doubt, file=file)
            )
    if not pictures:
        return ""
    how = (
        "Each training image was judged by a linear probe that had not seen its label. These "
        "disagree the most. Some are mislabelled, and others only hard. summary.json lists more."
    )
    return pages.section("Suspect labels", pages.paragraph(how), pages.gallery(pictures))


def heat_maps(evidence: Evidence) -> str:
    """Of the worst mistakes, and of the surest right answer in some of the classes."""
    trained = evidence.trained
    if not evidence.splits or not isinstance(trained.classifier, Classifier):
        return ""
    split = evidence.splits[0]
    rows, wrong = split.scores.rows, split.scores.wrong()
    by_loss = np.argsort(rows["loss"], kind="stable")
    right = by_loss[~wrong[by_loss]]
    surest = right[np.sort(np.unique(rows["prediction"][right], return_index=True)[1])]
    worst = by_loss[wrong[by_loss]][::-1][: HEAT_MAPS // 2]
    pictures = []
    for row in [*surest[: HEAT_MAPS - len(worst)], *worst]:
        index, said = int(rows["index"][row]), int(rows["prediction"][row])
        caption = (
            _verdict(evidence, split, row) if wrong[row] else [pages.bold(evidence.names[said])]
        )
        with contextlib.suppress(CorruptImage, NoHeatMap):
            image = explain(trained, image_at(split.source, index), said).overlay()
            pictures.append(pages.picture(image, *caption, file=split.source.name(index)))
    if not pictures:
        return ""
    how = "Each image as the model saw it, bright where it spoke for the model's answer."
    return pages.section("Heat maps", pages.paragraph(how), pages.gallery(pictures))


def _verdict(evidence: Evidence, split: Split, row: int) -> list[str]:
    scores, names = split.scores, evidence.names
    if scores.probabilities is None:
        said, confidence = scores.rows["prediction"][row], scores.rows["confidence"][row]
        return [
            pages.bold(names[scores.labels[row]]),
            f", taken for {names[said]} ({confidence:.0%})",
        ]
    labelled = np.flatnonzero(scores.labels[row])
    found = np.flatnonzero(scores.probabilities[row] >= scores.threshold)
    return [pages.bold(_listed(evidence, labelled)), f", taken for {_listed(evidence, found)}"]


def _listed(evidence: Evidence, labels: Iterable[int]) -> str:
    return some_of(evidence.names[label] for label in labels) or "no class"
