"""Predictions and embeddings for every image of a source, shared among a launcher's processes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from headrace.api.outputs import output_file, require_room
from headrace.datasets.parallel import progress
from headrace.datasets.sources.base import Source
from headrace.errors import CorruptImage, SettingsError
from headrace.evaluation import inference
from headrace.evaluation.answers import UNREADABLE, Assessor, statuses
from headrace.evaluation.features import features_of
from headrace.evaluation.heat_maps import explain
from headrace.evaluation.trained import Trained
from headrace.tasks.base import Columns


class Predictions(NamedTuple):
    records: Iterator[dict[str, Any]]
    """What `predict --json` prints for each image. Each is made when it is asked for."""
    unreadable: list[str]
    columns: Columns


def predict(
    trained: Trained,
    source: Source,
    count: int | None,
    with_ids: bool,
    least: float | None = None,
    in_full: bool = False,
) -> Predictions:
    """`count` is `--top-k`. A dataset's images come `with_ids`, and by default with one class.

    With `least`, the confidence that an answer needs, each has a status, even if it is unreadable.
    `in_full`, the columns have all of each image's `predictions`.
    """
    task = trained.task

    def answers(outputs: Tensor, _: object = None) -> Columns:
        whole = {"predictions": task.predictions(outputs).numpy()} if in_full else {}
        return {**task.answers(outputs, count, with_ids), **whole}

    if least is None:
        with inference.device_for(trained, alone=False) as device:
            valid, found = inference.infer(device, trained, source, answers)
    else:
        found = assess(trained, source, least, alone=False, more=answers)
        valid = found["status"] != UNREADABLE

    def record(index: int) -> dict[str, Any]:
        row = {name: values[index] for name, values in found.items()}
        return {
            **({"id": source.id(index)} if with_ids else {}),
            "file": source.name(index),
            **(task.record(row, count, trained.threshold) if valid[index] else {}),
            **({} if least is None else {"status": row["status"]}),
        }

    listed = np.flatnonzero(valid | (least is not None)).tolist()
    return Predictions(map(record, listed), _names(source, ~valid), found)


def assess(
    trained: Trained,
    source: Source,
    least: float,
    alone: bool,
    more: Callable[[Tensor], Columns] = lambda outputs: {},
) -> Columns:
    """Each image's `label`, `confidence`, `novelty` and `status`, and `more` of its outputs."""
    assessor = Assessor(trained)

    def reduce(joined: Tensor, _: object) -> Columns:
        outputs, novelty = assessor.split(joined)
        confidence, label = trained.task.predictions(outputs).amax(dim=1), outputs.argmax(dim=1)
        own = {"label": label.numpy(), "confidence": confidence.numpy(), "novelty": novelty}
        return {**own, **more(outputs)}

    with inference.device_for(trained, alone, python=True) as device:
        valid, found = inference.infer(
            device, replace(trained, classifier=assessor), source, reduce
        )
    cuts = least, trained.calibration.unknown_above
    status = statuses(found["confidence"], found["novelty"], *cuts)
    status[~valid] = UNREADABLE
    return {**found, "status": status}


def embed(trained: Trained, source: Source, output: str | os.PathLike[str]) -> dict[str, Any]:
    """Write an .npz of `embeddings`, `files` and `ids`; or an .npy of the first alone."""
    suffix = os.path.splitext(output)[1].lower()
    if suffix not in (".npz", ".npy"):
        raise SettingsError(f"Embeddings are written for NumPy. End {output} with .npz or .npy.")
    require_room(output)
    with inference.device_for(trained, alone=False, python=True) as device:
        valid, features = features_of(device, trained, source)
    features[~valid] = np.nan  # and not dropped, so that the rows stay those of the images
    files = _names(source, np.ones_like(valid))
    if device.cluster.rank == 0:
        with output_file(output) as file:
            if suffix == ".npy":
                np.save(file, features)
            else:
                ids = [source.id(index) for index in range(len(source))]
                np.savez(file, embeddings=features, files=files, ids=ids)
    return {
        "output": os.fspath(output),
        "shape": list(features.shape),
        "files": files,
        "problems": [f"{name} could not be read." for name in _names(source, ~valid)],
    }


def _names(source: Source, chosen: np.ndarray) -> list[str]:
    return [source.name(index) for index in np.flatnonzero(chosen).tolist()]


def write_heat_maps(trained: Trained, source: Source, folder: str | os.PathLike[str]) -> None:
    """A PNG for each readable image, numbered in order, since two may have one name."""
    for index in progress(range(len(source)), len(source), "Drawing heat maps", "image"):
        stem = re.sub(r"[^\w.-]+", "_", Path(source.name(index)).stem)[:100]
        with contextlib.suppress(CorruptImage):
            picture = explain(trained, source[index][0]).overlay()
            with output_file(Path(folder, f"{index:04d}-{stem}.png")) as file:
                picture.save(file, "PNG")
