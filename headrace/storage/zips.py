"""Zip archives, read in place from any other storage."""

from __future__ import annotations

import contextlib
import errno
import io
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from headrace.errors import DatasetError, first_line
from headrace.storage.archives import ArchiveStorage, member_key
from headrace.storage.base import (
    MAX_RECORD_BYTES,
    WHOLE,
    Location,
    Prefetch,
    RangeStream,
    Span,
    os_error,
)

MEMBER = np.dtype([(field, "<i8") for field in ("start", "end", "packed", "size", "method", "crc")])
"""`start` and `end` enclose a member's header and its data."""
HEADER = struct.Struct("<4s22xHH")
"""A member's signature, and the lengths of the name and extra field that precede its data."""
MAX_HEADER_BYTES = HEADER.size + 2 * 0xFFFF
METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""zipfile puts no bound on the memory that it takes to unpack the others."""
ENCRYPTED, UTF8_NAME = 0x1, 0x800
CORRUPTION = (zipfile.BadZipFile, zlib.error, EOFError, struct.error)


class ZipStorage(ArchiveStorage):
    def __init__(self, archive: Location) -> None:
        super().__init__(archive)
        self.is_remote = archive.storage.is_remote
        self._keys, self._members = _directory(archive, archive.size())
        self._data_starts: dict[int, int] = {}

    def local_range(self, key: str) -> tuple[Path, int] | None:
        outer = self.has_ranges(key) and self._archive.storage.local_range(self._archive.key)
        if not outer:
            return None
        return outer[0], outer[1] + self._data_start(int(self._member(key)["start"]))

    def has_ranges(self, key: str) -> bool:
        member = self._member(key)
        return member is None or bool(member["method"] == zipfile.ZIP_STORED)

    def compression_ratio(self, key: str) -> float:
        member = self._member(key)
        return 1 if member is None else max(member["size"] / max(member["packed"], 1), 1)

    def read(self, spans: Sequence[Span]) -> list[Any]:
        members = [self._member(span.key) for span in spans]
        found = self._archive.storage.read([*map(self._in_archive, spans, members)])
        return [*map(self._extract, spans, members, found)]

    def prefetch(self, upcoming: Iterable[Sequence[Span]]) -> Prefetch:
        return self._archive.storage.prefetch(
            [self._in_archive(span, self._member(span.key)) for span in spans] for spans in upcoming
        )

    def open(self, key: str) -> IO[bytes]:
        member = self._member(key)
        if member is None:
            raise os_error(errno.ENOENT, self.describe(key))
        file = self._archive.open()
        with _as_os_error(self.describe(key)):
            file.seek(member["start"])
            stream = _unpacking(file, member)
        start = file.tell()

        def read(offset: int, size: int) -> bytes:
            with _as_os_error(self.describe(key)):
                if self.has_ranges(key):
                    file.seek(start + offset)
                    return file.read(size)
                stream.seek(offset)
                return stream.read(size)

        return io.BufferedReader(RangeStream(read, int(member["size"]), file.close))

    def _in_archive(self, span: Span, member: Any) -> Span:
        if member is None or (span.size == WHOLE and member["size"] > MAX_RECORD_BYTES):
            start, size = 0, 0
        elif span.size == WHOLE or member["method"] != zipfile.ZIP_STORED:
            start, size = member["start"], member["end"] - member["start"]
        else:
            start = self._data_start(int(member["start"])) + span.offset
            size = max(min(span.size, member["size"] - span.offset), 0)
        return Span(self._archive.key, int(start), int(size), self._version)

    def _data_start(self, header_start: int) -> int:
        if header_start not in self._data_starts:
            span = Span(self._archive.key, header_start, HEADER.size, self._version)
            (header,) = self._archive.storage.read([span])
            if isinstance(header, OSError):
                raise header
            with _as_os_error(self._archive):
                self._data_starts[header_start] = header_start + _header_length(header)
        return self._data_starts[header_start]

    def _extract(self, span: Span, member: Any, data: Any) -> Any:
        if isinstance(data, OSError):
            raise DatasetError(f"Cannot read {self._archive}: {first_line(data)}. Restore it.")
        if member is None:
            return os_error(errno.ENOENT, self.describe(span.key))
        if span.size != WHOLE and member["method"] == zipfile.ZIP_STORED:
            return data
        if member["size"] > MAX_RECORD_BYTES:
            return os_error(errno.EFBIG, self.describe(span.key))
        try:
            with _as_os_error(self.describe(span.key)):
                whole = memoryview(_unpacking(io.BytesIO(data), member).read(int(member["size"])))
        except OSError as error:
            return error
        return whole if span.size == WHOLE else whole[span.offset : span.offset + span.size]


def _directory(archive: Location, length: int) -> tuple[list[str], np.ndarray]:
    """Sorted keys, in which a folder's ends with a slash, and their members."""
    try:
        with archive.open() as file, zipfile.ZipFile(file) as opened:
            infos = sorted(opened.infolist(), key=lambda info: info.header_offset)
    except (*CORRUPTION, NotImplementedError, ValueError) as error:
        raise DatasetError(
            f"{archive} is not a whole zip archive: {first_line(error)}. Download it again."
        ) from None
    rows = {}
    for info, following in zip(infos, [*(each.header_offset for each in infos[1:]), length]):
        if info.flag_bits & ENCRYPTED or info.compress_type not in METHODS:
            problem = "a password" if info.flag_bits & ENCRYPTED else "an unusual compression"
            raise DatasetError(f"{archive} has {problem}. Unzip it, and give the folder.")
        start, packed = info.header_offset, info.compress_size
        if not 0 <= start <= following - packed or info.file_size >> 62:
            raise DatasetError(f"{archive} is corrupt: its members overlap. Download it again.")
        end = min(following, start + MAX_HEADER_BYTES + packed)
        rows[_key(info)] = start, end, packed, info.file_size, info.compress_type, info.CRC
    keys = sorted(rows)
    return keys, np.array([rows[key] for key in keys], MEMBER)


def _key(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    if not info.flag_bits & UTF8_NAME:  # macOS and Info-ZIP write UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return member_key(name)


def _header_length(header: Any) -> int:
    signature, *lengths = HEADER.unpack(header)
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile("its header in the archive is corrupt")
    return HEADER.size + sum(lengths)


def _unpacking(file: IO[bytes], member: Any) -> IO[bytes]:
    """A member's contents, from a file that stands at its header. The checksum is checked."""
    file.seek(_header_length(file.read(HEADER.size)) - HEADER.size, io.SEEK_CUR)
    info = zipfile.ZipInfo("this member")
    _, _, info.compress_size, info.file_size, info.compress_type, info.CRC = member.item()
    return zipfile.ZipExtFile(file, "r", info)  # type: ignore[return-value]


@contextlib.contextmanager
def _as_os_error(file: object) -> Iterator[None]:
    try:
        yield
    except CORRUPTION as error:
        raise OSError(errno.EBADMSG, first_line(error), str(file)) from None
