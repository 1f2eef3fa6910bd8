"""Sources whose samples are whole files."""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.datasets.sources.base import Source
from headrace.datasets.sources.index import Build, Index
from headrace.datasets.sources.tree import walk
from headrace.datasets.sources.unsupported import unsupported
from headrace.errors import CorruptImage, DatasetError, first_line, some_of
from headrace.storage import LOCAL, Location, Prefetch, Span, locate, untarred, without_secrets
from headrace.storage.base import MAX_RECORD_BYTES
from headrace.storage.tars import TAR_ENDING

log = logging.getLogger(__name__)

UNREAD_NOTE = "Files of other kinds are left out; convert or rename any that are images"
ID_MARK = "\0"
"""In an index, this separates a file's path from the id that its table gives it."""


class FileSource(Source):
    """Files below `folder`, as an index lists them."""

    def __init__(self, format: str, root: Location, folder: Location, index: Index) -> None:
        self.format, self.path, self._folder, self._index = format, str(root), folder, index
        self._prefix, self.is_remote = str(folder).rstrip("/") + "/", folder.storage.is_remote
        self.classes, self.notes = index.facts["classes"], tuple(index.facts["notes"])
        self.groups = index.groups if len(index.groups) else None
        self._rows = index.label_rows(len(self.classes)) if index.multi_label else None
        if len(index.targets):
            self.task, self._rows = index.facts["task"], index.targets.reshape(len(index), -1)

    @property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return self._index.labels if self._rows is None else self._rows

    def name(self, index: int) -> str:
        return self._prefix + self.key(index)

    def id(self, index: int) -> str:
        return self._index.name(index).partition(ID_MARK)[2] or super().id(index)

    def key(self, index: int) -> str:
        return self._index.name(index).partition(ID_MARK)[0]

    def relatives(self, groups: Collection[int]) -> list[str]:
        """The index gives each one's group, or None for one in a scored split."""
        found = self._index.facts.get("relatives", {}).items()
        return [self._prefix + name for name, group in found if group is None or group in groups]

    def may_hold(self, extensions: Sequence[str]) -> bool:
        """Much quicker than asking for each name."""
        names = self._index.columns["names"].tobytes().lower()
        return any(extension.encode() in names for extension in extensions)

    def boxes(self, index: int) -> np.ndarray:
        return self._index.boxes(index)

    def read(self, indices: np.ndarray) -> list[Any]:
        return as_stored(self._folder.read_files(self._files(indices)))

    def prefetch(self, upcoming: Iterable[np.ndarray]) -> Prefetch:
        return self._folder.prefetch_files(map(self._files, upcoming))

    def _files(self, indices: np.ndarray) -> list[bytes]:
        names, mark = self._index.names(indices), ID_MARK.encode()
        return [name.partition(mark)[0] for name in names] if names and mark in names[0] else names


class FileList(Source):
    """Unlabelled images: the files given, and those at any depth in the folders given."""

    format = "files"

    def __init__(self, paths: Sequence[str]) -> None:
        self._places: list[Location] = []
        self._names: list[str] = []
        self._others: list[str] = []
        for path in paths:
            try:
                self._add(path, locate(path))
            except OSError as error:
                raise DatasetError(
                    f"Cannot open {error.filename}: {first_line(error)}. Check its permissions."
                ) from None
        self.path, self.classes = some_of(map(without_secrets, paths)), [""]
        if not self._names:
            unread = unsupported(self._others)
            cure = f"It has {unread}" if unread else "Give files or folders."
            raise DatasetError(f"There are no images in {self.path}. {cure}")
        self.labels = np.zeros(len(self._names), np.int32)

    def _add(self, path: str, place: Location) -> None:
        shown = without_secrets(path)
        if not place.exists():
            raise DatasetError(f"{shown} does not exist. Check the path.")
        place = untarred(place) if TAR_ENDING.search(place.name) and place.is_file() else place
        if not place.is_dir():
            self._places.append(place)
            self._names.append(shown)
            return
        listing = walk(place, Build(Path()))
        self._places += [place / name for name in listing.images]
        self._names += [os.path.join(shown, name) for name in listing.images]
        self._others += listing.others
        if listing.unread:
            log.warning(
                f"{UNREAD_NOTE}: {some_of((os.path.join(shown, n) for n in listing.unread), 3)}."
            )

    def name(self, index: int) -> str:
        return self._names[index]

    def id(self, index: int) -> str:
        return self._names[index]

    def read(self, indices: np.ndarray) -> list[Any]:
        places = [self._places[index] for index in indices.tolist()]
        if len({place.storage for place in places}) == 1:
            return as_stored(places[0].storage.read([Span(place.key) for place in places]))
        return as_stored([place.storage.read([Span(place.key)])[0] for place in places])


def read_file(path: str | os.PathLike[str]) -> Any:
    return as_stored(LOCAL.read([Span(os.fspath(path))]))[0]


def as_stored(found: list[Any]) -> list[Any]:
    return [_unreadable(each) if isinstance(each, OSError) else each for each in found]


def _unreadable(error: OSError) -> CorruptImage:
    if error.errno == errno.EFBIG:
        return CorruptImage(f"it is over the limit of {MAX_RECORD_BYTES:,} bytes")
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # the machine's fault
        raise DatasetError(f"Cannot read images: {first_line(error)}. Use fewer workers.")
    return CorruptImage(f"it cannot be read ({first_line(error)})")
