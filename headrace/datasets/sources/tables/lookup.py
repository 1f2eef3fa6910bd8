"""Which image file a table's cell names."""

from __future__ import annotations

import collections
import functools
import re
import unicodedata
from collections.abc import Sequence
from urllib.parse import unquote

from headrace.datasets.decode import dicom
from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.datasets.sources.splits import is_generic, is_split_name, split_in
from headrace.errors import DatasetError

COMPANION_FOLDER = re.compile(
    r"(?i)(^|[/_ -])(masks?|segmentations?|trimaps?|annotations?|thumbnails?)[/_ -]"
)
WHOLE_NUMBER = re.compile(r"(^|/)0*(\d+)(?:\.0)?$")
UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")
"""Label Studio puts one before the name of each file that is uploaded."""


def split_of(path: str) -> str | None:
    """The split that the outermost such folder of a path names."""
    return next((split_in(name) for name in path.split("/")[:-1] if is_split_name(name)), None)


def _key(path: str) -> str:
    key = (path if path.isascii() else unicodedata.normalize("NFC", path)).casefold()
    stem, _, extension = key.rpartition(".")
    return stem if extension in EXTENSIONS and stem else key


def _without_zeros(key: str) -> str:
    return WHOLE_NUMBER.sub(r"\1\2", key)


class Lookup:
    """A cell may be any ending of a file's path, with or without its extension, in any case."""

    def __init__(self, files: Sequence[str], is_lenient: bool = False) -> None:
        """If it `is_lenient`, a cell that names nothing may be a URL, or have lost its zeros."""
        self.files, self._keys, self._is_lenient = files, [_key(f) for f in files], is_lenient
        folders = {file.rpartition("/")[0] for file in files}
        self._folder_names = {name for folder in folders for name in _key(folder).split("/")}
        self._splits = {folder: split_of(f"{folder}/") for folder in folders}
        self._split_names = set(self._splits.values())
        self._by_depth: dict[int, dict[str, int | list[int]]] = {}

    @functools.cached_property
    def folders(self) -> dict[str, list[int]]:
        """The files at any depth in each folder, but for folders such as images/ and train/."""
        inside = collections.defaultdict(list)
        for file, path in enumerate(self.files):
            while path := path.rpartition("/")[0]:
                inside[path].append(file)
        return {path: own for path, own in inside.items() if not is_generic(path.split("/")[-1])}

    def names_image(self, cell: str) -> float:
        """How closely: the number of a path's parts that match, less a half if it was respelt."""
        closeness = self._match(cell)[1] if cell else 0
        return closeness if self._is_lenient else bool(closeness)

    def is_respelt(self, cell: str) -> bool:
        return self._match(cell)[1] % 1 > 0

    def split(self, file: int) -> str | None:
        return self._splits[self.files[file].rpartition("/")[0]]

    def find(self, cell: str, home: str, split: str | None) -> int | None:
        """`home` is the table's folder, as a prefix, and `split` is the one that the row is in."""
        found = self.candidates(cell) if cell else []
        if split and split in self._split_names and "/" not in cell:
            # Row 7 of train.csv is not test/7.jpg, even if train/7.jpg is missing.
            found = [file for file in found if self.split(file) in (split, None)]
        if len(found) < 2:
            return found[0] if found else None
        path = cell.replace("\\", "/")
        preferences = (
            lambda name: _key(name) == _key(home + path),
            lambda name: name.startswith(home),
            lambda name: split_of(name) == (split or "train"),
            lambda name: not COMPANION_FOLDER.search(name),
            lambda name: name.endswith(path),
            lambda name: name.rpartition(".")[0].endswith(path),
            lambda name: not name.lower().endswith(dicom.EXTENSIONS),
        )
        for prefers in preferences:
            found = [file for file in found if prefers(self.files[file])] or found
        if len(found) > 1:
            raise DatasetError(
                f"The table's '{cell}' could be {self.files[found[0]]} or {self.files[found[1]]}. "
                "Give its folder in the table. If only one of those is an image of the dataset, "
                "say which with include, such as "
                f"--include '{_glob_for(*(self.files[file] for file in found[:2]))}'."
            )
        return found[0]

    def candidates(self, cell: str) -> list[int]:
        return self._match(cell)[0]

    def _match(self, cell: str) -> tuple[list[int], float]:
        found, depth = self._ending_in(_key(cell))
        if found or not self._is_lenient:
            return found, depth
        path = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
        for key in map(_key, (path, UPLOAD_PREFIX.sub("", path))):
            lookup = self._unpadded if WHOLE_NUMBER.search(key) else self
            found, depth = lookup._ending_in(_without_zeros(key))
            if found:
                return found, depth - 0.5
        return [], 0

    @functools.cached_property
    def _unpadded(self) -> Lookup:
        is_padded = any("/0" in key or key.startswith("0") for key in self._keys)
        return Lookup(list(map(_without_zeros, self._keys))) if is_padded else self

    def _ending_in(self, key: str) -> tuple[list[int], int]:
        if "/" in key or "\\" in key:
            parts = [part for part in re.split(r"[/\\]", key) if part not in ("", ".", "..")]
            # The start of a path from the publisher's own machine names no folder here.
            while len(parts) > 1 and not self._folder_names.issuperset(parts[:-1]):
                del parts[0]
            key = "/".join(parts)
        depth = key.count("/") + 1
        found = self._endings(depth).get(key)
        return ([], 0) if found is None else ([found] if isinstance(found, int) else found, depth)

    def _endings(self, depth: int) -> dict[str, int | list[int]]:
        if depth not in self._by_depth:
            endings: dict[str, int | list[int]] = {}
            for file, key in enumerate(self._keys):
                ending = "/".join(key.rsplit("/", depth)[-depth:])
                known = endings.setdefault(ending, file)
                if isinstance(known, list):
                    known.append(file)
                elif known != file:
                    endings[ending] = [known, file]
            self._by_depth[depth] = endings
        return self._by_depth[depth]


def _glob_for(wanted: str, other: str) -> str:
    folder = wanted.rpartition("/")[0]
    return f"*.{wanted.rpartition('.')[2]}" if folder == other.rpartition("/")[0] else f"{folder}/*"
