"""Samples from a dataset, prepared as `validate` prepares them."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.factory import make_stream
from headrace.datasets.loading.updates import make_loader
from headrace.datasets.sources.base import Selection, Source, nothing_readable
from headrace.export.inputs.samples import (
    MOST_FOR_CALIBRATION,
    Data,
    Samples,
    divide,
    shuffled_rows,
)

log = logging.getLogger(__name__)


def read_images(
    config: Config, train: Source, validation: Source | None, most_verified: int, labelled: bool
) -> Data:
    if validation is None:
        log.info(f"{train.path} has one split, so a part calibrates and the rest verifies.")
        validation, rows = train, divide(len(train), most_verified)
    else:
        rows = (
            shuffled_rows(len(train))[:MOST_FOR_CALIBRATION],
            shuffled_rows(len(validation))[:most_verified],
        )
    calibration, verification = _read(config, train, rows[0]), _read(config, validation, rows[1])
    if not verification.size:
        raise nothing_readable(validation)
    return Data(calibration, verification if labelled else verification._replace(labels=None))


def _read(config: Config, source: Source, rows: np.ndarray) -> Samples:
    images = np.empty((len(rows), 3, *config.spec(PreprocessingSpec).size), np.uint8)
    labels = np.empty((len(rows), *source.labels.shape[1:]), np.int64)
    valid = np.empty(len(rows), bool)
    if len(rows):
        config = replace(config, eight_bit_io=True, replicas=1, gradient_accumulation=1)
        stream = make_stream(config, Selection(source, rows), train=False)
        with make_loader(config, stream, 0, 1, drop_last=False) as loader:
            for position, pixels, numbers, sound in loader.micro_batches(0):
                span = slice(position, position + len(numbers))
                images[span], labels[span] = pixels.numpy(), numbers.numpy()
                valid[span] = sound.numpy()
    return Samples([images], labels).rows(np.flatnonzero(valid))
