"""Copying whole shards into the cache in large blocks, beside a shuffled epoch's small requests.

A request for each sample costs the client and the server more than decoding it does. So the
bandwidth that the epoch leaves spare goes to blocks, and ever fewer samples need a request.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import filelock

from headrace.datasets.storage.base import Prefetch, Span
from headrace.datasets.storage.prefetching import Backlog
from headrace.errors import DatasetError

BLOCK_BYTES = 8 << 20
CONNECTIONS = 8
"""Few, so that on a slow link the samples that are needed now get most of it."""


def blocks_under(span: Span, file_size: int) -> Iterator[Span]:
    first = span.offset - span.offset % BLOCK_BYTES
    for offset in range(first, span.offset + span.size, BLOCK_BYTES):
        yield Span(span.key, offset, min(BLOCK_BYTES, file_size - offset))


class Download(Prefetch):
    def __init__(
        self,
        blocks: Sequence[Span],
        store: Callable[[Span], bool],
        lock: filelock.BaseFileLock,
        backlog: Backlog,
    ) -> None:
        """`store` returns whether there was room. `lock` is held, and is let go on closing.
        The `backlog` goes first."""
        self._blocks, self._store, self._lock, self._backlog = iter(blocks), store, lock, backlog
        self._is_over = False
        self._pool = ThreadPoolExecutor(CONNECTIONS, "headrace-download")
        for _ in range(CONNECTIONS):
            self._pool.submit(self._run)

    def close(self) -> None:
        self._is_over = True
        self._pool.shutdown(wait=False)
        self._lock.release()

    def _run(self) -> None:
        # A fault that matters is met again, and reported, by the reader of a sample.
        with contextlib.suppress(DatasetError, OSError):
            for block in self._blocks:
                self._backlog.give_way()
                # A loader that is never closed must not hold up the program's exit.
                is_wanted = not self._is_over and threading.main_thread().is_alive()
                if not (is_wanted and self._store(block)):
                    return
