"""The features of a source's images: from the cache where it has them, or else from the model."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import headrace
from headrace.backends.device import Device, Outputs
from headrace.config.launch import cores_per_process
from headrace.datasets.parallel import in_order, progress
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.map_style import MapSource
from headrace.errors import HeadraceError
from headrace.evaluation.feature_cache import FeatureCache, backbone_digest, image_digest
from headrace.evaluation.inference import infer, validation_stream
from headrace.evaluation.trained import Trained
from headrace.models.classifier import Classifier
from headrace.models.features import Embedder

log = logging.getLogger(__name__)


class Features(NamedTuple):
    valid: np.ndarray
    """False for a corrupt image, whose row means nothing."""
    values: np.ndarray
    """(images, features)"""


def features_of(
    device: Device,
    trained: Trained,
    source: Source,
    bfloat16: bool = False,
    should_stop: Callable[[], bool] | None = None,
) -> Features:
    """Every rank calls this, and gets every image's row. `bfloat16` is for a CPU.

    An image's features depend on the size of its batch, though not on its neighbours. So the last
    batch is padded, with or without the cache, and fewer images than one batch are not cached.
    """
    if not isinstance(trained.classifier, Classifier):
        raise HeadraceError(
            "Embeddings need a model's layers, and an export gives only its answers. Give the "
            "checkpoint that it came from."
        )
    embedder = replace(trained, classifier=Embedder(trained.classifier, bfloat16))
    batch_size = trained.config.micro_batch_size
    if len(source) < batch_size or not source.thread_safe:  # a user's dataset may be random
        return _computed(device, embedder, source, should_stop)

    example = _computed(device, embedder, _noise()).values
    features = Features(
        np.zeros(len(source), bool), np.zeros((len(source), example.shape[1]), np.float32)
    )
    cache = _cache_for(trained, source, example) if trained.config.feature_cache else None
    digests = _look_up(device, cache, source, batch_size, features) if cache else None
    missing = np.flatnonzero(~features.valid)
    if len(missing) < len(source):
        log.info(f"The feature cache has {features.valid.sum():,} of {len(source):,} images.")

    def store(batch: Outputs) -> None:
        if cache and digests is not None:
            own = missing[batch.position :][: len(batch.values)]
            rows = np.flatnonzero(batch.valid[: len(own)].numpy())
            cache.write(digests[own[rows]].tolist(), batch.values.numpy()[rows])

    if len(missing):
        padded = source.subset(np.pad(missing, (0, -len(missing) % batch_size), "edge"))
        for whole, part in zip(features, _computed(device, embedder, padded, should_stop, store)):
            whole[missing] = part[: len(missing)]
    return features


def _computed(
    device: Device,
    embedder: Trained,
    source: Source,
    should_stop: Callable[[], bool] | None = None,
    on_batch: Callable[[Outputs], None] | None = None,
) -> Features:
    valid, found = infer(
        device, embedder, source, lambda each, _: {"values": each.numpy()}, should_stop, on_batch
    )
    return Features(valid, found["values"])


def _noise() -> Source:
    return MapSource([(np.random.RandomState(0).randint(256, size=(61, 83, 3), dtype=np.uint8), 0)])


def _cache_for(trained: Trained, source: Source, example: np.ndarray) -> FeatureCache:
    """The features of a fixed `example` stand for what no setting shows: the model's code, and the
    arithmetic of this device and this torch. They also vary with precision and normalisation."""
    config = trained.config
    key = (
        headrace.__version__,
        backbone_digest(trained.classifier.get_submodule("model")),
        image_digest(example),
        str(validation_stream(trained, source).plan),
        source.pixels.non_default_pixels,
        config.micro_batch_size,
    )
    # Room is never made at the cost of the remote images that are being read.
    return FeatureCache(key, example.shape[1], config.cache_size, evicts=not source.is_remote)


def _look_up(
    device: Device, cache: FeatureCache, source: Source, batch_size: int, into: Features
) -> np.ndarray:
    """Fill in the rows that are cached, and return each image's digest. A rank looks for the
    batches that it would compute, since each machine may have its own cache."""
    cluster, threads = device.cluster, cores_per_process()
    batches = np.split(np.arange(len(source)), range(batch_size, len(source), batch_size))
    own = batches[cluster.rank :: cluster.size]
    digests = np.empty(len(source), object)

    def look_up(indices: np.ndarray) -> None:
        digests[indices] = names = [image_digest(stored) for stored in source.read(indices)]
        for index, values in zip(indices, cache.read(names)):
            if values is not None:
                into.valid[index], into.values[index] = True, values

    with contextlib.closing(source.prefetch(own)), ThreadPoolExecutor(threads) as pool:
        list(progress(in_order(pool, look_up, own, 2 * threads), len(own), "Hashing", "batch"))
    for column in (digests, *into) if cluster.size > 1 else ():
        for share in cluster.gather([(indices, column[indices]) for indices in own]):
            for indices, part in share:
                column[indices] = part
    return digests
