"""Tar archives. A plain one is read in place, and a compressed one from a plain copy in the cache.
No member ever becomes a file, so none can land outside the cache."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from headrace.errors import DatasetError, OverLimit, first_line
from headrace.files import write_text
from headrace.storage import unpacking
from headrace.storage.archives import ArchiveStorage, member_key
from headrace.storage.base import (
    MAX_RECORD_BYTES,
    WHOLE,
    Entry,
    Listed,
    Location,
    Prefetch,
    RangeStream,
    Span,
    Stat,
    Storage,
    os_error,
)
from headrace.storage.cache_folder import locked

TAR_ENDING = re.compile(r"(?i)(?<=.)\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$")
MEMBER = np.dtype([("start", "<i8"), ("size", "<i8")])
MAX_TEXT_BYTES = 16 << 20
"""For a tar header, a label or a .json member."""
MAX_NAME_LENGTH, MAX_DEPTH = 4096, 100
MAX_NESTING = 3
"""Archives within archives, as in a download of ImageNet's tar of tars. Deeper ones stay files."""
INNER_GROWTH_BYTES = 1 << 20
"""In place of FREE_GROWTH_BYTES, since an archive may hold any number of others."""
FAULTS = (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError)


class SmallReads:
    def __init__(self, file: IO[bytes]) -> None:
        self._read, self.seek, self.tell = file.read, file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_TEXT_BYTES:
            raise tarfile.ReadError(f"a header or label claims {size} bytes")
        return self._read(size)


def members_of(file: SmallReads) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:") as archive:  # type: ignore[call-overload]
        while member := archive.next():
            if member.size < 0 or archive.offset <= member.offset:
                raise tarfile.ReadError("a member has a negative size")
            archive.members.clear()
            yield member
        file.seek(archive.offset)
    # tarfile stops without a word at a bad header, at a cut between members, and at any zeros.
    end = file.read(tarfile.BLOCKSIZE)
    if len(end) < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it has no end marker, so it was cut short")
    while end:
        if end.strip(b"\0"):
            raise tarfile.ReadError(f"it cannot be read past byte {archive.offset:,}")
        end = file.read(1 << 20)


class TarStorage(ArchiveStorage):
    def __init__(self, archive: Location) -> None:
        super().__init__(archive)
        outer = archive.storage
        self.nesting: int = outer.nesting + 1 if isinstance(outer, TarStorage) else 1
        free = unpacking.FREE_GROWTH_BYTES if self.nesting == 1 else INNER_GROWTH_BYTES
        is_plain = archive.read_start(262)[257:] == b"ustar" and outer.has_ranges(archive.key)
        self._file = archive if is_plain else unpacking.plain_copy(archive, free)
        self.is_remote = self._file.storage.is_remote
        rows = _cached_directory(archive, self._file)
        self._keys = sorted(rows)
        self._members = np.array([tuple(rows[key]) for key in self._keys], MEMBER)
        self._ratio = self._file.size() / archive.size() * outer.compression_ratio(archive.key)

    def names(self) -> list[str]:
        """Of its files."""
        return [key[1:] for key in self._keys if not key.endswith("/")]

    def compression_ratio(self, key: str) -> float:
        return max(self._ratio, 1)

    def local_range(self, key: str) -> tuple[Path, int] | None:
        outer = self._file.storage.local_range(self._file.key)
        return outer and (outer[0], outer[1] + int(self._member(key)["start"]))

    def read(self, spans: Sequence[Span]) -> list[Any]:
        ranges = list(map(self._in_archive, spans))
        found = iter(self._file.storage.read([each for each in ranges if isinstance(each, Span)]))
        return [next(found) if isinstance(each, Span) else each for each in ranges]

    def open(self, key: str) -> IO[bytes]:
        member = self._member(key)
        if member is None:
            raise os_error(errno.ENOENT, self.describe(key))
        file = self._file.open()

        def read(offset: int, size: int) -> bytes:
            file.seek(int(member["start"]) + offset)
            return file.read(size)

        return io.BufferedReader(RangeStream(read, int(member["size"]), file.close))

    def _in_archive(self, span: Span) -> Span | OSError:
        member = self._member(span.key)
        if member is None:
            return os_error(errno.ENOENT, self.describe(span.key))
        start, size = member.item()
        size = size if span.size == WHOLE else max(min(span.size, size - span.offset), 0)
        if size > MAX_RECORD_BYTES:
            return os_error(errno.EFBIG, self.describe(span.key))
        version = self._version if self._file is self._archive else 0
        return Span(self._file.key, start + span.offset, size, version)


