"""Predictions and embeddings for every image of a source, shared among a launcher's processes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.api.outputs import output_file, require_room
from headrace.datasets.parallel import progress
from headrace.datasets.sources.base import Source
from headrace.errors import CorruptImage, SettingsError
from headrace.evaluation import inference
from headrace.evaluation.features import features_of
from headrace.evaluation.heat_maps import explain
from headrace.evaluation.trained import Trained


class Predictions(NamedTuple):
    records: Iterator[dict[str, Any]]
    """For each readable image, what `predict --json` prints. Each is made when it is asked for."""
    unreadable: list[str]


def predict(trained: Trained, source: Source, count: int | None, with_ids: bool) -> Predictions:
    """`count` is `--top-k`. A dataset's images come `with_ids`, and by default with one class."""
    task = trained.task
    with inference.device_for(trained, alone=False) as device:
        valid, answers = inference.infer(
            device, trained, source, lambda outputs, _: task.answers(outputs, count, with_ids)
        )

    def record(index: int) -> dict[str, Any]:
        row = {name: values[index] for name, values in answers.items()}
        return {
            **({"id": source.id(index)} if with_ids else {}),
            "file": source.name(index),
            **task.record(row, count, trained.config.threshold),
        }

    return Predictions(map(record, np.flatnonzero(valid).tolist()), _names(source, ~valid))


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
