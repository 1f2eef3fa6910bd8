"""A split's columns, built once and mapped from the user's cache by every process."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import json
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from headrace.datasets.order import derive
from headrace.files import sync, write_text

log = logging.getLogger(__name__)

INDEX_VERSION = 2
COLUMNS = {
    "labels": "<i4",
    "offsets": "<i8",
    "sizes": "<u4",
    "name_ends": "<i8",
    "names": "u1",
    "box_ends": "<u4",
    "boxes": "<f4",
}
OUTDATED_SECONDS = 30 * 24 * 3600
"""Old columns stay this long, as a run that is under way may still start workers on them."""
SETTLING_SECONDS = 2
"""A folder changed this lately may change again without its timestamp moving."""


@dataclass
class Rows:
    """Some samples, such as one shard's or one class's."""

    names: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    boxes: list[Sequence[Sequence[float]]] = field(default_factory=list)
    class_names: set[tuple[int, str]] = field(default_factory=set)
    """Each (label, name) that the samples state."""


class Index:
    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self._folder, self.facts = folder, facts
        self.labels, self.offsets, self.sizes, *rest = map(self._map, COLUMNS)
        self._name_ends, self._names, self._box_ends, self._boxes = rest

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._folder, self.facts)

    def name(self, index: int) -> bytes:
        start = self._name_ends[index - 1] if index else 0
        return self._names[start : self._name_ends[index]].tobytes()

    def boxes(self, index: int) -> np.ndarray:
        start = self._box_ends[index - 1] if index else 0
        return self._boxes.reshape(-1, 4)[start : self._box_ends[index]]

    def _map(self, column: str) -> np.ndarray:
        path, dtype = self._folder / column, COLUMNS[column]
        return (
            np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
        )


@dataclass
class Build:
    """Handed to the function that scans a split."""

    home: Path
    """For files that outlive this build, such as unpacked shards."""
    facts: dict[str, Any] = field(default_factory=dict)
    stamps: dict[str, Any] = field(default_factory=dict)

    def watch(self, path: Path | str) -> None:
        """Index again when `path` changes. Call this before reading it."""
        found = stamp(path)
        unsettled = os.path.isdir(path) and abs(time.time() - found[2] / 1e9) < SETTLING_SECONDS
        self.stamps[str(path)] = None if unsettled else found


def stamp(path: Path | str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("HEADRACE_CACHE") or Path(base, "headrace")).absolute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else _temporary_cache(folder)


@functools.lru_cache(maxsize=None)
def _temporary_cache(unwritable: Path) -> Path:
    log.warning(f"Cannot write to {unwritable}, so no index is kept. Set HEADRACE_CACHE elsewhere.")
    folder = tempfile.mkdtemp(prefix="headrace-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait to be the only process at work in `folder`. A killed holder lets go by itself."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def cached_index(identity: str, inputs: Any, scan: Callable[[Build], Iterable[Rows]]) -> Index:
    """The index of the split that `identity` names.

    It is built again when `inputs`, any JSON value, or a watched path has changed.
    """
    home = cache_folder() / f"index-v{INDEX_VERSION}" / f"{derive(ascii(identity)):016x}"
    with locked(home):
        return _current(home, inputs) or _build(home, inputs, scan)


def _current(home: Path, inputs: Any) -> Index | None:
    try:
        record = json.loads((home / "index.json").read_text())
        folder = home / record["folder"]
        if (
            record["inputs"] == inputs
            and all(stamp(path) == known for path, known in record["stamps"].items())
            and record["bytes"] == _column_sizes(folder)
        ):
            return Index(folder, record["facts"])
    except (OSError, ValueError, KeyError, TypeError):
        pass  # absent or corrupt, and either way it can be made again
    return None


def _build(home: Path, inputs: Any, scan: Callable[[Build], Iterable[Rows]]) -> Index:
    build, partial = Build(home), home / f"columns-{uuid.uuid4().hex}"
    partial.mkdir()
    try:
        digest = _write_columns(partial, scan(build))
        # Named for its content, so that indexing an unchanged split again disturbs no reader.
        folder = home / f"columns-{digest:016x}"
        folder.mkdir(exist_ok=True)
        for column in COLUMNS:
            sync(partial / column)
            os.replace(partial / column, folder / column)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    record = {"folder": folder.name, "bytes": _column_sizes(folder), "inputs": inputs}
    write_text(
        home / "index.json", json.dumps({**record, "facts": build.facts, "stamps": build.stamps})
    )
    for other in set(home.glob("columns-*")) - {folder}:
        if time.time() - other.stat().st_mtime > OUTDATED_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return Index(folder, build.facts)


def _column_sizes(folder: Path) -> list[int]:
    return [(folder / column).stat().st_size for column in COLUMNS]


def _write_columns(folder: Path, parts: Iterable[Rows]) -> int:
    """Each part goes straight to the disk, so building takes no more memory than one of them."""
    import crc32c

    name_total = box_total = 0
    checksums = dict.fromkeys(COLUMNS, 0)
    with contextlib.ExitStack() as stack:
        files = {column: stack.enter_context(open(folder / column, "wb")) for column in COLUMNS}
        for rows in parts:
            names = [os.fsencode(name) for name in rows.names]
            values: dict[str, Any] = {
                **vars(rows),
                "name_ends": name_total + np.cumsum([len(name) for name in names]),
                "names": np.frombuffer(b"".join(names), np.uint8),
                "box_ends": box_total + np.cumsum([len(boxes) for boxes in rows.boxes]),
                "boxes": [box for boxes in rows.boxes for box in boxes],
            }
            name_total += len(values["names"])
            box_total += len(values["boxes"])
            for column, dtype in COLUMNS.items():
                data = np.asarray(values[column], dtype).tobytes()
                files[column].write(data)
                checksums[column] = crc32c.crc32c(data, checksums[column])
    return derive(*checksums.values())
