"""Scoring a classifier: every image once, on any number of processes."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from headrace.backends.device import Device, Logits
from headrace.backends.distributed.cluster import Cluster
from headrace.config.settings import Config
from headrace.datasets.factory import make_stream
from headrace.datasets.sources.base import Source, nothing_readable, relabelled
from headrace.errors import DatasetError, some_of
from headrace.models.labels import are_synsets
from headrace.models.weights import is_unnamed, same_classes
from headrace.train.scores import ROW, Scores
from headrace.train.scores import describe_score as describe_score

log = logging.getLogger(__name__)


class EvaluationStopped(Exception):
    """Raised on every rank together, once `should_stop` has said so on any."""


def evaluate(
    device: Device,
    classifier: nn.Module,
    config: Config,
    source: Source,
    should_stop: Callable[[], bool] | None = None,
) -> Scores:
    """Every rank calls this, all with a `should_stop` or all without."""
    multi_label = source.labels.ndim == 2

    def score(logits: Logits) -> tuple[np.ndarray, ...]:
        indices = logits.position + np.arange(len(logits.values))
        rows = score_rows(logits.values, torch.from_numpy(source.labels[indices]))
        rows["index"] = indices
        return (rows, logits.values.sigmoid().numpy()) if multi_label else (rows,)

    with contextlib.closing(logits_of(device, classifier, config, source)) as batches:
        polled = _until_stopped(batches, device.cluster, should_stop) if should_stop else batches
        valid, rows, *probabilities = collect(polled, score, device.cluster, len(source))
    if not valid.any():
        raise nothing_readable(source)
    kept = slice(None) if valid.all() else valid  # a slice copies nothing
    return Scores(
        source.classes,
        rows[kept],
        source.labels[kept],
        np.flatnonzero(~valid),
        probabilities[0][kept] if multi_label else None,
        config.threshold,
    )


def logits_of(
    device: Device, classifier: nn.Module, config: Config, source: Source
) -> Generator[Logits, None, None]:
    """Images always travel as bytes here, so that a score does not depend on how training's did."""
    config = replace(config, eight_bit_io=True)
    hidden = True if device.cluster.rank else None
    with tqdm(
        desc="Classifying", total=len(source), leave=False, unit="image", delay=1, disable=hidden
    ) as bar:
        for logits in device.classify(classifier, config, make_stream(config, source, train=False)):
            bar.update(min(len(logits.values) * device.cluster.size, len(source) - bar.n))
            yield logits


def collect(
    batches: Iterator[Logits],
    reduce: Callable[[Logits], Sequence[np.ndarray]],
    cluster: Cluster,
    length: int,
) -> list[np.ndarray]:
    """Which samples were readable, then each array that `reduce` makes of a batch, for all the
    ranks' samples in the dataset's order."""
    own = [(each.position, (each.valid.numpy().copy(), *reduce(each))) for each in batches]
    parts = sorted((part for share in cluster.gather(own) for part in share), key=lambda p: p[0])
    bounds = np.cumsum([0, *(len(arrays[0]) for _, arrays in parts)]).tolist()
    assert bounds == [*(position for position, _ in parts), length], "an image was lost or doubled"
    return [np.concatenate(column) for column in zip(*(arrays for _, arrays in parts))]


def _until_stopped(
    batches: Iterator[Logits], cluster: Cluster, should_stop: Callable[[], bool]
) -> Iterator[Logits]:
    """A rank that has run out of batches goes on voting, or the others would wait for it."""
    while True:
        batch = next(batches, None)
        votes = torch.tensor([int(should_stop()), int(batch is not None)])
        stopping, working = cluster.sum(votes).tolist()
        if not working:
            return
        if stopping:
            raise EvaluationStopped
        if batch is not None:
            yield batch


def score_rows(logits: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
    """A `ROW` for each sample, but for its index."""
    rows = np.zeros(len(logits), ROW)
    five = logits.topk(min(5, logits.shape[1])).indices
    if labels.ndim == 2:
        best, predictions = logits.max(dim=1)
        losses = nn.functional.binary_cross_entropy_with_logits(
            logits, labels.float(), reduction="none"
        )
        rows["confidence"], rows["loss"] = best.sigmoid().numpy(), losses.mean(dim=1).numpy()
        first, among = labels.gather(1, predictions[:, None])[:, 0] > 0, labels.gather(1, five) > 0
    else:
        log_probabilities, known = logits.log_softmax(dim=1), labels.long()[:, None]
        best, predictions = log_probabilities.max(dim=1)
        rows["confidence"] = best.exp().numpy()
        rows["loss"] = -log_probabilities.gather(1, known)[:, 0].numpy()
        first, among = predictions == labels, five == known
    rows["prediction"], rows["top1"] = predictions.numpy(), first.numpy()
    rows["top5"] = (first | among.any(dim=1)).numpy()
    return rows


def under_classes(
    source: Source, classes: Sequence[str], multi_label: bool | None = None
) -> Source:
    """The source with the labels that a model of these classes uses, matched by name.

    `multi_label` is the model's kind, where that may differ from the source's.
    """
    source = _by_name(source, classes)
    if multi_label in (None, source.multi_label):
        return source
    view = source.subset(range(len(source)))
    if multi_label:
        view.labels = np.zeros((len(source), len(classes)), np.uint8)
        view.labels[np.arange(len(source)), source.labels] = 1
    elif (source.labels.sum(axis=1) == 1).all():
        view.labels = source.labels.argmax(axis=1).astype(np.int32)
    else:
        raise DatasetError(
            f"{source.path} is multi-label, and the model gives each image one class. Choose a "
            "label_column with one class for each image, or train on this dataset."
        )
    return view


def _by_name(source: Source, classes: Sequence[str]) -> Source:
    if source.classes == list(classes):
        return source
    labels = {name: label for label, name in enumerate(classes)}
    used = [source.classes[label] for label in np.flatnonzero(source.label_counts())]
    unknown = [name for name in used if name not in labels]
    if not unknown:
        return relabelled(source, classes, [labels.get(name, 0) for name in source.classes])
    if are_synsets(classes) and all(
        n.isdecimal() and int(n) < len(classes) for n in source.classes
    ):
        log.info("The classes are named by number, and are taken for ImageNet's, counted from 0.")
        return relabelled(source, classes, [int(name) for name in source.classes])
    unnamed = source.format not in ("folder", "table") and is_unnamed(source.classes)
    if (unnamed and len(source.classes) <= len(classes)) or (
        is_unnamed(classes) and same_classes(classes, source.classes)
    ):
        log.info("The classes are not named on both sides, so they are matched by number.")
        return relabelled(source, classes, range(len(source.classes)))
    raise DatasetError(
        f"The model does not know these classes of {source.path}: {some_of(unknown)}. Its own are "
        f"{some_of(classes, 3)}. Name the classes as those are named, or fine-tune on them."
    )