class TarsAsFolders(Storage):
    """What lies below `top`, with cats.tar shown as the folder cats."""

    def __init__(self, top: Location) -> None:
        self._top = Location(TarStorage(top), "/") if top.is_file() else top
        self._folders, self.is_remote = {"/": self._top}, self._top.storage.is_remote
        self._archives: dict[str, dict[str, str]] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TarsAsFolders) and other._top == self._top

    def __hash__(self) -> int:
        return hash(self._top)

    def describe(self, key: str) -> str:
        return f"{self._top}{key.rstrip('/')}"

    def parent(self, key: str) -> Location:
        return self._top.parent if key == "/" else super().parent(key)

    def scan(self, key: str) -> list[Entry]:
        folder, archives = self._folder(key), self._archives_in(key)
        files = {*archives.values()}
        kept = [Listed(e.name, e.is_dir()) for e in folder.scan() if e.name not in files]
        return [*kept, *(Listed(name, True) for name in archives)]

    def stat(self, key: str) -> Stat | None:
        folder, name = posixpath.split(key)
        if archive := self._archives_in(folder).get(name):  # without unpacking it
            found = (self._folder(folder) / archive).stat()
            return found and Stat(True, 0, found.version)
        return self._place(key).stat()

    def open(self, key: str) -> IO[bytes]:
        return self._place(key).open()

    def has_ranges(self, key: str) -> bool:
        place = self._place(key)
        return place.storage.has_ranges(place.key)

    def compression_ratio(self, key: str) -> float:
        place = self._place(key)
        return place.storage.compression_ratio(place.key)

    def local_range(self, key: str) -> tuple[Path, int] | None:
        place = self._place(key)
        return place.storage.local_range(place.key)

    def read(self, spans: Sequence[Span]) -> list[Any]:
        """In one request to each storage that is no tar."""
        found: list[Any] = list(map(self._outermost, spans))
        for storage in {each[0] for each in found if not isinstance(each, OSError)}:
            own = [n for n, each in enumerate(found) if type(each) is tuple and each[0] == storage]
            for n, data in zip(own, storage.read([found[n][1] for n in own])):
                found[n] = data
        return found

    def prefetch(self, upcoming: Iterable[Sequence[Span]]) -> Prefetch:
        storage = self._top.storage
        while isinstance(storage, TarStorage):
            storage = storage._file.storage
        batches = (map(self._outermost, spans) for spans in upcoming)
        return storage.prefetch(
            [each[1] for each in batch if isinstance(each, tuple) and each[0] == storage]
            for batch in batches
        )

    def _outermost(self, span: Span) -> tuple[Storage, Span] | OSError:
        place = self._place(span.key)
        storage, found = place.storage, span._replace(key=place.key)
        while isinstance(storage, TarStorage):
            inner = storage._in_archive(found)
            if isinstance(inner, OSError):
                return inner
            storage, found = storage._file.storage, inner
        return storage, found

    def _place(self, key: str) -> Location:
        folder, name = posixpath.split(key)
        return self._folder(folder) / name

    def _folder(self, key: str) -> Location:
        if key not in self._folders:
            above, name = posixpath.split(key)
            archive = self._archives_in(above).get(name)
            place = self._folder(above) / (archive or name)
            self._folders[key] = Location(TarStorage(place), "/") if archive else place
        return self._folders[key]

    def _archives_in(self, key: str) -> dict[str, str]:
        """By the folder that each stands for. One that has been unpacked there stays a file."""
        if key not in self._archives:
            folder = self._folder(key)
            is_open = getattr(folder.storage, "nesting", 0) < MAX_NESTING and folder.is_dir()
            names = {entry.name: entry.is_dir() for entry in folder.scan()} if is_open else {}
            stems = {TAR_ENDING.sub("", n): n for n in reversed(names) if not names[n]}
            self._archives[key] = {stem: n for stem, n in stems.items() if stem not in names}
        return self._archives[key]


def _cached_directory(archive: Location, plain: Location) -> dict[str, Any]:
    """A tar has none of its own, and ImageNet's takes minutes to go through."""
    home = unpacking.home_of(archive)
    with locked(home):
        version, record = list(archive.stat() or ()), home / "members.json"
        with contextlib.suppress(OSError, ValueError):
            known, rows = json.loads(record.read_text())
            if known == version:
                return rows
        rows = _directory(archive, plain)
        write_text(record, json.dumps([version, rows]))
        return rows


def _directory(archive: Location, plain: Location) -> dict[str, tuple[int, int]]:
    """Each member's start and size. A link that leads out of the archive is an empty file."""
    rows, links = {}, {}
    try:
        with plain.open() as file:
            for member in members_of(SmallReads(file)):
                name = member.name
                if len(name) > MAX_NAME_LENGTH or name.count("/") > MAX_DEPTH:
                    raise OverLimit(f"{archive} has a path of {len(name):,} characters. Remove it.")
                if member.issparse():
                    raise OverLimit(f"{name} in {archive} is sparse. Unpack it, if you trust it.")
                key = member_key(name + "/" * member.isdir())
                rows[key] = member.offset_data, member.size * member.isreg()
                if member.issym() or member.islnk():
                    home = os.path.dirname(key) if member.issym() else "/"
                    links[key] = member_key(posixpath.join(home, member.linkname))
    except FAULTS as error:
        raise DatasetError(
            f"{archive} is corrupt: {first_line(error)}. Copy or download it again."
        ) from None
    return {**rows, **{key: rows.get(target, (0, 0)) for key, target in links.items()}}
