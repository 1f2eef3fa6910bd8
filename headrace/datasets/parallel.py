"""Long jobs over a dataset: spread over the cores, in order, with a progress bar."""

from __future__ import annotations

import collections
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from headrace.config.launch import cores_per_process, detect_launch
from headrace.errors import DatasetError

T = TypeVar("T")


def progress(items: Iterable[T], total: int, title: str, unit: str) -> Iterator[T]:
    """The bar shows only on a terminal, and only once the job has proved slow."""
    yield from tqdm(items, title, total, leave=False, unit=unit, delay=0.5, disable=None)


def in_order(
    pool: Executor, job: Callable[[Any], T], items: Iterable[Any], ahead: int
) -> Iterator[T]:
    """As `pool.map`, but with at most `ahead` results waiting."""
    futures = (pool.submit(job, item) for item in items)
    queue = collections.deque(itertools.islice(futures, ahead))
    try:
        while queue:
            queue.extend(itertools.islice(futures, 1))
            yield queue.popleft().result()
    finally:
        for future in queue:
            future.cancel()


def in_processes(job: Callable[[Any], T], items: list[Any], workers: int) -> Iterator[T]:
    """For work that holds the GIL. Where forking is unsafe it uses threads, because any other way
    to start a process would run the user's script again."""
    workers = min(workers, len(items))
    if workers <= 1:
        yield from map(job, items)
        return
    pool: Executor = ThreadPoolExecutor(workers)
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        fork = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, fork, _follow_parent, (os.getpid(),))
    try:
        with pool:
            yield from in_order(pool, job, items, 4 * workers)
    except BrokenExecutor:
        raise DatasetError("A worker process was killed. Check that memory is not short.") from None


def indexing_workers() -> int:
    """The machine's other ranks wait for the one that indexes, so it takes their cores too."""
    return cores_per_process() * detect_launch().local_size


def _follow_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
