"""Copying whole shards into the cache in large blocks, beside a shuffled epoch's small requests.

A request for each sample costs the client and the server more than decoding it does. As blocks
arrive, ever fewer samples need a request.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence

import filelock

from headrace.errors import DatasetError
from headrace.storage.base import Prefetch, Span

CONNECTIONS = 16
"""More are faster on a fast link. On a saturated one, they take bandwidth from the samples."""


class Download(Prefetch):
    def __init__(
        self, blocks: Sequence[Span], store: Callable[[Span], bool], lock: filelock.BaseFileLock
    ) -> None:
        """`store` returns whether there was room. `lock` is held, and is released on closing."""
        self._blocks, self._store, self._lock = collections.deque(blocks), store, lock
        for _ in range(CONNECTIONS):
            threading.Thread(target=self._copy, name="headrace-download").start()

    def close(self) -> None:
        self._blocks.clear()
        self._lock.release()

    def _copy(self) -> None:
        # An empty queue ends it. A fault that matters is reported by the reader of a sample.
        with contextlib.suppress(IndexError, DatasetError, OSError):
            # A loader that is never closed must not hold up the program's exit.
            while threading.main_thread().is_alive() and self._store(self._blocks.popleft()):
                pass
        self._blocks.clear()
