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

PREFETCH_BYTES = 256 << 20
"""The most that is decoded beyond the batch being waited for; and the most read beyond that."""
PREFETCH_CHUNKS = 96
CHUNK_PIXELS = 25 * 224 * 224
READ_BYTES = 16 << 20
READERS = 48
SLOW_READ_SECONDS = 200e-6
"""Waiting this long per image for storage turns on reading ahead."""

_THREAD_NAME = "headrace"


@dataclass(eq=False)
class _Chunk:
    request: Request
    batch: Arrays
    rows: slice
    is_last: bool
    """Whether it completes its batch."""
    reading: Future[list[Any]] | None = None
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
    pixels = sum(view.height * view.width for view in stream.plan.views)
    chunk_size = chunk_size or min(max(CHUNK_PIXELS // pixels, 16), 128)
    affordable = max(PREFETCH_BYTES // (chunk_size * sample_bytes(stream)), 1)
    # A remote source fetches ahead by itself, and what is read beyond that is fetched twice.
    wanted = 4 * workers if stream.source.is_remote else max(PREFETCH_CHUNKS, 4 * workers)
    ahead = min(affordable, wanted) if workers else 0
    chunks = _cut(stream, requests, chunk_size, pool)
    queue: collections.deque[_Chunk] = collections.deque()
    worker_pool = _WorkerPool(stream, epoch, workers, chunk_size)
    try:
        while True:
            corruptions: list[Corruption] = []
            while True:
                queue.extend(
                    map(worker_pool.start, itertools.islice(chunks, ahead + 1 - len(queue)))
                )
                if not queue:
                    return
                corruptions += queue[0].filling.result()
                if queue[0].is_last:
                    break
                queue.popleft()
            yield _as_batch(queue.popleft(), corruptions, stream.plan.multi_view)
    finally:
        worker_pool.dismiss()


def _cut(
    stream: Stream, requests: Iterator[Request], chunk_size: int, pool: BufferPool
) -> Iterator[_Chunk]:
    for request in requests:
        count = len(request.positions)
        batch = stream.allocate(count, pool.empty)
        for rows in even_slices(count, chunk_size) or [slice(0, 0)]:
            part = Request(request.positions[rows], request.indices[rows])
            yield _Chunk(part, batch, rows, is_last=rows.stop == count)


def _as_batch(chunk: _Chunk, corruptions: list[Corruption], multi_view: bool) -> Batch:
    views = [torch.from_numpy(out).permute(0, 3, 1, 2) for out in chunk.batch.views]
    labels, valid = map(torch.from_numpy, chunk.batch[1:])
    return Batch(views if multi_view else views[0], labels, valid, corruptions)


class _WorkerPool:
    """Decoders read their own files until storage proves slow. Then readers run ahead of them."""

    def __init__(self, stream: Stream, epoch: int, workers: int, chunk_size: int) -> None:
        self._stream, self._epoch, self._chunk_size = stream, epoch, chunk_size
        self._decoders = ThreadPoolExecutor(workers, _THREAD_NAME) if workers else None
        self._readers = ThreadPoolExecutor(READERS, _THREAD_NAME)
        self._lock = threading.Lock()
        self._waiting: collections.deque[_Chunk] = collections.deque()
        self._reach = 0  # how many waiting chunks are read ahead
        self._file_bytes = 0  # of a typical recent sample
        self._dismissed = False
        self._process = os.getpid()
        # glibc keeps freed memory up to twice the largest block that it has seen freed. Without
        # this one, it would return each chunk's files to the system, and fault them in again.
        np.empty(READ_BYTES, np.uint8)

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
        if chunk.reading:
            stored, chunk.reading = chunk.reading.result(), None
            return self._decode(chunk.request, stored, chunk.batch.rows(chunk.rows))
        out, corruptions, start = chunk.batch.rows(chunk.rows), [], 0
        while start < len(out.labels):  # large files are read a few at a time
            rows = slice(start, start + max(READ_BYTES // (self._file_bytes or READ_BYTES), 1))
            part = Request(chunk.request.positions[rows], chunk.request.indices[rows])
            corruptions += self._decode(part, self._read(part), out.rows(rows))
            start = rows.stop
        return corruptions

    def _decode(self, request: Request, stored: list[Any], out: Arrays) -> list[Corruption]:
        if self._dismissed or not stored:
            return []
        return self._stream.fill(self._epoch, *request, stored, out)

    def _read(self, request: Request) -> list[Any]:
        if self._dismissed or not len(request.indices):
            return []
        began = time.perf_counter() - time.thread_time()
        with no_early_end():
            stored = self._stream.source.read(request.indices)
        waited = time.perf_counter() - time.thread_time() - began
        size = sum(getattr(each, "nbytes", 0) for each in stored[:: len(stored) // 8 + 1])
        self._file_bytes = max(
            size // len(stored[:: len(stored) // 8 + 1]), self._file_bytes * 7 // 8, 1
        )
        is_slow = self._reach or waited > SLOW_READ_SECONDS * len(stored)
        if self._decoders and is_slow and not self._stream.source.is_remote:
            with self._lock:
                self._reach = PREFETCH_BYTES // (self._file_bytes * self._chunk_size)
                self._read_ahead()
        return stored

    def _read_ahead(self) -> None:
        for chunk in itertools.islice(self._waiting, 0 if self._dismissed else self._reach):
            chunk.reading = chunk.reading or self._readers.submit(self._read, chunk.request)
