"""Keeping the small, scattered parts of a remote file that are read whenever a dataset is opened.

They are kept as an index is, outside the disk cache, where the dataset's images would evict them.
"""

from __future__ import annotations

import contextlib
import errno
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from headrace.files import replacing
from headrace.hashing import derive
from headrace.storage.base import Location, RangeStream, os_error
from headrace.storage.cache_folder import cache_folder

LEAST_READ, MOST_READ_AHEAD, NEAR = 8 << 10, 512 << 10, 64 << 10


@contextlib.contextmanager
def open_remembered(file: Location, remember: bool) -> Iterator[RangeStream]:
    """A stream that makes no request for a read that was remembered of this version of the file."""
    stat = file.stat()
    if stat is None:
        raise os_error(errno.ENOENT, file)
    path = cache_folder() / "parts" / f"{derive(ascii(str(file))):016x}"
    parts = _load(path, stat.version)
    count = len(parts)
    with contextlib.closing(_ReadAhead(file)) as reader:

        def read(offset: int, size: int) -> Any:
            data = parts.get((offset, size)) or reader.read(offset, size)
            if remember:
                parts[offset, size] = data
            return data

        yield RangeStream(read, stat.size)
    if len(parts) > count and file.storage.has_version(file.key):
        with contextlib.suppress(OSError):  # a cache that fails is only not used
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as out:
                header = json.dumps([stat.version, list(parts)]).encode()
                out.write(zlib.compress(b"".join([header, b"\n", *parts.values()]), 1))


def _load(path: Path, version: int) -> dict[tuple[int, int], bytes]:
    """zlib has a checksum, so a corrupt entry is an absent one."""
    with contextlib.suppress(OSError, zlib.error):
        content = io.BytesIO(zlib.decompress(path.read_bytes()))
        stored_version, spans = json.loads(content.readline())
        if stored_version == version:
            return {(offset, size): content.read(size) for offset, size in spans}
    return {}


class _ReadAhead:
    """Requests grow while the reads lie close together, and are small when they do not."""

    def __init__(self, file: Location) -> None:
        self._file, self._start, self._window, self._ahead = file, 0, b"", LEAST_READ
        self._stream: IO[bytes] | None = None

    def read(self, offset: int, size: int) -> bytes:
        end = self._start + len(self._window)
        if not self._start <= offset <= end - size:
            is_near = self._start <= offset < end + NEAR
            self._ahead = min(2 * self._ahead, MOST_READ_AHEAD) if is_near else LEAST_READ
            self._stream = self._stream or self._file.open()
            unbuffered = getattr(self._stream, "raw", self._stream)
            unbuffered.seek(offset)
            self._start, self._window = offset, unbuffered.read(max(size, self._ahead))
        return self._window[offset - self._start :][:size]

    def close(self) -> None:
        if self._stream:
            self._stream.close()
