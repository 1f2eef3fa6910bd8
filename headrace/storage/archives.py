"""What zip and tar archives share: a sorted table of members, read as a tree of folders."""

from __future__ import annotations

import bisect
import errno
import posixpath
from typing import Any

import numpy as np

from headrace.storage.base import Entry, Listed, Location, Stat, Storage, os_error


class ArchiveStorage(Storage):
    _keys: list[str]
    """Sorted. A folder's ends with a slash."""
    _members: np.ndarray
    """A record for each key, with its `size`."""

    def __init__(self, archive: Location) -> None:
        found = archive.stat()
        if found is None:
            raise os_error(errno.ENOENT, archive)
        self._archive, self._version = archive, found.version

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArchiveStorage) and other._archive == self._archive

    def __hash__(self) -> int:
        return hash(self._archive)

    def describe(self, key: str) -> str:
        return f"{self._archive}{key.rstrip('/')}"

    def parent(self, key: str) -> Location:
        return self._archive.parent if key == "/" else super().parent(key)

    def scan(self, key: str) -> list[Entry]:
        prefix, entries = key.rstrip("/") + "/", []
        row, end = self._rows_below(prefix)
        if row == end and key != "/":
            raise os_error(errno.ENOENT, self.describe(key))
        while row < end:
            name, slash, _ = self._keys[row][len(prefix) :].partition("/")
            entries.append(Listed(name, bool(slash)))
            row = self._rows_below(f"{prefix}{name}/")[1] if slash else row + 1
        return [entry for entry in entries if entry.name]

    def stat(self, key: str) -> Stat | None:
        member = self._member(key)
        if member is not None:
            return Stat(False, int(member["size"]), self._version)
        first, end = self._rows_below(key.rstrip("/") + "/")
        return Stat(True, 0, self._version) if first < end or key == "/" else None

    def _rows_below(self, prefix: str) -> tuple[int, int]:
        after = prefix[:-1] + chr(ord("/") + 1)
        return bisect.bisect_left(self._keys, prefix), bisect.bisect_left(self._keys, after)

    def _member(self, key: str) -> Any:
        row = bisect.bisect_left(self._keys, key)
        return self._members[row] if self._keys[row : row + 1] == [key] else None


def member_key(name: str) -> str:
    """Always inside the archive, whatever the name."""
    key = posixpath.normpath("/" + name.lstrip("/")).rstrip("/")
    return f"{key}/" if name.endswith("/") else key
