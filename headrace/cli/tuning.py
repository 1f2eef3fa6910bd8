"""Settings that last as long as the process. A command may make them; a Python call never does."""

from __future__ import annotations

import ctypes
import os
import platform

from headrace.config.launch import cores_per_process

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def tune_process() -> None:
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_per_process()))
    tune_allocator()


def tune_allocator() -> None:
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned_by_user:
        # Keep freed activations in the heap. Otherwise each update returns them to the system,
        # and faults every page back in.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
