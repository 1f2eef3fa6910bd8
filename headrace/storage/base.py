"""The contract between formats and whatever holds their bytes."""

from __future__ import annotations

import errno
import io
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from headrace.errors import DatasetError

MAX_RECORD_BYTES = 1 << 30
WHOLE = -1
ANY_VERSION = 0


class StorageError(DatasetError):
    """The storage failed, and the data may well be sound. It is never a corrupt image."""


class FileChanged(StorageError):
    """A file is no longer the one that was indexed."""

    @classmethod
    def at(cls, file: object) -> FileChanged:
        return cls(
            f"{file} has changed since the dataset was opened. Restore it, or start again to "
            "read the new data."
        )


class Entry(Protocol):
    """A name in a folder. `os.DirEntry` is one."""

    @property
    def name(self) -> str: ...

    def is_dir(self) -> bool: ...

    def is_symlink(self) -> bool: ...


class Listed(NamedTuple):
    """An `Entry` of a storage that has no links."""

    name: str
    is_folder: bool

    def is_dir(self) -> bool:
        return self.is_folder

    def is_symlink(self) -> bool:
        return False


class Stat(NamedTuple):
    is_dir: bool
    size: int
    version: int
    """Changes whenever a file's bytes, or a folder's names, do."""


class Span(NamedTuple):
    """A byte range. Reading it raises `FileChanged` unless the file still has this version."""

    key: str
    offset: int = 0
    size: int = WHOLE
    version: int = ANY_VERSION


class Prefetch:
    """Fetches samples before they are read. This one, for storage that is near, does nothing."""

    def close(self) -> None:
        """Stop fetching."""


class Storage:
    """A tree of files under keys such as /train/cat/1.jpg.

    It pickles, and threads and forked processes may share it. A fault of one file is an OSError,
    and a fault of the storage is a StorageError.
    """

    is_remote = False

    def describe(self, key: str) -> str:
        """The path or URL for messages and records. It holds no secret."""
        raise NotImplementedError

    def scan(self, key: str) -> Sequence[Entry]:
        """What a folder holds, in any order."""
        raise NotImplementedError

    def stat(self, key: str) -> Stat | None:
        """None where there is nothing."""
        raise NotImplementedError

    def read(self, spans: Sequence[Span]) -> list[Any]:
        """For each span, a memoryview or an OSError. A file that ends early gives fewer bytes."""
        raise NotImplementedError

    def read_files(self, folder: str, names: Iterable[bytes]) -> list[Any]:
        """As `read`, for whole files by their encoded paths from `folder`."""
        return self.read(_whole_files(folder, names))

    def open(self, key: str) -> IO[bytes]:
        """A buffered, seekable stream."""
        raise NotImplementedError

    def prefetch(self, upcoming: Iterable[Sequence[Span]]) -> Prefetch:
        """Start on spans, in the order in which this process will read them."""
        return Prefetch()

    def download(self, keys: Sequence[str], examples: Sequence[Span]) -> Prefetch:
        """Start copying whole files that will be read in small and scattered parts, unless those
        parts are cached already, as the `examples` of them tell."""
        return Prefetch()

    def has_ranges(self, key: str) -> bool:
        """Whether part of this file can be read without all that comes before it."""
        return True

    def has_version(self, key: str) -> bool:
        """False where only this file's size would tell that it has changed."""
        return True

    def compression_ratio(self, key: str) -> float:
        """The file's size, over the room that it takes here."""
        return 1

    def find(self, described: str) -> Location | None:
        """The place that `describe` gave this text for, if this storage or one around it has it."""
        top = self.describe("/").rstrip("/")
        if f"{described}/".startswith(f"{top}/"):
            return Location(self, described[len(top) :] or "/")
        above = self.parent("/").storage
        return None if above is self else above.find(described)

    def parent(self, key: str) -> Location:
        return Location(self, posixpath.dirname(key))

    def local_path(self, key: str) -> Path | None:
        return None

    def local_range(self, key: str) -> tuple[Path, int] | None:
        """The file on this machine that holds this one's bytes as they are, and their offset."""
        path = self.local_path(key)
        return None if path is None else (path, 0)


