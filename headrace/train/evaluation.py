"""Scoring a classifier: every image once, on any number of processes."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from headrace.backends.device import Device, Logits
from headrace.config.settings import Config
from headrace.datasets.factory import make_stream
from headrace.datasets.loading.stream import SKIPPED
from headrace.datasets.sources.base import Source, relabelled
from headrace.errors import DatasetError, some_of
from headrace.models.weights import is_unnamed, same_classes

log = logging.getLogger(__name__)

_ROW = np.dtype(
    [
        ("index", "i8"),
        ("label", "i4"),
        ("guess", "i4"),
        ("confidence", "f4"),
        ("loss", "f4"),
        ("top5", "?"),
    ]
)


@dataclass(frozen=True)
class Scores:
    rows: np.ndarray
    """One for each image that could be read, in the dataset's order."""
    skipped: int

    def summary(self) -> dict[str, Any]:
        correct = int((self.rows["guess"] == self.rows["label"]).sum())
        loss = float(self.rows["loss"].mean(dtype=np.float64))
        return {
            "samples": len(self.rows),
            "skipped": self.skipped,
            "top1_correct": correct,
            "top1": correct / len(self.rows),
            "top5": float(self.rows["top5"].mean()),
            "loss": loss if math.isfinite(loss) else None,
        }


def describe_score(score: dict[str, Any]) -> str:
    skipped = f", {score['skipped']:,} skipped" if score["skipped"] else ""
    return f"top-1 {score['top1']:.1%} ({score['top1_correct']:,} of {score['samples']:,}{skipped})"


def logits_of(
    device: Device, classifier: nn.Module, config: Config, source: Source
) -> Iterator[Logits]:
    """Images always travel as bytes here, so that a score does not depend on how training's did."""
    config = replace(config, eight_bit_io=True)
    hidden = True if device.cluster.rank else None
    with tqdm(
        None, "Classifying", len(source), False, unit="image", delay=1, disable=hidden
    ) as bar:
        for logits in device.classify(classifier, config, make_stream(config, source, train=False)):
            bar.update(min(len(logits.labels) * device.cluster.size, len(source) - bar.n))
            yield logits


def evaluate(device: Device, classifier: nn.Module, config: Config, source: Source) -> Scores:
    own = [np.empty(0, _ROW), *map(_score, logits_of(device, classifier, config, source))]
    rows = np.concatenate(device.cluster.gather(np.concatenate(own)))
    rows = rows[rows["index"].argsort()]
    assert np.array_equal(rows["index"], np.arange(len(source))), "an image was lost or doubled"
    readable = rows[rows["label"] != SKIPPED]
    if not len(readable):
        raise DatasetError(f"No image could be read. `headrace check {source.path}` says why.")
    return Scores(readable, len(rows) - len(readable))


def _score(logits: Logits) -> np.ndarray:
    position, labels, _, values = logits
    log_odds, known = values.log_softmax(dim=1), labels.clamp(min=0).long()[:, None]
    best, guesses = log_odds.max(dim=1)
    rows = np.empty(len(labels), _ROW)
    rows["index"] = position + np.arange(len(labels))
    rows["label"], rows["guess"], rows["confidence"] = labels, guesses, best.exp()
    rows["loss"] = -log_odds.gather(1, known)[:, 0]
    among = torch.topk(values, min(5, values.shape[1])).indices == known
    rows["top5"] = among.any(dim=1) | (guesses == labels)
    return rows


def under_classes(source: Source, classes: Sequence[str]) -> Source:
    """The source with the labels that a model of these classes uses, matched by name."""
    if source.classes == list(classes):
        return source
    labels = {name: label for label, name in enumerate(classes)}
    used = [source.classes[label] for label in np.unique(source.labels)]
    unknown = [name for name in used if name not in labels]
    if not unknown:
        return relabelled(source, classes, [labels.get(name, 0) for name in source.classes])
    unnamed = source.format != "folder" and is_unnamed(source.classes)
    if (unnamed and len(source.classes) <= len(classes)) or (
        is_unnamed(classes) and same_classes(classes, source.classes)
    ):
        log.info("The classes are not named on both sides, so they are matched by number.")
        return relabelled(source, classes, range(len(source.classes)))
    raise DatasetError(
        f"The model does not know these classes of {source.path}: {some_of(unknown)}. Its own are "
        f"{some_of(classes, 3)}. Name the classes as those are named, or fine-tune on them."
    )
