"""Hugging Face's Parquet files: a struct of `bytes` and `path` for each image, and a label.

A row group can only be decoded whole. So each is decoded once, into the disk cache, from where
its images are read like any others.
"""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.order import derive
from headrace.datasets.sources import tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.formats.parquet_schema import (
    Columns,
    columns_of,
    contents_of,
    open_parquet,
    read_images,
    read_labels,
)
from headrace.datasets.sources.formats.shard_files import check_numbering
from headrace.datasets.sources.splits import UNLABELLED, split_in, visible
from headrace.datasets.storage import FileChanged, Location
from headrace.datasets.storage.disk_cache import DiskCache
from headrace.errors import CorruptImage, DatasetError, some_of

log = logging.getLogger(__name__)

MOST_FOLDERS, DEPTH = 64, 2
MEMORY_BYTES = 1 << 30
"""For row groups that the disk cache has no room for."""
THREADS = 16


class RowGroup(NamedTuple):
    file: Location
    version: int
    number: int
    rows: int

    @property
    def name(self) -> str:
        return f"{derive(ascii(str(self.file)), self.version, self.number):016x}"


def find(root: Location, spec: DataSpec) -> Splits:
    is_file = root.is_file() and root.name.lower().endswith(".parquet")
    if not is_file and (not root.is_dir() or tree.has_class_folders(root)):
        return {}
    files = [root] if is_file else list(_parquet_files(root, DEPTH))
    by_split: dict[str, list[Location]] = collections.defaultdict(list)
    for file in files:
        named = split_in(file.name) or (None if is_file else split_in(file.parent.name))
        by_split["train" if is_file else named or ""].append(file)
    unnamed = by_split.pop("", [])
    if not by_split and (not unnamed or tree.first_image(root)):  # then it is about those images
        return {}
    if unnamed and "train" in by_split:
        log.warning(
            f"These files name no split, and are left out: {some_of(f.name for f in unnamed)}."
        )
    elif unnamed:
        by_split["train"] = unnamed
    for members in by_split.values():
        folders = sorted({str(file.parent) for file in members})
        if len(folders) > 1:
            raise DatasetError(
                f"{root} has several configurations: {some_of(folders, 3)}. Give one's folder."
            )
        check_numbering(members)
    dataset = _Parquet(root, by_split, spec)
    splits = {split: functools.partial(dataset.open, split) for split in by_split}
    if "test" in splits and dataset.is_unlabelled("test"):
        splits[UNLABELLED] = splits.pop("test")
    return dict(splits)


def _parquet_files(folder: Location, depth: int) -> Iterator[Location]:
    entries = visible(folder) if folder.is_readable() else []
    yield from (
        folder / e.name for e in entries if e.name.lower().endswith(".parquet") and not e.is_dir()
    )
    inner = [entry.name for entry in entries if entry.is_dir()]
    for name in inner if depth and len(inner) <= MOST_FOLDERS else ():
        yield from _parquet_files(folder / name, depth - 1)


class _Parquet:
    def __init__(self, root: Location, files: dict[str, list[Location]], spec: DataSpec) -> None:
        self._root, self._files, self._spec = root, files, spec
        self._contents = functools.lru_cache(maxsize=None)(self._read)

    def is_unlabelled(self, split: str) -> bool:
        return all(label is None for label in self._contents(split)[2])

    def open(self, split: str) -> Source:
        columns, groups, labels, members = self._contents(split)
        cache = DiskCache(f"{self._root} {columns.image}", self._spec.cache_size)
        source = ParquetSource(self._root, groups, columns.image, cache)
        if split == "test" and self.is_unlabelled(split):
            source.classes, source.labels = [""], np.zeros(len(labels), np.int32)
            return source
        kept = [label is not None for label in labels]
        if not any(kept):
            raise DatasetError(
                f"The {split} files of {self._root} have no labels. Check label_column."
            )
        source.classes = columns.classes or self._values()
        source.labels = self._numbered(labels, source.classes, bool(columns.classes))
        source.groups = (
            None if members is None else np.array([derive(ascii(m)) >> 1 for m in members])
        )
        if not all(kept):
            source.notes = (f"{kept.count(False):,} {split} rows have no label, and are left out.",)
            log.warning(source.notes[0])
        return source if all(kept) else source.subset(kept)

    def _values(self) -> list[str]:
        """Where the schema names no classes, they are the labels that any split has."""
        labels = [
            label
            for split in self._files
            for label in self._contents(split)[2]
            if label is not None
        ]
        values = {
            each for label in labels for each in (label if isinstance(label, list) else [label])
        }
        return [str(value) for value in sorted(values)]

    def _numbered(self, labels: list[Any], classes: list[str], are_numbers: bool) -> np.ndarray:
        numbers: dict[Any, int] = {
            str(n) if are_numbers else name: n for n, name in enumerate(classes)
        }
        is_multi = any(isinstance(label, list) for label in labels)
        found = (
            np.zeros((len(labels), len(classes)), np.uint8)
            if is_multi
            else np.zeros(len(labels), np.int32)
        )
        try:
            for row, label in enumerate(labels):
                if label is not None and is_multi:
                    found[row, [numbers[str(each)] for each in label]] = 1
                elif label is not None:
                    found[row] = numbers[str(label)]
        except KeyError as error:
            raise DatasetError(
                f"{self._root} names {len(classes)} classes, and has the label {error}. Write it "
                "again."
            ) from None
        return found

    def _read(self, split: str) -> tuple[Columns, list[RowGroup], list[Any], list[Any] | None]:
        def read(file: Location) -> tuple[Columns, list[RowGroup], list[Any], list[Any]]:
            stat = file.stat()
            assert stat
            with open_parquet(file) as table:
                columns, about = columns_of(table.schema_arrow, self._spec, file), table.metadata
                counts = [about.row_group(n).num_rows for n in range(about.num_row_groups)]
                groups = [
                    RowGroup(file, stat.version, n, rows) for n, rows in enumerate(counts) if rows
                ]
                return (columns, groups, *read_labels(table, columns))

        with ThreadPoolExecutor(THREADS) as pool:
            found = list(pool.map(read, self._files[split]))
        for each, file in zip(found, self._files[split]):
            if each[0] != found[0][0]:
                raise DatasetError(
                    f"{file} has other columns or classes than {self._files[split][0].name}. "
                    "Remove one."
                )
        groups, labels, members = (list(itertools.chain(*parts)) for parts in [*zip(*found)][1:])
        return found[0][0], groups, labels, members if found[0][0].group else None


