"""Settings of the whole process. A command may make them; a Python call never does."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def tune_process() -> None:
    from headrace.backends.cpu import share_cores

    share_cores()
    tune_allocator()


def tune_allocator() -> None:
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned_by_user:
        # Keep freed activations in the heap. Otherwise each update returns them to the system,
        # and faults every page back in.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def exiting_on_termination() -> Iterator[None]:
    """So that SIGTERM and SIGHUP unwind the stack, and half-written files are removed."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [
        n
        for n in (signal.SIGTERM, signal.SIGHUP)
        if is_main and signal.getsignal(n) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
