"""One pass over a loader, which any thread may close and which no fork can carry on."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator
from typing import Generic, TypeVar

from headrace.errors import HeadraceError

T = TypeVar("T")


class Iteration(Generic[T]):
    def __init__(self, batches: Generator[T, None, None]) -> None:
        self._batches, self._process, self._lock = batches, os.getpid(), threading.RLock()
        self._is_closing = False

    def __iter__(self) -> Iteration[T]:
        return self

    def __next__(self) -> T:
        if os.getpid() != self._process:
            raise HeadraceError(
                "This iterator began before the process forked, and its workers stayed behind. "
                "Loop over the loader again; state_dict() and load_state_dict() keep the place."
            )
        if self._is_closing:
            raise StopIteration
        with self._lock:
            return next(self._batches)

    def close(self) -> None:
        """It waits for a batch that another thread is taking."""
        self._is_closing = True
        if os.getpid() == self._process:
            with self._lock:
                self._batches.close()
