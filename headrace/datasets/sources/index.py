"""A split's columns, built once and mapped from the user's cache by every process."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from headrace.files import sync, write_text
from headrace.hashing import derive
from headrace.storage import LOCAL, Location, is_url, locate
from headrace.storage.cache_folder import cache_folder, locked

INDEX_VERSION = 6
COLUMNS = {
    "labels": "<i4",
    "label_ends": "<u4",
    "groups": "<i8",
    "offsets": "<i8",
    "sizes": "<u4",
    "name_ends": "<i8",
    "names": "u1",
    "box_ends": "<u4",
    "boxes": "<f4",
    "targets": "<f8",
}
OUTDATED_SECONDS = 30 * 24 * 3600
"""Old columns stay this long, as a run that is under way may still start workers on them."""
RECENT_SECONDS = 2
"""A folder changed this lately may change again without its timestamp moving."""
REMOTE_THREADS = 32


@dataclass
class Rows:
    """Some samples, such as one shard's or one class's. A format fills the columns it needs."""

    names: list[str] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    """A class number for each sample; in multi-label data, a list of them."""
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    boxes: list[Sequence[Sequence[float]]] = field(default_factory=list)
    class_names: set[tuple[int, str]] = field(default_factory=set)
    """Each (label, name) that the samples state."""
    groups: list[int] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)
    """For regression, every sample's numbers, end to end. Each of `labels` is then 0."""


class Index:
    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self._folder, self.facts = folder, facts
        self.columns = {column: _map(folder / column, dtype) for column, dtype in COLUMNS.items()}
        self.labels, self._label_ends, self.groups, *rest = self.columns.values()
        self.offsets, self.sizes, self._name_ends, self._names, *rest = rest
        self._box_ends, self._boxes, self.targets = rest

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._folder, self.facts)

    def __len__(self) -> int:
        return len(self._label_ends)

    @property
    def multi_label(self) -> bool:
        """If so, `labels` holds all samples' labels end to end. See `label_rows`."""
        return self.facts.get("multi_label", False)

    def label_rows(self, classes: int, shift: int = 0) -> np.ndarray:
        """(samples, classes) of 0 and 1."""
        rows = np.zeros((len(self), classes), np.uint8)
        counts = np.diff(self._label_ends.astype(np.int64), prepend=0).astype(np.int64)
        rows[np.repeat(np.arange(len(self)), counts), self.labels + shift] = 1
        return rows

    def sample_with_highest_label(self) -> int:
        return int(np.searchsorted(self._label_ends, self.labels.argmax(), "right"))

    def name(self, index: int) -> str:
        start = self._name_ends[index - 1] if index else 0
        return os.fsdecode(self._names[start : self._name_ends[index]].tobytes())

    def names(self, indices: np.ndarray) -> list[bytes]:
        starts, text = self._name_ends[indices - 1] * (indices > 0), self._names.data
        return [
            bytes(text[a:b]) for a, b in zip(starts.tolist(), self._name_ends[indices].tolist())
        ]

    def boxes(self, index: int) -> np.ndarray:
        if not len(self._box_ends):
            return self._boxes.reshape(0, 4)
        start = self._box_ends[index - 1] if index else 0
        return self._boxes.reshape(-1, 4)[start : self._box_ends[index]]


def _map(path: Path, dtype: str) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


@dataclass
class Build:
    """Handed to the function that scans a split."""

    home: Path
    """For files that outlive this build, such as unpacked shards."""
    facts: dict[str, Any] = field(default_factory=dict)
    stamps: dict[str, Any] = field(default_factory=dict)

    def watch(self, path: Location | Path | str) -> None:
        """Index again when a file, or a folder's own entries, change. Call this before reading."""
        place = path if isinstance(path, Location) else Location(LOCAL, os.path.abspath(path))
        found = stamp(place)
        is_local_folder = bool(found and found[0] and place.local)
        is_recent = is_local_folder and abs(time.time() - found[2] / 1e9) < RECENT_SECONDS
        self.stamps[str(place)] = None if is_recent else found


def stamp(place: Location) -> list[int]:
    try:
        return list(place.stat() or ())
    except OSError:
        return []


