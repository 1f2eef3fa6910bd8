"""Which image file a table's cell names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.datasets.sources.splits import is_split_name, split_in
from headrace.errors import DatasetError

COMPANION_FOLDER = re.compile(
    r"(?i)(^|[/_ -])(masks?|segmentations?|trimaps?|annotations?|thumbnails?)[/_ -]"
)


def split_of(path: str) -> str | None:
    """The split that the outermost such folder of a path names."""
    return next((split_in(name) for name in path.split("/")[:-1] if is_split_name(name)), None)


def _key(path: str) -> str:
    key = (path if path.isascii() else unicodedata.normalize("NFC", path)).casefold()
    stem, _, extension = key.rpartition(".")
    return stem if extension in EXTENSIONS and stem else key


class Lookup:
    """A cell may be any ending of a file's path, with or without its extension, in any case."""

    def __init__(self, files: Sequence[str]) -> None:
        self.files, self._keys = files, [_key(file) for file in files]
        folders = {file.rpartition("/")[0] for file in files}
        self._folder_names = {name for folder in folders for name in _key(folder).split("/")}
        self._splits = {folder: split_of(f"{folder}/") for folder in folders}
        self._split_names = set(self._splits.values())
        self._by_depth: dict[int, dict[str, int | list[int]]] = {}

    def names_image(self, cell: str) -> bool:
        return bool(cell) and bool(self.candidates(cell))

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
        )
        for prefers in preferences:
            found = [file for file in found if prefers(self.files[file])] or found
        if len(found) > 1:
            raise DatasetError(
                f"The table's '{cell}' could be {self.files[found[0]]} or {self.files[found[1]]}. "
                "Say which files are the images with include, such as "
                f"--include '{_glob_for(*(self.files[file] for file in found[:2]))}'."
            )
        return found[0]

    def candidates(self, cell: str) -> list[int]:
        key = _key(cell)
        if "/" in key or "\\" in key:
            parts = [part for part in re.split(r"[/\\]", key) if part not in ("", ".", "..")]
            # The start of a path from the publisher's own machine names no folder here.
            while len(parts) > 1 and not self._folder_names.issuperset(parts[:-1]):
                del parts[0]
            key = "/".join(parts)
        found = self._endings(key.count("/") + 1).get(key)
        return [] if found is None else [found] if isinstance(found, int) else found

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
