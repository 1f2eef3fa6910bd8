"""Filling batches ahead of the consumer with threads, for plans that the kernel runs."""

from __future__ import annotations

import collections
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from headrace.datasets.loading.batches import Batch, Request, even_slices
from headrace.datasets.loading.buffers import BufferPool
from headrace.datasets.loading.stream import Arrays, Corruption, Stream
from headrace.datasets.loading.user_code import no_early_end

PREFETCH_BYTES, PREFETCH_WORKERS = 256 << 20, 8
"""The most that is decoded beyond the batch being waited for, by up to so many workers; and the
most read beyond that."""
PREFETCH_CHUNKS = 96
CHUNK_PIXELS, SMALLEST_CHUNK, LARGEST_CHUNK = 100 * 224 * 224, 16, 4096
"""A chunk costs about the same Python, and so the same time holding the GIL, whatever its size."""
CHUNKS_PER_WORKER = 8
"""The fewest in an epoch, or the others would idle long while one worker does the last."""
READ_BYTES = 16 << 20
READERS, READER_SAMPLES = 48, 25
SLOW_READ_SECONDS, COPY_RATE = 200e-6, 1e9
"""A read is slow if each sample takes this much longer than a copy, in bytes a second."""
SLOW_READS, PROBE_SAMPLES, STALL_SECONDS = 4, 4, 0.025
"""A wait for the GIL makes one read look slow. So reading ahead takes several in a row, of which
the later are small; or one that stalls for longer than such a wait, as for a row group."""

_THREAD_NAME = "headrace"


@dataclass(eq=False)
class _Group:
    """Small batches that are filled together, or one large one."""

    requests: list[Request]
    count: int
    out: Arrays | None = None
    """Taken only when the filling starts. While the consumer keeps up, the same few blocks of
    memory then go round, and stay in cache."""


@dataclass(eq=False)
class _Chunk:
    request: Request
    group: _Group
    rows: slice
    reading: list[Future[list[Any]]] = field(default_factory=list)
    filling: Future[list[Corruption]] = field(default_factory=Future)


def sample_bytes(stream: Stream) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in stream.shapes(1))


