"""Datasets for measuring speed and trying recipes, with no files at hand."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.sections.data import DataSpec
from headrace.datasets.order import keys_for
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.numbers import target_names
from headrace.hashing import derive

CLASSES, GRADES, FLAGS = 1000, 5, 20
DISTINCT_JPEGS = 16
_NOISE_OFFSETS = 1 << 16


class _MadeUp(Source):
    def __init__(self, spec: DataSpec, split: str, length: int) -> None:
        self.format, self.path, kind = spec.data, f"{spec.data} data", spec.label_kind
        keys = keys_for(np.arange(length), "label", split)
        count = {"grade": GRADES, "flags": FLAGS}.get(kind or "", CLASSES)
        stated = [name.strip() for each in spec.class_order for name in each.split(",")]
        self.classes = stated or [str(label) for label in range(count)]
        self.labels = (keys % np.uint64(len(self.classes))).astype(np.int32)
        if kind == "flags":
            self.labels = (keys[:, None] >> np.arange(FLAGS, dtype=np.uint64)).astype(np.uint8) & 1
        elif kind == "numbers":
            self.task, self.classes, self.labels = (
                spec.task,
                target_names(1),
                keys[:, None] / 2.0**64,
            )


class GeneratedSource(_MadeUp):
    """Random pixels: each image is a different stretch of one long run of noise."""

    def __init__(self, spec: DataSpec, split: str, length: int, size: int) -> None:
        super().__init__(spec, split, length)
        self._shape, self._bytes = (size, size, 3), 3 * size * size
        words = keys_for(np.arange((self._bytes + _NOISE_OFFSETS) // 8 + 1), "noise", split)
        self._noise = words.astype("<u8").view(np.uint8)

    def read(self, indices: np.ndarray) -> list[Any]:
        starts = (indices * 40503 % _NOISE_OFFSETS).tolist()
        return [self._noise[s : s + self._bytes].reshape(self._shape) for s in starts]


class RepeatedSource(_MadeUp):
    """A few JPEGs in memory, over and over. Each is decoded afresh every time."""

    def __init__(self, spec: DataSpec, split: str, length: int, jpegs: Sequence[Any] = ()) -> None:
        super().__init__(spec, split, length)
        self._jpegs = list(jpegs) or [photo_like_jpeg(i) for i in range(DISTINCT_JPEGS)]

    def read(self, indices: np.ndarray) -> list[Any]:
        return [self._jpegs[index % len(self._jpegs)] for index in indices.tolist()]


def photo_like_jpeg(seed: int, size: tuple[int, int] = (500, 375)) -> bytes:
    """Noise at every scale. At the default size it is, like most of ImageNet, 4:4:4 baseline
    and about 110 kB."""
    random = np.random.default_rng(derive("photo", seed))
    total = np.zeros((size[1], size[0], 3), np.float32)
    for cell, strength in ((128, 0.45), (32, 0.3), (8, 0.17), (3, 0.08)):
        shape = size[1] // cell + 2, size[0] // cell + 2
        layer = 170 * random.random((*shape, 1)) + 85 * random.random((*shape, 3))
        smooth = Image.fromarray(layer.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
        total += 2 * strength * (np.asarray(smooth, np.float32) - 128)
    total += 128 + random.normal(0, 4, (size[1], size[0], 1))
    jpeg = io.BytesIO()
    image = Image.fromarray(total.clip(0, 255).astype(np.uint8))
    image.save(jpeg, "JPEG", quality=96, subsampling=0)
    return jpeg.getvalue()
