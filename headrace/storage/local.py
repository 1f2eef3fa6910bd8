"""Files on this machine. A key is an absolute path."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from headrace.datasets.decode import native
from headrace.storage.base import (
    MAX_RECORD_BYTES,
    WHOLE,
    Entry,
    FileChanged,
    Span,
    Stat,
    Storage,
    os_error,
)

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


@dataclass(frozen=True)
class LocalStorage(Storage):
    def describe(self, key: str) -> str:
        return key

    def scan(self, key: str) -> list[Entry]:
        with os.scandir(key) as entries:
            return list(entries)

    def stat(self, key: str) -> Stat | None:
        try:
            status = os.stat(key)
        except ValueError:  # a NUL in the name
            return None
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise
        # Unlike the time of modification, no copying tool can set this one back.
        return Stat(stat.S_ISDIR(status.st_mode), status.st_size, status.st_ctime_ns)

    def read(self, spans: Sequence[Span]) -> list[Any]:
        found = read_spans([(os.fsencode(s.key), s.offset, s.size) for s in spans])
        for key, version in {(span.key, span.version) for span in spans if span.version}:
            now = self.stat(key)
            if now and now.version != version:
                raise FileChanged.at(key)
        return [os_error(x, s.key) if isinstance(x, int) else x for s, x in zip(spans, found)]

    def read_files(self, folder: str, names: Iterable[bytes]) -> list[Any]:
        prefix = os.fsencode(folder) + b"/"
        found = read_spans([(prefix + name, 0, WHOLE) for name in names])
        return [os_error(each) if type(each) is int else each for each in found]

    def open(self, key: str) -> IO[bytes]:
        return open(key, "rb")

    def local_path(self, key: str) -> Path:
        return Path(key)


LOCAL = LocalStorage()


def read_spans(spans: Sequence[tuple[bytes, int, int]]) -> list[Any]:
    """The bytes at each (path, offset, size), or an errno. A size of -1 is the whole file."""
    if native.kernel():
        return native.kernel().read(tuple(spans), MAX_RECORD_BYTES)
    return [_read_span(*span) for span in spans]


def write_files(files: Sequence[tuple[bytes, Any]], partial: bytes) -> None:
    """Each (path, contents) is written at `partial` first, so that it appears whole."""
    if native.kernel():
        native.kernel().write(tuple(files), partial)
        return
    for path, contents in files:
        with open(partial, "wb") as file:
            file.write(contents)
        os.replace(partial, path)


def _read_span(path: bytes, offset: int, size: int) -> memoryview | int:
    try:
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            size = os.fstat(file.fileno()).st_size if size < 0 else size
            if size > MAX_RECORD_BYTES:
                return errno.EFBIG
            file.seek(offset)
            return memoryview(file.read(size))
    except OSError as error:
        return error.errno or errno.EIO
