"""Fetching samples ahead of their readers, in the order in which they will be read."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from headrace.datasets.storage.base import Prefetch, Span
from headrace.errors import DatasetError

CONNECTIONS = 48
AHEAD_BYTES = 256 << 20
AHEAD_SAMPLES = 8192
FIRST_GROUP, LARGEST_GROUP = 32, 2048
"""Samples whose ranges may be merged. The first group is small, so that a batch comes soon."""
MERGED_GAP, MERGED_BYTES = 8192, 8 << 20


def merged(spans: Sequence[Span]) -> list[list[Span]]:
    """Runs of neighbouring ranges, each one request, in the order of their earliest need."""
    ranks = {span: rank for rank, span in reversed(list(enumerate(spans)))}
    runs: list[list[Span]] = []
    for span in sorted(ranks):
        first, last = (runs[-1][0], runs[-1][-1]) if runs else (None, span)
        is_near = (
            0 <= span.offset - last.offset - last.size <= min(MERGED_GAP, span.size // 8 + 4096)
        )
        if (
            first
            and first.key == span.key
            and is_near
            and span.offset - first.offset < MERGED_BYTES
        ):
            runs[-1].append(span)
        else:
            runs.append([span])
    return sorted(runs, key=lambda run: min(map(ranks.__getitem__, run)))


class Fetcher(Prefetch):
    """`pending` holds each span's request until the consumer has passed it."""

    def __init__(
        self,
        upcoming: Iterable[Sequence[Span]],
        wanted: Callable[[Span], Span | None],
        fetch: Callable[[list[Span]], dict[Span, Any]],
        pending: dict[Span, Future[dict[Span, Any]]],
    ) -> None:
        """`wanted` gives a span with its size filled in, or None for one that is cached."""
        self._wanted, self._fetch, self._pending = wanted, fetch, pending
        self._pool = ThreadPoolExecutor(CONNECTIONS, "headrace-fetch")
        self._window: collections.deque[Span | None] = collections.deque()
        self._bytes = self._owed = 0
        self._changed, self._is_closed = threading.Condition(), False
        self._spans = itertools.chain.from_iterable(upcoming)
        self._start_group(FIRST_GROUP)
        threading.Thread(target=self._run, name="headrace-prefetch", daemon=True).start()

    def advance(self, count: int) -> None:
        with self._changed:
            self._owed += count
            self._release()
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._owed = True, len(self._window)
            self._release()
            self._changed.notify()
        self._pool.shutdown(wait=False)

    def _run(self) -> None:
        # A fault here is met again, and reported, by the reader of that sample.
        with contextlib.suppress(DatasetError, OSError, RuntimeError):
            for size in _group_sizes():
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed or self._has_room())
                if self._is_closed or not self._start_group(size):
                    return

    def _has_room(self) -> bool:
        return self._bytes < AHEAD_BYTES // 2 and len(self._window) < AHEAD_SAMPLES

    def _start_group(self, count: int) -> bool:
        group, size = [], 0
        for span in map(self._wanted, itertools.islice(self._spans, count)):
            group.append(span)
            size += span.size if span else 0
            if size > AHEAD_BYTES // 2:
                break
        with self._changed:
            for run in (
                ()
                if self._is_closed
                else merged([s for s in group[self._owed :] if s and s not in self._pending])
            ):
                self._pending.update(
                    dict.fromkeys(run, self._pool.submit(self._fetch_unless_closed, run))
                )
            self._window.extend(group)
            self._bytes += size
            self._release()
        return bool(group)

    def _fetch_unless_closed(self, run: list[Span]) -> dict[Span, Any]:
        return {} if self._is_closed else self._fetch(run)

    def _release(self) -> None:
        while self._owed and self._window:
            span, self._owed = self._window.popleft(), self._owed - 1
            if span:
                self._bytes -= span.size
                self._pending.pop(span, None)


def _group_sizes() -> Iterator[int]:
    size = FIRST_GROUP
    while True:
        size = min(2 * size, LARGEST_GROUP)
        yield size
