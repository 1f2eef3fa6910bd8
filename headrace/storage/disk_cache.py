"""Remote bytes, features and seek points on the local disk, shared by the processes of a machine.

A shuffled epoch reads everything once, so evicting a dataset's own entries would gain nothing.
What fits is kept, and only other datasets are evicted, the least recently opened first.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from headrace.files import write_text
from headrace.hashing import derive
from headrace.storage import local
from headrace.storage.base import StorageError
from headrace.storage.cache_folder import cache_folder, locked

LAYOUT = 2
"""Raise it when entries are named anew. The old ones are then evicted as another dataset's."""
BLOCK = 4096
LARGEST_RESERVATION = 32 << 20


class DiskCache:
    def __init__(self, dataset: str, limit: int | None, evicts: bool = True) -> None:
        self._root, self._limit = cache_folder() / "remote", limit
        self._dataset, self._evicts = dataset, evicts
        self._home = self._root / f"{derive(ascii(dataset), LAYOUT):016x}"
        self._prefix = os.fsencode(self._home) + b"/"
        self._reserved, self._process, self._is_full = 0, os.getpid(), False
        self._lock = threading.Lock()
        self._token = uuid.uuid4().hex
        """Containers that share the folder may have the same process and thread numbers."""
        self._lease: IO[bytes] | None = None
        """Locked, shared, for as long as this object may spend its reservation."""
        with contextlib.suppress(OSError):
            os.utime(self._home)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache, (self._dataset, self._limit, self._evicts)

    def path(self, name: str) -> bytes:
        return self._prefix + name.encode()

    def has(self, name: str) -> bool:
        return os.access(self.path(name), os.F_OK)

    def has_each(self, names: Sequence[str]) -> list[bool]:
        return [each is not None for each in self.read([(name, 0, 0) for name in names])]

    def open(self, name: str) -> IO[bytes] | None:
        with contextlib.suppress(FileNotFoundError):
            return open(self.path(name), "rb")
        return None

    def could_hold(self, size: int) -> bool:
        with locked(self._root):
            return size <= self._capacity(self._usage())

    def try_lock(self) -> filelock.BaseFileLock | None:
        """A lock on this dataset, unless another process on the machine has it."""
        lock = filelock.FileLock(f"{self._home}.lock", thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            return lock
        return None

    def read(self, parts: Sequence[tuple[str, int, int]]) -> list[Any]:
        """For each (name, offset, size), a memoryview; or None if that entry is not here whole."""
        if not parts:
            return []
        spans = [(self.path(name), at, size) for name, at, size in parts]
        return [
            None if isinstance(each, int) or len(each) != part[2] else each
            for each, part in zip(local.read_spans(spans), parts)
        ]

    def write(self, name: str, *pieces: Any) -> bool:
        def fill(path: bytes) -> None:
            with open(path, "wb") as file:
                file.writelines(pieces)

        return self.add(name, sum(map(len, pieces)), fill)

    def write_each(self, entries: Mapping[str, Any]) -> bool:
        """All of them, or none if there is no room for all."""
        files = [(self.path(name), data) for name, data in entries.items()]
        size = sum(_on_disk(len(data)) for data in entries.values())
        return self._spend(size, functools.partial(local.write_files, files))

    def add(self, name: str, size: int, fill: Callable[[bytes], object]) -> bool:
        """`fill` writes the file at a path."""

        def write(partial: bytes) -> None:
            fill(partial)
            os.replace(partial, self.path(name))

        return self._spend(_on_disk(size), write)

    def _spend(self, size: int, write: Callable[[bytes], object]) -> bool:
        """`write` is given a path of its own to work at. Returns whether there was room: a full
        disk only ends the caching."""
        partial = self._prefix + f".{os.getpid()}.{threading.get_ident()}.{self._token}".encode()
        try:
            if not self.take(size):
                return False
            write(partial)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            if not isinstance(error, OSError):
                raise
            self._is_full, self._reserved = True, 0
            return False
        return True

    def take(self, size: int) -> bool:
        """Count so many bytes as written, if there is room for them."""
        if self._process != os.getpid():  # the parent's reservation is not ours to spend
            self._reserved, self._process, self._lock = 0, os.getpid(), threading.Lock()
            self._lease = None
        with self._lock:
            if size > self._reserved and not self._is_full:
                with contextlib.suppress(StorageError):
                    self._reserved += self._reserve(size)
            if size > self._reserved:
                self._is_full = True
                return False
            self._reserved -= size
            return True

    def _reserve(self, least: int) -> int:
        """Each dataset's folder records what has been reserved in it."""
        with locked(self._root):
            self._home.mkdir(exist_ok=True)
            used = self._usage()
            limit = self._capacity(used)
            wanted = max(least, min(LARGEST_RESERVATION, limit // 32))
            if self._lease is None:
                self._take_lease(used, is_short=sum(used.values()) + wanted > limit)
            for home in sorted({*used} - {self._home}, key=lambda each: each.stat().st_mtime):
                if self._evicts and sum(used.values()) + wanted > limit:
                    shutil.rmtree(home, ignore_errors=True)
                    del used[home]
            granted = max(min(wanted, limit - sum(used.values())), 0)
            write_text(self._home / "reserved", str(used[self._home] + granted))
            if granted:
                (self._home / "counted").unlink(missing_ok=True)
            return granted

    def _take_lease(self, used: dict[Path, int], is_short: bool) -> None:
        """With no other writer alive, what earlier ones reserved and never spent is free again."""
        self._lease = open(self._home / "writers", "ab")  # noqa: SIM115
        weakref.finalize(self, self._lease.close)
        if is_short and not (self._home / "counted").exists():
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
                used[self._home] = _counted(self._home)
                (self._home / "counted").touch()
        fcntl.flock(self._lease, fcntl.LOCK_SH)

    def _usage(self) -> dict[Path, int]:
        return {home: _recorded(home) for home in self._root.iterdir() if home.is_dir()}

    def _capacity(self, used: dict[Path, int]) -> int:
        return self._limit or (shutil.disk_usage(self._root).free + sum(used.values())) // 2


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _recorded(home: Path) -> int:
    try:
        return int((home / "reserved").read_text())
    except FileNotFoundError:
        return 0
    except ValueError:  # the record is corrupt
        return _counted(home)


def _counted(home: Path) -> int:
    total = 0
    for each in os.scandir(home):
        with contextlib.suppress(FileNotFoundError):  # a writer has just renamed it
            total += _on_disk(each.stat().st_size) if each.name != "reserved" else 0
    return total
