"""Each image's features on disk, under a hash of its content and of all that made them."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.datasets.decode.pillow import Rendered
from headrace.datasets.sources.base import stored_bytes
from headrace.models.features import logit_layers
from headrace.storage.disk_cache import DiskCache

CHECKSUM_BYTES = 4


class FeatureCache:
    """An entry is a row of float32 and its checksum, so a damaged one is an absent one."""

    def __init__(self, key: Iterable[object], width: int, limit: int | None, evicts: bool) -> None:
        """`key` is all that the features depend on, besides the image."""
        self._disk = DiskCache(f"features {list(key)!a}", limit, evicts)
        self._size = 4 * width

    def read(self, digests: Sequence[str]) -> list[np.ndarray | None]:
        entries = self._disk.read([(name, 0, self._size + CHECKSUM_BYTES) for name in digests])
        return [
            np.frombuffer(entry[: self._size], np.float32)
            if entry is not None and _checksum(entry[: self._size]) == entry[self._size :]
            else None
            for entry in entries
        ]

    def write(self, digests: Sequence[str], features: np.ndarray) -> None:
        rows = (row.tobytes() for row in features)
        self._disk.write_each({name: row + _checksum(row) for name, row in zip(digests, rows)})


def image_digest(stored: Any) -> str:
    """Of what `Source.read` gave."""
    form = (stored.shape, stored.dtype) if isinstance(stored, np.ndarray) else None
    digest = hashlib.sha256(repr((form, isinstance(stored, Rendered))).encode())
    digest.update(stored_bytes(stored))
    return digest.hexdigest()[:32]


def backbone_digest(model: nn.Module) -> str:
    """Of all the weights but the last layer's, so that it outlasts a change of classes."""
    head = {id(each) for layer in logit_layers(model) for each in layer.parameters()}
    digest = hashlib.sha256()
    for value in model.state_dict(keep_vars=True).values():
        if isinstance(value, torch.Tensor) and id(value) not in head:
            digest.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _checksum(row: Any) -> bytes:
    return zlib.crc32(row).to_bytes(CHECKSUM_BYTES, "little")
