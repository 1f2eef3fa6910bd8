"""Fetching samples ahead of their readers, in the order in which they will be read."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Dict, NamedTuple

from headrace.storage.base import WHOLE, Prefetch, Span, StorageError

CONNECTIONS = 48
AHEAD_BYTES = 256 << 20
"""Half for the samples that come next, and half for later ones that lie beside them."""
MIN_LOOKAHEAD, MAX_LOOKAHEAD = 256, 4096
"""In samples. It grows as they are read, so that a burst of requests does not delay the first."""
MERGED_GAP, MERGED_BYTES = 8192, 8 << 20

Fetched = Dict[Span, Any]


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


class StorageCalls(NamedTuple):
    """What a storage does for its prefetchers."""

    sized: Callable[[Sequence[Span]], list[Span]]
    """The spans that can be read, with their sizes filled in."""
    uncached: Callable[[Sequence[Span]], list[Span]]
    fetch: Callable[[list[Span]], Fetched]


class Backlog:
    """One process's requests for one storage's samples."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.prefetchers: list[Prefetcher] = []
        self._lock, self._is_planning = threading.RLock(), False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process starts with none."""
        return Backlog, ()

    def add(self, prefetcher: Prefetcher) -> None:
        with self._planning():
            prefetcher.plan([])
            self.prefetchers.insert(0, prefetcher)

    def collect(self, spans: Sequence[Span]) -> Fetched:
        """The bytes of those that have been asked for. The caller reads the others itself."""
        with self._lock:
            prefetchers = list(self.prefetchers)
            if self._is_planning or not prefetchers:  # a zip reads its headers to give its spans
                return {}
            with self._planning():
                for prefetcher in prefetchers:
                    prefetcher.plan(spans)
            # A read does not name its loader. If it is due in none, it may be early in any.
            likeliest = max(prefetchers, key=lambda prefetcher: prefetcher.count_due(spans))
            requests = {}
            for prefetcher in [likeliest] if likeliest.count_due(spans) else prefetchers:
                requests.update(prefetcher.take(spans))
        return {span: request.result().get(span) for span, request in requests.items()}

    @contextlib.contextmanager
    def _planning(self) -> Iterator[None]:
        with self._lock:
            self._is_planning = True
            try:
                yield
            finally:
                self._is_planning = False


class Prefetcher(Prefetch):
    """It stays ahead of the furthest reader, however many there are, because each read plans the
    requests that follow it. So each upcoming span must be read once, in roughly that order. Its
    backlog lets one thread at a time plan or take."""

    def __init__(
        self, upcoming: Iterable[Sequence[Span]], storage: StorageCalls, backlog: Backlog
    ) -> None:
        self._order, self._storage = itertools.chain.from_iterable(upcoming), storage
        self._backlog, self._pool = backlog, ThreadPoolExecutor(CONNECTIONS, "headrace-fetch")
        self._due: collections.Counter[Span] = collections.Counter()
        """Cached or asked for, and not yet read."""
        self._due_count = self._due_bytes = self._read_count = 0
        self._later: collections.deque[Span] = collections.deque()
        self._read_early: collections.Counter[Span] = collections.Counter()
        self._requests: dict[Span, Future[Fetched]] = {}
        self._failure: StorageError | None = None
        self._has_neighbours = self._is_closed = False
        backlog.add(self)

    def plan(self, reading: Sequence[Span]) -> None:
        """Requests go in bursts, since finding neighbours costs the same for one as for many."""
        lookahead = min(MIN_LOOKAHEAD + self._read_count // 4, MAX_LOOKAHEAD)
        count, size = len(reading), sum(span.size for span in reading)

        def has_room(share: float) -> bool:
            is_within_count = self._due_count < count + share * lookahead
            return is_within_count and self._due_bytes < size + share * AHEAD_BYTES / 2

        if not has_room(3 / 4):
            return
        fresh = []
        while has_room(1) and (self._later or self._look_further()):
            span = self._later.popleft()
            if span in self._read_early:
                _take_one(self._read_early, span)
            else:
                self._due[span] += 1
                self._due_count, self._due_bytes = self._due_count + 1, self._due_bytes + span.size
                fresh.append(span)
        self._request(self._storage.uncached([s for s in fresh if s not in self._requests]))

    def count_due(self, spans: Sequence[Span]) -> int:
        return sum(map(self._due.__contains__, spans))

    def take(self, spans: Sequence[Span]) -> dict[Span, Future[Fetched]]:
        """Count these as read, and hand over the requests for them."""
        requests = {span: self._requests[span] for span in spans if span in self._requests}
        self._read_count += len(spans)
        for span in spans:
            if span in self._due:
                _take_one(self._due, span)
                self._due_count, self._due_bytes = self._due_count - 1, self._due_bytes - span.size
            else:
                self._read_early[span] += 1
            if span not in self._due:
                self._requests.pop(span, None)
        return requests

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._backlog.prefetchers.remove(self)
            self._pool.shutdown(wait=False)

    def _look_further(self) -> bool:
        while asked := list(itertools.islice(self._order, CONNECTIONS)):
            self._has_neighbours = asked[0].size != WHOLE
            if sized := self._storage.sized(asked):
                self._later.extend(sized)
                return True
        return False

    def _request(self, spans: list[Span]) -> None:
        """Each with its neighbours among the samples that follow."""
        if not spans:
            return
        needed = set(spans)

        def runs(candidates: list[Span]) -> list[list[Span]]:
            return [run for run in merged(candidates) if not needed.isdisjoint(run)]

        beside = [s for run in runs(spans + self._following()) for s in run if s not in needed]
        for run in runs(spans + self._storage.uncached(beside)):
            try:
                request = self._pool.submit(self._fetch, run)
            except RuntimeError:  # it has been closed meanwhile
                return
            self._requests.update(dict.fromkeys(run, request))

    def _following(self) -> list[Span]:
        while self._has_neighbours and len(self._later) < MAX_LOOKAHEAD and self._look_further():
            pass
        ends = itertools.accumulate(span.size for span in self._later)
        near = (span for span, end in zip(self._later, ends) if end <= AHEAD_BYTES // 2)
        return [s for s in near if s not in self._requests and s not in self._read_early]

    def _fetch(self, run: list[Span]) -> Fetched:
        if self._failure:  # or each request in the queue would go through its retries first
            raise type(self._failure)(*self._failure.args)
        # A loader that is never closed must not hold up the program's exit.
        is_wanted = not self._is_closed and threading.main_thread().is_alive()
        # A download may have cached a lone sample while it was queued.
        if not is_wanted or (len(run) == 1 and not self._storage.uncached(run)):
            return {}
        try:
            return self._storage.fetch(run)
        except StorageError as error:
            self._failure = error
            raise


def _take_one(counts: collections.Counter[Span], span: Span) -> None:
    counts[span] -= 1
    if not counts[span]:
        del counts[span]
