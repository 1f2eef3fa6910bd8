"""Fetching samples ahead of their readers, in the order in which they will be read."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from headrace.datasets.storage.base import WHOLE, Prefetch, Span
from headrace.errors import DatasetError

CONNECTIONS = 48
AHEAD_BYTES = 256 << 20
"""Half for the samples that come next, and half for later ones that lie beside them."""
FIRST_REACH, LARGEST_REACH = 256, 4096
"""In samples. It grows as they are read, so that a burst of requests does not delay the first."""
MERGED_GAP, MERGED_BYTES = 8192, 8 << 20
PATIENCE_SECONDS = 1.5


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


class Backlog:
    """One process's requests, by span, each held until the consumer has passed it."""

    def __init__(self) -> None:
        self.requests: dict[Span, Future[dict[Span, Any]]] = {}
        self.process, self.last_in_time = os.getpid(), time.monotonic()
        self.fetchers: set[Fetcher] = set()

    def collect(self, spans: Sequence[Span]) -> dict[Span, Any]:
        """The bytes of those that have been asked for."""
        known = {span: each for span, each in zip(spans, map(self.requests.get, spans)) if each}
        if all(request.done() for request in known.values()):
            self.last_in_time = time.monotonic()
        return {span: request.result().get(span) for span, request in known.items()}

    def take_over(self, spans: Sequence[Span]) -> None:
        """Say that a reader, having run ahead of the requests, fetches these by itself."""
        if self.fetchers:
            nothing: Future[dict[Span, Any]] = Future()
            nothing.set_result({})
            for span in spans:
                self.requests.setdefault(span, nothing)

    def give_way(self) -> None:
        """Wait until no request is open, or until it is plain that they cannot keep up."""
        while open_requests := [each for each in list(self.requests.values()) if not each.done()]:
            left = self.last_in_time + PATIENCE_SECONDS - time.monotonic()
            if left <= 0:
                return
            wait(open_requests[-1:], left)


class Fetcher(Prefetch):
    """Only its own thread plans, so that the consumer never waits for that."""

    def __init__(
        self,
        upcoming: Iterable[Sequence[Span]],
        wanted: Callable[[Span], Span | None],
        fetch: Callable[[list[Span]], dict[Span, Any]],
        backlog: Backlog,
    ) -> None:
        """`wanted` gives a span with its size filled in, or None for one that is cached."""
        self._wanted, self._fetch, self._requests = wanted, fetch, backlog.requests
        self._backlog, backlog.last_in_time = backlog, time.monotonic()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "headrace-fetch")
        self._spans = itertools.chain.from_iterable(upcoming)
        self._near, self._far = _Stretch(), _Stretch()
        self._passed = self._released = 0
        self._has_moved, self._is_closed = threading.Event(), False
        self._plan()  # before any reader starts, or it would ask for its samples itself
        backlog.fetchers.add(self)
        threading.Thread(target=self._run, name="headrace-prefetch", daemon=True).start()

    def advance(self, count: int) -> None:
        self._passed += count
        self._has_moved.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_moved.set()
        self._pool.shutdown(wait=False)

    def _run(self) -> None:
        # A fault here is met again, and reported, by the reader of that sample.
        with contextlib.suppress(DatasetError, OSError, RuntimeError):
            while not self._is_closed:
                self._has_moved.clear()
                self._release()
                if not self._plan():
                    self._has_moved.wait()
        self._backlog.fetchers.discard(self)
        for span in filter(None, (*self._near.spans, *self._far.spans)):
            self._requests.pop(span, None)
        if not self._backlog.fetchers:
            self._requests.clear()

    def _release(self) -> None:
        for _ in range(self._passed - self._released):
            stretch = self._near if self._near.spans else self._far
            span = stretch.pop() if stretch.spans else next(self._spans, None)
            self._released += 1
            if span:
                self._requests.pop(span, None)

    def _plan(self) -> bool:
        """Ask for the next samples, with their neighbours among those that follow."""
        near, far = self._near, self._far
        reach = min(FIRST_REACH + self._released // 4, LARGEST_REACH)
        if not near.has_room(reach * 3 // 4, AHEAD_BYTES * 3 // 8):
            return False
        sight = LARGEST_REACH
        while far.has_room(sight, AHEAD_BYTES // 2) and (asked := next(self._spans, None)):
            far.push(self._wanted(asked))
            if asked.size == WHOLE:  # it has no neighbours, and its size may have cost a request
                sight = FIRST_REACH // 8
        candidates = [span for span in far.spans if span and span not in self._requests]
        count = len(near.spans)
        while far.spans and near.has_room(reach, AHEAD_BYTES // 2):
            near.push(far.pop())
        due = {span for span in itertools.islice(near.spans, count, None) if span}
        for run in merged(candidates) if due.intersection(candidates) else ():
            if due.intersection(run) and any(map(self._wanted, run)):  # a download may have come
                request = self._pool.submit(self._fetch_unless_closed, run)
                self._requests.update(dict.fromkeys(run, request))
        return len(near.spans) > count

    def _fetch_unless_closed(self, run: list[Span]) -> dict[Span, Any]:
        return {} if self._is_closed else self._fetch(run)


class _Stretch:
    """Consecutive samples of the order. One that needs no request is None."""

    def __init__(self) -> None:
        self.spans: collections.deque[Span | None] = collections.deque()
        self._bytes = 0

    def has_room(self, count: int, size: int) -> bool:
        return len(self.spans) < count and self._bytes < size

    def push(self, span: Span | None) -> None:
        self.spans.append(span)
        self._bytes += span.size if span else 0

    def pop(self) -> Span | None:
        span = self.spans.popleft()
        self._bytes -= span.size if span else 0
        return span
