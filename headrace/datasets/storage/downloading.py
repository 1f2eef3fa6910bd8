"""Copying whole shards into the cache in large blocks, beside a shuffled epoch's small requests.

A request for each sample costs the client and the server more than decoding it does. So the
bandwidth that the epoch leaves spare goes to blocks, and ever fewer samples need a request.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import filelock

from headrace.datasets.storage.base import Prefetch, Span
from headrace.datasets.storage.disk_cache import DiskCache
from headrace.datasets.storage.prefetching import Backlog
from headrace.errors import DatasetError

BLOCK_BYTES = 8 << 20
CONNECTIONS = 8
"""Few, so that on a slow link the samples that are needed now get most of it."""


class Blocks:
    """Reading ranges from those of a storage's blocks that any process has put in the cache."""

    def __init__(
        self, cache: DiskCache, name: Callable[[Span], str], file_size: Callable[[str], int]
    ) -> None:
        self._cache, self._name, self._file_size = cache, name, file_size
        self._seen: dict[Span, str] = {}

    def missing(self, span: Span) -> list[Span]:
        return [block for block in self._under(span) if not self._cached_as(block)]

    def has(self, span: Span) -> bool:
        """Never for a whole file, which is cached as it is."""
        return span.size < self._file_size(span.key) and not self.missing(span)

    def read(self, spans: Sequence[Span]) -> dict[Span, Any]:
        pairs = [
            (span, block) for span in {*filter(self.has, spans)} for block in self._under(span)
        ]
        parts = []
        for span, block in pairs:
            start = max(span.offset - block.offset, 0)
            end = min(span.offset + span.size - block.offset, block.size)
            parts.append((self._seen.get(block, ""), start, end - start))
        pieces: dict[Span, list[Any]] = {}
        for (span, _), piece in zip(pairs, self._cache.read(parts)):
            if piece is None:  # another dataset has evicted them
                self._seen.clear()
                return {}
            pieces.setdefault(span, []).append(piece)
        return {
            span: own[0] if len(own) == 1 else memoryview(b"".join(own))
            for span, own in pieces.items()
        }

    def _under(self, span: Span) -> Iterator[Span]:
        first, size = span.offset - span.offset % BLOCK_BYTES, self._file_size(span.key)
        for offset in range(first, span.offset + span.size, BLOCK_BYTES):
            yield Span(span.key, offset, min(BLOCK_BYTES, size - offset))

    def _cached_as(self, block: Span) -> str | None:
        if block not in self._seen and self._cache.has(name := self._name(block)):
            self._seen[block] = name
        return self._seen.get(block)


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
