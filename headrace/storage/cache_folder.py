"""The user's cache, which holds indexes, unpacked shards and remote data."""

from __future__ import annotations

import atexit
import contextlib
import errno
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from headrace.errors import first_line
from headrace.storage.base import StorageError

log = logging.getLogger(__name__)

WRITE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


def _chosen_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HEADRACE_CACHE") or Path(base, "headrace")).absolute()


def cache_is_temporary() -> bool:
    return cache_folder() != _chosen_folder()


def cache_folder() -> Path:
    folder = _chosen_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else _temporary_cache(folder)


@functools.lru_cache(maxsize=None)
def _temporary_cache(unwritable: Path) -> Path:
    log.warning(f"Cannot write to {unwritable}, so no index is kept. Set HEADRACE_CACHE elsewhere.")
    folder = tempfile.mkdtemp(prefix="headrace-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """An exclusive lock on `folder`, released if its holder is killed. Faults that only writing
    meets are blamed on the cache, and not on the dataset."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            yield
    except OSError as error:
        if error.errno not in WRITE_FAULTS:
            raise
        raise StorageError(
            f"Cannot write to {folder}: {first_line(error)}. The dataset is not at fault. Free "
            "some space there, or set HEADRACE_CACHE to a folder on another disk."
        ) from None