def fill_with_threads(
    stream: Stream,
    epoch: int,
    requests: Iterator[Request],
    workers: int,
    chunk_size: int | None,
    pool: BufferPool,
) -> Generator[Batch, None, None]:
    """A batch for each request. With no workers, nothing is loaded until it is asked for."""
    # A remote source fetches ahead by itself, and what is read beyond that is fetched twice.
    is_remote = stream.source.is_remote
    budget = PREFETCH_BYTES * (1 if is_remote else max(workers / PREFETCH_WORKERS, 1))
    affordable = int(budget // sample_bytes(stream))
    ideal = chunk_size or _ideal_chunk(stream, max(workers, 1), affordable)
    smallest, largest = chunk_size or SMALLEST_CHUNK, chunk_size or max(ideal, SMALLEST_CHUNK)
    wanted = 2 * workers if is_remote else max(PREFETCH_CHUNKS, 4 * workers)
    ahead = min(max(affordable // largest, 1), wanted) if workers else 0
    worker_pool = _WorkerPool(stream, epoch, workers, pool)
    sizes = (min(max(worker_pool.samples_per_read, smallest), largest) for _ in itertools.count())
    chunks = _cut(requests, sizes, ideal if workers else 0)
    queue: collections.deque[_Chunk] = collections.deque()
    corruptions: list[Corruption] = []
    try:
        while True:
            queue.extend(map(worker_pool.start, itertools.islice(chunks, ahead + 1 - len(queue))))
            if not queue:
                return
            corruptions += queue[0].filling.result()
            if queue[0].rows.stop == queue[0].group.count:
                yield from _as_batches(queue.popleft().group, corruptions, stream.plan.multi_view)
                corruptions = []
            else:
                queue.popleft()
    finally:
        worker_pool.dismiss()


def _ideal_chunk(stream: Stream, workers: int, affordable: int) -> int:
    pixels = sum(view.height * view.width for view in stream.plan.views)
    shared = len(stream.source) // (CHUNKS_PER_WORKER * workers), affordable // (2 * workers)
    return min(CHUNK_PIXELS // pixels, LARGEST_CHUNK, *shared)


def _cut(requests: Iterator[Request], sizes: Iterator[int], largest_group: int) -> Iterator[_Chunk]:
    following = next(requests, None)
    while following:
        most, group = next(sizes), _Group([], 0)
        room = min(most, largest_group)
        while following and (not group.requests or group.count + len(following.indices) <= room):
            group.requests.append(following)
            group.count += len(following.indices)
            following = next(requests, None)
        whole = Request(*map(np.concatenate, zip(*group.requests)))
        for rows in even_slices(group.count, most) or [slice(0, 0)]:
            yield _Chunk(whole.rows(rows), group, rows)


def _as_batches(group: _Group, corruptions: list[Corruption], multi_view: bool) -> Iterator[Batch]:
    out, start, group.out = group.out, 0, None
    assert out
    planar = [view.transpose(0, 3, 1, 2) for view in out.views]
    for positions, _ in group.requests:
        rows = slice(start, start + len(positions))
        views = [torch.from_numpy(view[rows]) for view in planar]
        labels, valid = torch.from_numpy(out.labels[rows]), torch.from_numpy(out.valid[rows])
        own = [each for each in corruptions if each.position in positions]
        yield Batch(views if multi_view else views[0], labels, valid, own)
        start = rows.stop


class _WorkerPool:
    """Decoders read their own files until storage proves slow. Then readers run ahead of them."""

    def __init__(self, stream: Stream, epoch: int, workers: int, pool: BufferPool) -> None:
        self._stream, self._epoch, self._pool = stream, epoch, pool
        self._decoders = ThreadPoolExecutor(workers, _THREAD_NAME) if workers else None
        self._readers = ThreadPoolExecutor(READERS, _THREAD_NAME)
        self._lock = threading.Lock()
        self._waiting: collections.deque[_Chunk] = collections.deque()
        self._reach = 0  # how many waiting samples are read ahead
        self._file_bytes = 0  # of a typical recent sample
        self._slow_reads = 0  # in a row
        self._dismissed = False
        self._process = os.getpid()
        # glibc keeps freed memory up to twice the largest block that it has seen freed. Without
        # this one, it would return each chunk's files to the system, and fault them in again.
        np.empty(READ_BYTES, np.uint8)

    @property
    def samples_per_read(self) -> int:
        """One until a file's size is known, which also makes the first batch come soon."""
        return max(READ_BYTES // (self._file_bytes or READ_BYTES), 1)

    def start(self, chunk: _Chunk) -> _Chunk:
        with self._lock:
            self._waiting.append(chunk)
            self._read_ahead()
        if self._decoders:
            chunk.filling = self._decoders.submit(self._fill, chunk)
        else:
            chunk.filling.set_result(self._fill(chunk))
        return chunk

    def dismiss(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        self._dismissed = True
        if is_exiting() or os.getpid() != self._process:  # the threads are gone
            return
        # The garbage collector may call this on one of the pool's own threads.
        wait = not threading.current_thread().name.startswith(_THREAD_NAME)
        for executor in (self._decoders, self._readers):
            if executor:
                executor.shutdown(wait)

    def _fill(self, chunk: _Chunk) -> list[Corruption]:
        with self._lock:
            self._waiting.remove(chunk)
            self._read_ahead()
            if self._dismissed:
                return []
            group = chunk.group
            group.out = group.out or self._stream.allocate(group.count, self._pool.empty)
        out, corruptions, start = group.out.rows(chunk.rows), [], 0
        if chunk.reading:
            stored, chunk.reading = [each for part in chunk.reading for each in part.result()], []
            return self._decode(chunk.request, stored, out)
        stacked = self._stream.source.stacked(chunk.request.indices)
        if stacked is not None:
            self._file_bytes = math.prod(stacked.shape[1:])
            return self._decode(chunk.request, stacked, out)
        while start < len(out.labels):  # large files are read a few at a time
            most = PROBE_SAMPLES if self._slow_reads else len(out.labels)
            rows = slice(start, start + min(self.samples_per_read, most))
            part = chunk.request.rows(rows)
            corruptions += self._decode(part, self._read(part), out.rows(rows))
            start = rows.stop
        return corruptions

    def _decode(self, request: Request, stored: Any, out: Arrays) -> list[Corruption]:
        if self._dismissed or not len(stored):
            return []
        return self._stream.fill(self._epoch, *request, stored, out)

    def _read(self, request: Request) -> list[Any]:
        if self._dismissed or not len(request.indices):
            return []
        began = time.perf_counter()
        with no_early_end():
            stored = self._stream.source.read(request.indices)
        seconds = time.perf_counter() - began
        size = sum(getattr(each, "nbytes", 0) for each in stored[:: len(stored) // 8 + 1])
        self._file_bytes = max(
            size // len(stored[:: len(stored) // 8 + 1]), self._file_bytes * 7 // 8, 1
        )
        late = seconds - len(stored) * (SLOW_READ_SECONDS + self._file_bytes / COPY_RATE)
        if self._decoders and not self._stream.source.is_remote:
            with self._lock:
                self._slow_reads = self._slow_reads + 1 if late > 0 and not self._reach else 0
                if self._reach or self._slow_reads >= SLOW_READS or late > STALL_SECONDS:
                    self._reach = PREFETCH_BYTES // self._file_bytes
                    self._read_ahead()
        return stored

    def _read_ahead(self) -> None:
        room = 0 if self._dismissed else self._reach
        for chunk in self._waiting:
            room -= len(chunk.request.indices)
            if room < 0:
                return
            chunk.reading = chunk.reading or [
                self._readers.submit(self._read, chunk.request.rows(rows))
                for rows in even_slices(len(chunk.request.indices), READER_SAMPLES)
            ]