@dataclass(frozen=True)
class Location:
    """A file or folder in a storage, with the part of `pathlib.Path` that only reads."""

    storage: Storage
    key: str
    hidden: tuple[str, ...] = field(default=(), compare=False)
    """Endings of names that are not listed, here or below."""

    def __str__(self) -> str:
        return self.storage.describe(self.key)

    def __lt__(self, other: Location) -> bool:
        return self.key < other.key

    def __truediv__(self, relative: str) -> Location:
        key = posixpath.normpath(posixpath.join(self.key, relative))
        return Location(self.storage, key, self.hidden)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key if self.key != "/" else str(self))

    @property
    def parent(self) -> Location:
        """Above an archive's top is the folder that holds it. A storage's top is its own parent."""
        return replace(self.storage.parent(self.key), hidden=self.hidden)

    @property
    def parents(self) -> Iterator[Location]:
        place = self
        while place.parent != place:
            place = place.parent
            yield place

    @property
    def local(self) -> Path | None:
        """The path, if this is an ordinary file or folder. Only those have links and owners."""
        return self.storage.local_path(self.key)

    def stat(self) -> Stat | None:
        return self.storage.stat(self.key)

    def size(self) -> int:
        found = self.stat()
        if found is None:
            raise os_error(errno.ENOENT, self)
        return found.size

    def exists(self) -> bool:
        return self.stat() is not None

    def is_dir(self) -> bool:
        found = self.stat()
        return found is not None and found.is_dir

    def is_file(self) -> bool:
        found = self.stat()
        return found is not None and not found.is_dir

    def is_readable(self) -> bool:
        return self.local is None or os.access(self.key, os.R_OK)

    def real(self) -> str:
        """The same text for every route to one place, through links or not."""
        return str(self) if self.local is None else os.path.realpath(self.key)

    def scan(self) -> list[Entry]:
        """What this folder holds, by name."""
        entries = self.storage.scan(self.key)
        if self.hidden:
            entries = [e for e in entries if not e.name.lower().endswith(self.hidden) or e.is_dir()]
        return sorted(entries, key=lambda entry: entry.name)

    def open(self) -> IO[bytes]:
        return self.storage.open(self.key)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_start(self, size: int) -> bytes:
        if not self.storage.has_ranges(self.key):
            with self.open() as file:
                return file.read(size)
        (found,) = self.storage.read([Span(self.key, 0, min(size, self.size()))])
        if isinstance(found, OSError):
            raise found
        return bytes(found)

    def read_files(self, names: Iterable[bytes]) -> list[Any]:
        """For each path below this folder, a memoryview or an OSError, all in one request."""
        return self.storage.read_files(self.key, names)

    def prefetch_files(self, upcoming: Iterable[Iterable[bytes]]) -> Prefetch:
        return self.storage.prefetch(_whole_files(self.key, names) for names in upcoming)


def _whole_files(folder: str, names: Iterable[bytes]) -> list[Span]:
    prefix = folder.rstrip("/") + "/"
    return [Span(prefix + os.fsdecode(name)) for name in names]


class RangeStream(io.RawIOBase):
    """A seekable stream of `size` bytes, from a function of (offset, size)."""

    def __init__(
        self, read: Callable[[int, int], Any], size: int, release: Callable[[], None] = lambda: None
    ) -> None:
        self._read, self._size, self._release, self._position = read, size, release, 0

    def close(self) -> None:
        self._release()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise os_error(errno.EINVAL)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._position)
        data = self._read(self._position, size) if size > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""


def os_error(code: int, file: object = None) -> OSError:
    return OSError(code, os.strerror(code), *([] if file is None else [str(file)]))
