"""Pictures: the worst mistakes, and the labels that look wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from headrace import pages
from headrace.datasets.decode.pillow import decode
from headrace.datasets.sources.base import Source
from headrace.errors import CorruptImage, some_of
from headrace.train.report.evidence import Evidence, Split

MISTAKES = 18


def mistakes(evidence: Evidence) -> str:
    if not evidence.splits():
        return ""
    split = evidence.splits()[0]
    scores = split.scores
    wrong = np.flatnonzero(scores.wrong())
    worst = wrong[np.argsort(-scores.rows["loss"][wrong], kind="stable")[:MISTAKES]]
    pictures = []
    for row in worst.tolist():
        index = int(scores.rows["index"][row])
        caption = _verdict(evidence, split, row)
        with contextlib.suppress(CorruptImage):  # it has changed since it was scored
            image = _image(split.source, index)
            pictures.append(pages.picture(image, *caption, file=split.source.name(index)))
    return pages.section("Worst mistakes", pages.gallery(pictures))


def suspects(evidence: Evidence) -> str:
    return ""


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


def _image(source: Source, index: int) -> Image.Image:
    return decode(source.read(np.array([index]))[0], source.pixels)