def cached_index(
    place: Location | str, inputs: Any, scan: Callable[[Build], Iterable[Rows]], part: str = ""
) -> Index:
    """The index of what lies at `place`; `part` tells apart several indexes of one place.

    It is built again when `inputs`, any JSON value, or a watched place has changed.
    """
    place, inputs = locate(place), json.loads(json.dumps(inputs))
    home = cache_folder() / f"index-v{INDEX_VERSION}" / f"{derive(ascii(f'{place} {part}')):016x}"
    with locked(home):
        current = _current(home, place, inputs)
        return _build(home, inputs, scan) if current is None else current


def _current(home: Path, place: Location, inputs: Any) -> Index | None:
    try:
        record = json.loads((home / "index.json").read_text())
        if record.pop("checksum") != derive(json.dumps(record)) or record["inputs"] != inputs:
            return None
        index = Index(home / record["folder"], record["facts"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None  # absent or corrupt, and either way it can be made again
    is_sound = (
        _folder_name(zlib.crc32(each.data) for each in index.columns.values()) == record["folder"]
    )
    return index if is_sound and _unchanged(place, record["stamps"]) else None


def _unchanged(near: Location, stamps: dict[str, Any]) -> bool:
    def holds(described: str) -> bool:
        place = near.storage.find(described)
        if place is None and not is_url(described):
            place = Location(LOCAL, described)
        return place is not None and stamp(place) == stamps[described]

    if not near.storage.is_remote:
        return all(map(holds, stamps))
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        return all(pool.map(holds, stamps))


def _build(home: Path, inputs: Any, scan: Callable[[Build], Iterable[Rows]]) -> Index:
    for killed in home.glob("partial-*"):
        shutil.rmtree(killed, ignore_errors=True)
    build, partial = Build(home), home / f"partial-{uuid.uuid4().hex}"
    partial.mkdir()
    try:
        # Named for its content, so that indexing an unchanged split again disturbs no reader.
        folder = home / _folder_name(_write_columns(partial, scan(build), build.facts))
        folder.mkdir(exist_ok=True)
        for column in COLUMNS:
            sync(partial / column)
            os.replace(partial / column, folder / column)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    record = {"folder": folder.name, "inputs": inputs, "facts": build.facts, "stamps": build.stamps}
    record = json.loads(json.dumps(record))
    write_text(home / "index.json", json.dumps({**record, "checksum": derive(json.dumps(record))}))
    for other in set(home.glob("columns-*")) - {folder}:
        if time.time() - other.stat().st_mtime > OUTDATED_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return Index(folder, build.facts)


def _folder_name(checksums: Iterable[int]) -> str:
    return f"columns-{derive(*checksums):016x}"


def _write_columns(folder: Path, parts: Iterable[Rows], facts: dict[str, Any]) -> Iterable[int]:
    """Each part goes straight to the disk, so building takes no more memory than one of them."""
    totals = {"label_ends": 0, "name_ends": 0, "box_ends": 0}
    checksums = dict.fromkeys(COLUMNS, 0)
    with contextlib.ExitStack() as stack:
        files = {column: stack.enter_context(open(folder / column, "wb")) for column in COLUMNS}
        for rows in parts:
            if _has_label_lists(rows):
                facts["multi_label"] = True
            values = _as_columns(rows)
            for column, total in totals.items():
                values[column] = total + np.cumsum(values[column], dtype=np.int64)
                totals[column] = values[column].max(initial=total)
            for column, dtype in COLUMNS.items():
                data = np.asarray(values[column], dtype).tobytes()
                files[column].write(data)
                checksums[column] = zlib.crc32(data, checksums[column])
    return checksums.values()


def _has_label_lists(rows: Rows) -> bool:
    return not {list, tuple}.isdisjoint(map(type, rows.labels))


def _as_columns(rows: Rows) -> dict[str, Any]:
    """The columns of ends hold lengths as yet."""
    names = [os.fsencode(name) for name in rows.names]
    values = {
        **vars(rows),
        "label_ends": np.ones(len(rows.labels), np.int64),
        "name_ends": [len(name) for name in names],
        "names": np.frombuffer(b"".join(names), np.uint8),
        "box_ends": [len(boxes) for boxes in rows.boxes],
        "boxes": [box for boxes in rows.boxes for box in boxes],
    }
    if _has_label_lists(rows):
        lists = [each if isinstance(each, (list, tuple)) else [each] for each in rows.labels]
        values["labels"] = [label for each in lists for label in each]
        values["label_ends"] = [len(each) for each in lists]
    return values
