"""Samples from a dataset, prepared as `validate` prepares them."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from headrace.config.sections.loading import LoadingSpec
from headrace.datasets.loading.updates import make_loader
from headrace.datasets.sources.base import Selection, Source, nothing_readable
from headrace.evaluation.inference import validation_stream
from headrace.evaluation.trained import Trained
from headrace.export.inputs.samples import (
    MOST_FOR_CALIBRATION,
    Data,
    Samples,
    divide,
    shuffled_rows,
)

log = logging.getLogger(__name__)


def read_images(
    trained: Trained, train: Source, validation: Source | None, most_verified: int, labelled: bool
) -> Data:
    if validation is None:
        log.info(f"{train.path} has one split, so a part calibrates and the rest verifies.")
        validation, rows = train, divide(len(train), most_verified)
    else:
        rows = (
            shuffled_rows(len(train))[:MOST_FOR_CALIBRATION],
            shuffled_rows(len(validation))[:most_verified],
        )
    calibration, verification = _read(trained, train, rows[0]), _read(trained, validation, rows[1])
    if not verification.size:
        raise nothing_readable(validation)
    return Data(calibration, verification if labelled else verification._replace(labels=None))


def _read(trained: Trained, source: Source, rows: np.ndarray) -> Samples:
    images = np.empty((len(rows), 3, *trained.preprocessing.size), np.uint8)
    valid = np.empty(len(rows), bool)
    if len(rows):
        spec = replace(trained.config.spec(LoadingSpec), replicas=1, gradient_accumulation=1)
        stream = validation_stream(trained, Selection(source, rows))
        with make_loader(spec, stream, 0, 1, drop_last=False) as loader:
            for position, pixels, _, sound in loader.micro_batches(0):
                span = slice(position, position + len(sound))
                images[span], valid[span] = pixels.numpy(), sound.numpy()
    return Samples([images], source.labels[rows]).rows(np.flatnonzero(valid))
