"""A trained model on every image of a source, each once, on any number of processes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import ContextManager

import numpy as np
import torch
from tqdm.auto import tqdm

from headrace.backends import open_device
from headrace.backends.device import Device, Outputs
from headrace.backends.distributed.cluster import Cluster
from headrace.config.sections.execution import ExecutionSpec
from headrace.datasets.factory import make_stream
from headrace.datasets.loading.stream import Stream
from headrace.datasets.sources.base import Source, nothing_readable
from headrace.evaluation.calibration import score_at, without_temperature
from headrace.evaluation.trained import Trained
from headrace.tasks.base import Columns, Scores

MOST_KEPT_OUTPUTS = 64_000_000


class EvaluationStopped(Exception):
    """Raised on every rank together, once `should_stop` has said so on any."""


def device_for(trained: Trained, alone: bool, python: bool = False) -> ContextManager[Device]:
    return open_device(trained.config.spec(ExecutionSpec), alone, python)


def evaluate(
    device: Device,
    trained: Trained,
    source: Source,
    should_stop: Callable[[], bool] | None = None,
    keep_outputs: bool = False,
) -> Scores:
    """`source` is aligned with the task. Outputs are kept for a temperature, if they are few."""
    task, temperature = trained.task, trained.calibration.temperature
    keep_outputs &= task.has_classes and len(source) * len(task.classes) <= MOST_KEPT_OUTPUTS

    def score(outputs: torch.Tensor, indices: np.ndarray) -> Columns:
        raw, labels = outputs * factor, torch.from_numpy(source.labels[indices])
        kept = {"outputs": raw.numpy()} if keep_outputs else {}
        return {**score_at(task, raw, labels, temperature), **kept}

    with without_temperature(trained.raw_head, temperature) as factor:
        return scores_of(trained, source, *infer(device, trained, source, score, should_stop))


def scores_of(trained: Trained, source: Source, valid: np.ndarray, columns: Columns) -> Scores:
    """From what `Task.score` gave for every image."""
    columns = {**columns, "index": np.arange(len(source))}
    if not valid.any():
        raise nothing_readable(source)
    kept = slice(None) if valid.all() else valid  # a slice copies nothing
    columns = {name: values[kept] for name, values in columns.items()}
    skipped = np.flatnonzero(~valid)
    return Scores(trained.task, columns, source.labels[kept], skipped, trained.threshold)


def infer(
    device: Device,
    trained: Trained,
    source: Source,
    reduce: Callable[[torch.Tensor, np.ndarray], Columns],
    should_stop: Callable[[], bool] | None = None,
    on_batch: Callable[[Outputs], None] | None = None,
) -> tuple[np.ndarray, Columns]:
    """Which images were readable, and what `reduce` makes of each batch's outputs and indices.

    Every rank calls this, all with a `should_stop` or all without, and gets every image's row.
    """
    own, cluster = [], device.cluster
    with contextlib.closing(outputs_of(device, trained, source)) as batches:
        for batch in _until_stopped(batches, cluster, should_stop) if should_stop else batches:
            if on_batch:
                on_batch(batch)
            columns = reduce(batch.values, batch.position + np.arange(len(batch.values)))
            own.append((batch.position, {**columns, "valid": batch.valid.numpy().copy()}))
    gathered = sorted((part for share in cluster.gather(own) for part in share), key=lambda p: p[0])
    positions, parts = zip(*gathered)
    bounds = np.cumsum([0, *(len(part["valid"]) for part in parts)]).tolist()
    assert bounds == [*positions, len(source)], "an image was lost or doubled"
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return joined.pop("valid"), joined


def validation_stream(trained: Trained, source: Source) -> Stream:
    """Images always travel as bytes here, so that a score does not depend on how training's did."""
    return make_stream(replace(trained.config, eight_bit_io=True), source, train=False)


def outputs_of(device: Device, trained: Trained, source: Source) -> Generator[Outputs, None, None]:
    spec, hidden = trained.config.spec(ExecutionSpec), True if device.cluster.rank else None
    with tqdm(
        desc="Predicting", total=len(source), leave=False, unit="image", delay=1, disable=hidden
    ) as bar:
        for batch in device.infer(trained.classifier, spec, validation_stream(trained, source)):
            bar.update(min(len(batch.values) * device.cluster.size, len(source) - bar.n))
            yield batch


def _until_stopped(
    batches: Iterator[Outputs], cluster: Cluster, should_stop: Callable[[], bool]
) -> Iterator[Outputs]:
    """A rank that has run out of batches goes on voting, or the others would wait for it."""
    while True:
        batch = next(batches, None)
        stopping, working = cluster.any(should_stop(), batch is not None)
        if not working:
            return
        if stopping:
            raise EvaluationStopped
        if batch is not None:
            yield batch
