"""Batch memory that is used again, but only once the caller has let go of it."""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Callable

import numpy as np
import torch

SMALLEST = 1 << 18  # the allocator already reuses less than this
SPARE_BYTES = 1 << 28


def pageable_block(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def pinned_block(size: int) -> memoryview:
    """Memory from which a GPU copies by itself. It needs CUDA."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy().data


class BufferPool:
    """Fresh pages cost the system more to map and clear than an image costs to resize."""

    def __init__(self, new_block: Callable[[int], memoryview] = pageable_block) -> None:
        self._new_block = new_block
        self._spare: collections.deque[memoryview] = collections.deque()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if not SMALLEST <= size <= SPARE_BYTES:
            return np.empty(shape, dtype)
        block = self._take(size)
        # Every view and tensor of the batch keeps this array alive.
        lease = np.frombuffer(block, dtype)
        weakref.finalize(lease, _give_back, weakref.ref(self._spare), block).atexit = False
        return lease.reshape(shape)

    def clear(self) -> None:
        self._spare = collections.deque()

    def _take(self, size: int) -> memoryview:
        """The latest to come back is the likeliest to be in cache."""
        spare = self._spare
        with contextlib.suppress(IndexError):  # another iteration has taken the last
            for _ in range(len(spare)):
                block = spare.pop()
                if len(block) == size:
                    return block
                spare.appendleft(block)
        return self._new_block(size)


def _give_back(pool: weakref.ref[collections.deque[memoryview]], block: memoryview) -> None:
    spare = pool()
    if spare is not None and sum(map(len, spare.copy())) + len(block) <= SPARE_BYTES:
        spare.append(block)
