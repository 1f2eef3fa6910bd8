"""The file in which the kernel keeps seek points, and its share of the cache."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.datasets.decode import native
from headrace.storage.base import StorageError
from headrace.storage.cache_folder import cache_is_temporary
from headrace.storage.disk_cache import DiskCache

log = logging.getLogger(__name__)

NAME = "seek points 1"
"""Raise the number when the kernel places or stores its points in another way."""
INDEX_BYTES = 32 << 20
"""As in kernel.h. It has slots for four million images, and is sparse until they are used."""
GRANT = 4 << 20


def keep_seek_points(limit: int | None, has_use: bool = False) -> None:
    """Call this before each chunk is rendered. Without room, the kernel keeps them in memory."""
    if native.kernel():
        _store(limit, os.environ.get("HEADRACE_CACHE"), os.getpid()).top_up(has_use)


def find_seek_points(stored: Sequence[Any], limit: int | None) -> None:
    """Draw each JPEG's last pixel, on the way to which the kernel passes all its points."""
    jpegs = [each for each in stored if isinstance(each, memoryview) and each[:2] == b"\xff\xd8"]
    kernel, sizes = native.kernel(), np.zeros((len(jpegs), 2), np.int32)
    if kernel and jpegs:
        kernel.measure(jpegs, False, sizes)
        corners = np.column_stack([sizes - 1, np.tile([1, 1, 1, 1, 0, 0, 0], (len(jpegs), 1))])
        pixels = np.empty((len(jpegs), 1, 1, 3), np.uint8)
        keep_seek_points(limit, has_use=True)
        kernel.render(
            jpegs, corners.astype(np.int32), [pixels], b"\0", False, False, native.use_simd()
        )


class _Store:
    def __init__(self, limit: int | None) -> None:
        self._cache = DiskCache(NAME, limit, evicts=False)
        # A temporary cache would give each rank a store of its own, which a kill leaves behind.
        self._is_writable, self._is_full = False, cache_is_temporary()
        self._has_warned = False
        self._path = self._cache.path("store")
        _attach(os.devnull, os.O_RDONLY)
        with contextlib.suppress(OSError, StorageError):
            _attach(self._path, os.O_RDONLY)
            self._open_for_writing()

    def top_up(self, has_use: bool) -> None:
        """Nothing is made or reserved until there is a point to keep."""
        if not self._is_full and native.kernel().wants_room(0, GRANT, has_use):
            with contextlib.suppress(OSError, StorageError):
                if (self._is_writable or self._open_for_writing()) and self._cache.take(GRANT):
                    native.kernel().wants_room(GRANT, 0, False)
                    return
            self._is_full = True
        if has_use and self._is_full and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The cache has no room for all the seek points. Raise cache_size, or set "
                "HEADRACE_CACHE to a writable folder on a larger disk."
            )

    def _open_for_writing(self) -> bool:
        if not os.path.exists(self._path) or os.path.getsize(self._path) < INDEX_BYTES:
            if not (self._cache.could_hold(2 * INDEX_BYTES) and self._cache.take(INDEX_BYTES)):
                return False
            with open(self._path, "ab") as file:
                file.truncate(max(file.tell(), INDEX_BYTES))
        _attach(self._path, os.O_RDWR)
        self._is_writable = True
        return True


@functools.lru_cache(maxsize=1)
def _store(limit: int | None, folder: str | None, process: int) -> _Store:
    """A fork opens its own, as it would share its parent's position in the file."""
    return _Store(limit)


def _attach(path: str | bytes, flags: int) -> None:
    for descriptor, more in zip(_descriptors(), (0, os.O_APPEND)):
        opened = os.open(path, flags | more)
        os.dup2(opened, descriptor, inheritable=False)
        os.close(opened)
    native.kernel().use_store(*_descriptors())


@functools.lru_cache(maxsize=None)
def _descriptors() -> tuple[int, int]:
    """Never closed, or a decoding thread might write to whatever file took their numbers."""
    return os.open(os.devnull, os.O_RDONLY), os.open(os.devnull, os.O_RDONLY)
