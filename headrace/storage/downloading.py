"""Copying whole shards into the cache in large blocks, beside a shuffled epoch's small requests.

A request for each sample costs the client and the server more than decoding it does. So the
bandwidth that the epoch leaves spare goes to blocks, and ever fewer samples need a request.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import filelock

from headrace.errors import DatasetError
from headrace.storage.base import Prefetch, Span
from headrace.storage.prefetching import Backlog

SPARE_CONNECTIONS, MOST_CONNECTIONS = 4, 32
WORTHWHILE_SPEED = 4
"""A block earns more connections if it comes this many times as fast as samples do. On a link that
is full, all connections are equally slow, and blocks would only take from the samples."""
STARVED_SHARE, MEMORY_SECONDS = 1 / 3, 2.0
"""Of a consumer's recent time. If it waits for more, requests for samples cannot keep up."""
POLL_SECONDS = 0.02


class Download(Prefetch):
    """While the consumer is fed, a block starts only when no sample is being fetched. Once it
    starves, blocks are the quickest way to feed it, and they stop giving way."""

    def __init__(
        self,
        blocks: Sequence[Span],
        store: Callable[[Span], bool],
        lock: filelock.BaseFileLock,
        backlog: Backlog,
    ) -> None:
        """`store` returns whether there was room. `lock` is held, and is let go on closing."""
        self._blocks, self._store = collections.deque(blocks), store
        self._lock, self._backlog = lock, backlog
        self._earned = SPARE_CONNECTIONS
        self._waiting_share = 0.0
        self._last_batch: float | None = None
        self._thread = threading.Thread(target=self._run, name="headrace-download")
        self._thread.start()

    def waited(self, seconds: float) -> None:
        now = time.perf_counter()
        if self._last_batch and now > self._last_batch:  # everyone waits for the first
            elapsed = now - self._last_batch
            weight = 1 - math.exp(-elapsed / MEMORY_SECONDS)
            self._waiting_share += weight * (seconds / elapsed - self._waiting_share)
        self._last_batch = now

    def close(self) -> None:
        self._blocks.clear()
        self._lock.release()

    def _connections(self) -> int:
        if self._waiting_share > STARVED_SHARE:
            return self._earned
        return min(self._earned, SPARE_CONNECTIONS) if self._backlog.is_idle() else 0

    def _run(self) -> None:
        running: list[Future[None]] = []
        # The pool takes no work once the program is ending, and closing empties the queue.
        with contextlib.suppress(RuntimeError, IndexError), ThreadPoolExecutor(
            MOST_CONNECTIONS, "headrace-download"
        ) as pool:
            # A loader that is never closed must not hold up the program's exit.
            while self._blocks and threading.main_thread().is_alive():
                running = [each for each in running if not each.done()]
                if len(running) < self._connections():
                    running.append(pool.submit(self._copy, self._blocks.popleft()))
                else:
                    time.sleep(POLL_SECONDS)

    def _copy(self, block: Span) -> None:
        began, is_stored = time.perf_counter(), False
        # A fault that matters is met again, and reported, by the reader of a sample.
        with contextlib.suppress(DatasetError, OSError):
            is_stored = self._store(block)
        if not is_stored:
            self._blocks.clear()
        speed = block.size / (time.perf_counter() - began)
        change = 2 if speed > WORTHWHILE_SPEED * self._backlog.speed else -1
        self._earned = min(max(self._earned + change, 1), MOST_CONNECTIONS)
