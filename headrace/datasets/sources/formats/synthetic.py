"""Datasets for measuring speed and trying recipes, with no files at hand."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from headrace.datasets.order import keys_for
from headrace.datasets.sources.base import Source
from headrace.hashing import derive

CLASSES = 1000
DISTINCT_JPEGS = 16
_NOISE_OFFSETS = 1 << 16


class _MadeUp(Source):
    def __init__(self, format: str, split: str, length: int) -> None:
        self.format, self.path = format, f"{format} data"
        self.classes = [str(label) for label in range(CLASSES)]
        keys = keys_for(np.arange(length), "label", split)
        self.labels = (keys % np.uint64(CLASSES)).astype(np.int32)


class GeneratedSource(_MadeUp):
    """Random pixels: each image is a different stretch of one long run of noise."""

    def __init__(self, split: str, length: int, size: int, format: str = "generated") -> None:
        super().__init__(format, split, length)
        self._shape, self._bytes = (size, size, 3), 3 * size * size
        words = keys_for(np.arange((self._bytes + _NOISE_OFFSETS) // 8 + 1), "noise", split)
        self._noise = words.astype("<u8").view(np.uint8)

    def read(self, indices: np.ndarray) -> list[Any]:
        starts = (indices * 40503 % _NOISE_OFFSETS).tolist()
        return [self._noise[s : s + self._bytes].reshape(self._shape) for s in starts]


class RepeatedSource(_MadeUp):
    """A few JPEGs in memory, over and over. Each is decoded afresh every time."""

    def __init__(self, split: str, length: int, jpegs: Sequence[Any] = ()) -> None:
        super().__init__("real", split, length)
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
