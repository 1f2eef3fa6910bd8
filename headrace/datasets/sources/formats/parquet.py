"""Hugging Face's Parquet files: a struct of `bytes` and `path` for each image, and a label."""

from __future__ import annotations

import collections
import functools
import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources import tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.formats.parquet_schema import (
    Fields,
    columns_of,
    open_parquet,
    read_labels,
)
from headrace.datasets.sources.formats.parquet_source import (
    ParquetSource,
    RowGroup,
    index_of,
    plain_chunks,
)
from headrace.datasets.sources.formats.shard_files import check_numbering
from headrace.datasets.sources.groups import group_numbers
from headrace.datasets.sources.splits import UNLABELLED, split_in, visible
from headrace.errors import DatasetError, some_of
from headrace.storage import Location
from headrace.storage.disk_cache import DiskCache

log = logging.getLogger(__name__)

MOST_FOLDERS, DEPTH = 64, 2
THREADS = 16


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
        index = index_of(self._root, split, groups, columns.image)
        source = ParquetSource(self._root, groups, columns.image, cache, index)
        if split == "test" and self.is_unlabelled(split):
            source.classes, source.labels = [""], np.zeros(len(labels), np.int32)
            return source
        kept = [label is not None for label in labels]
        if not any(kept):
            raise DatasetError(
                f"The {split} files of {self._root} have no labels. Check label_column."
            )
        if columns.targets:
            source.task, source.classes = self._spec.task, columns.targets
            source.labels = np.array([row or [0] * len(columns.targets) for row in labels], float)
        else:
            source.classes = columns.classes or self._values()
            source.labels = self._numbered(labels, source.classes, bool(columns.classes))
        if members is not None:
            numbers = group_numbers(members, self._spec.data_version)
            source.groups = np.array([numbers[member] for member in members])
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

    def _read(self, split: str) -> tuple[Fields, list[RowGroup], list[Any], list[Any] | None]:
        def read(file: Location) -> tuple[Fields, list[RowGroup], list[Any], list[Any]]:
            stat = file.stat()
            assert stat
            with open_parquet(file, remember=True) as table:
                columns, about = (
                    columns_of(table.schema_arrow, self._spec, file, split),
                    table.metadata,
                )
                counts = [about.row_group(n).num_rows for n in range(about.num_row_groups)]
                plain = plain_chunks(table, columns.image) if file.local else {}
                groups = [
                    RowGroup(file, stat.version, number, rows, plain.get(number))
                    for number, rows in enumerate(counts)
                    if rows
                ]
                return (columns, groups, *read_labels(table, columns, self._spec, file, split))

        found = list(ThreadPoolExecutor(THREADS).map(read, self._files[split]))
        for each, file in zip(found, self._files[split]):
            if each[0] != found[0][0]:
                raise DatasetError(
                    f"{file} has other columns or classes than {self._files[split][0].name}. "
                    "Remove one."
                )
        groups, labels, members = (list(itertools.chain(*parts)) for parts in [*zip(*found)][1:])
        return found[0][0], groups, labels, members if found[0][0].group else None