class ParquetSource(Source):
    format = "parquet"

    def __init__(
        self, root: Location, groups: Sequence[RowGroup], column: str, cache: DiskCache
    ) -> None:
        self.path, self._groups, self._column, self._cache = str(root), groups, column, cache
        self._starts = self.block_starts = np.cumsum([0, *(group.rows for group in groups)])[:-1]
        self._forget()

    def _forget(self) -> None:
        self._ends: dict[int, np.ndarray] = {}
        self._held: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._locks, self._process = [threading.Lock() for _ in self._groups], os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ends": None, "_held": None, "_locks": None, "_process": None}

    def name(self, index: int) -> str:
        group = int(self._starts.searchsorted(index, "right")) - 1
        file = self._groups[group].file
        first = next(start for start, each in zip(self._starts, self._groups) if each.file == file)
        return f"{file}, row {index - first}"

    def id(self, index: int) -> str:
        return str(index)

    def read(self, indices: np.ndarray) -> list[Any]:
        if self._process != os.getpid():
            self._forget()
        numbers = self._starts.searchsorted(indices, "right") - 1
        places = list(zip(numbers.tolist(), (indices - self._starts[numbers]).tolist()))
        cached = self._cached(places)
        found = [cached[place] if place in cached else self._image(*place) for place in places]
        return [each if len(each) else CorruptImage("its row holds no bytes") for each in found]

    def _cached(self, places: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Any]:
        """By (row group, row). A cached row group is the end of each image, and then the images."""
        parts = {}
        for number, row in places:
            if number in self._ends:
                start, end = self._ends[number][row : row + 2].tolist()
                parts[number, row] = self._groups[number].name, start, end - start
        images = self._cache.read(list(parts.values()))
        return {place: image for place, image in zip(parts, images) if image is not None}

    def _image(self, number: int, row: int) -> Any:
        group = self._groups[number]
        with self._locks[number]:
            images = self._held.get(number)
            if images is None and number not in self._ends:
                (header,) = self._cache.read([(group.name, 0, 8 * group.rows + 8)])
                self._ends.update({} if header is None else {number: np.frombuffer(header, "<i8")})
            if images is None:
                if cached := self._cached([(number, row)]):
                    return cached[number, row]
                images = self._decode(number)
            return memoryview(images[row].as_py() or b"")

    def _decode(self, number: int) -> Any:
        """The row group's images, as an Arrow column."""
        group = self._groups[number]
        with open_parquet(group.file) as table:
            images = read_images(table, group.number, self._column)
        now = group.file.stat()
        if not now or now.version != group.version:
            raise FileChanged.at(group.file)
        sizes, buffers = contents_of(images)
        ends = np.cumsum([8 * len(sizes) + 8, *sizes], dtype="<i8")
        if self._cache.write(group.name, ends.tobytes(), *buffers):
            self._ends[number] = ends
            return images
        self._held[number] = images
        while len(self._held) > 1 and self._held_bytes() > MEMORY_BYTES:
            self._held.popitem(last=False)
            if not self.shuffle_window:
                _warn_of_rereading(self.path)
        return images

    def _held_bytes(self) -> int:
        return sum(images.nbytes for images in list(self._held.values()))


@functools.lru_cache(maxsize=None)
def _warn_of_rereading(path: str) -> None:
    log.warning(
        f"{path} does not fit in the cache, so a full shuffle reads its row groups many times. "
        "Raise cache_size, or set shuffle_window to a few thousand."
    )
