"""Finding the tables that describe a folder's images, and giving each image its row."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.splits import split_in
from headrace.datasets.sources.tables.columns import (
    FLAG_TITLES,
    Columns,
    naming_images,
    stated_columns,
)
from headrace.datasets.sources.tables.labels import Labels, read_labels
from headrace.datasets.sources.tables.lookup import Lookup, split_of
from headrace.datasets.sources.tables.reading import Table, is_table, read_table, word
from headrace.errors import DatasetError
from headrace.storage import Location

MOST_TABLES_IN_A_FOLDER = 24
"""More than this are a file for each image, such as captions."""
NOT_LABELS = re.compile(
    r"(?i)readme|licen[sc]e|notice|citation|requirements|changelog|bounding_boxes"
)
TEMPLATE = re.compile(r"(?i)submission")
LABELS_NAME = re.compile(r"(?i)label|metadata|annotation|class|truth|solution")
NAMES_NAME = re.compile(r"(?i)class|categor|label|names|synset")


@dataclass
class Joined:
    """A table, and the file that each of its rows names."""

    file: Location
    columns: Columns
    files: list[int | None]
    split: str | None
    """That which the table's name or folder gives."""
    labels: Labels | None = None

    @functools.cached_property
    def found(self) -> set[int | None]:
        return set(self.files) - {None}

    def cells(self, column: int | None) -> Sequence[str]:
        return () if column is None else self.columns.table.columns[column]


def tables_among(names: Sequence[str]) -> list[str]:
    tables = [
        name for name in names if is_table(name) and not NOT_LABELS.search(name.rpartition("/")[2])
    ]
    crowds = collections.Counter(name.rpartition("/")[0] for name in tables)
    return [
        n
        for n in tables
        if crowds[n.rpartition("/")[0]] <= MOST_TABLES_IN_A_FOLDER or not n.lower().endswith(".txt")
    ]


class Tables:
    """The tables near some images. Those that name none of the images may still name classes."""

    def __init__(
        self, root: Location, lookup: Lookup, spec: DataSpec, nearby: Sequence[Location]
    ) -> None:
        self._root, self._lookup, self._spec, self._nearby = root, lookup, spec, nearby

    def join(self, files: Sequence[Location], is_stated: bool = False) -> Iterator[Joined]:
        """Those of `files` that name images."""
        names_image, stated = self._lookup.names_image, self._spec.image_column
        for file in files:
            start = None if is_stated else self._start(file)
            if is_stated or (start and naming_images(start, names_image)):
                table = self._read(file)
                if not len(table):
                    raise DatasetError(f"{file} has no rows. Save or download it again.")
                if (
                    stated
                    and not is_stated
                    and TEMPLATE.search(file.name)
                    and table.find(stated) is None
                ):
                    continue
                images = naming_images(table, names_image)
                if images or stated:
                    is_numbered = images == [1] and not table.names
                    yield self._joined(self._with_keyed(table) if is_numbered else table, images)

    def with_labels(self, tables: Iterable[Joined], known: Collection[str] = ()) -> list[Joined]:
        """Those whose labels count: for any image, one table's."""
        ranked = [each for each in tables if not TEMPLATE.search(each.file.name)]
        ranked.sort(key=lambda each: (each.columns.lacks_stated, _rank(each), -len(each.found)))
        chosen: list[Joined] = []
        for each in ranked:
            rivals = (c for c in chosen if len(c.found & each.found) > len(each.found) / 2)
            rival = next(rivals, None)
            if (each.columns.lacks_stated and chosen) or (rival and _rank(rival) < _rank(each)):
                continue
            columns = each.columns.labels(known)
            if not columns:
                continue
            labels = read_labels(each.columns.table, columns, self._spec)
            if each.split == "test" and len(set(labels.rows)) < 2 and len(each.files) > 3:
                continue  # a placeholder, such as -1
            if each.split == "test" and labels.titles and not any(map(any, labels.rows)):
                continue
            trained = chosen[0].labels if chosen and each.split == "test" else None
            if (
                trained
                and labels.titles
                and each.columns.table.names
                and word(trained.column) != word(labels.column)
            ):
                continue  # it has other numbers, and not the targets
            each.labels = labels
            if rival and not _agree(rival, each):
                raise DatasetError(
                    f"{rival.file} and {each.file} both label the same images. Say which with "
                    f"labels, as in --labels {rival.file.name}."
                )
            if not (rival and each.found <= rival.found):
                chosen.append(each)
        return chosen

    def class_names(self, numbers: Collection[str], used: Collection[Location]) -> dict[str, str]:
        """By label, from a list beside the tables that gives each of these numbers a name."""
        for file in self._nearby:
            table = self._start(file) if NAMES_NAME.search(file.name) and file not in used else None
            if table is None or not 0 < len(table.columns) <= 2:
                continue
            table = self._read(file)
            keys = [column for column in table.columns if all(map(str.isdecimal, column))]
            texts = [column for column in table.columns if not all(map(str.isdecimal, column))]
            if not keys and "0" in numbers and not table.names:
                texts = [[" ".join(cells).strip() for cells in zip(*table.columns)]]
                keys = [list(map(str, range(len(table))))]
            names = (
                {k: v.strip("/") for k, v in zip(*keys, *texts)}
                if len(keys) == len(texts) == 1
                else {}
            )
            if len({*names.values()}) == len(table) and names.keys() >= {*numbers}:
                return names
        return {}

    def _start(self, file: Location) -> Table | None:
        try:
            return self._read(file, whole=False)
        except DatasetError:  # a file that nobody pointed at need not be a table
            return None

    def _read(self, file: Location, whole: bool = True) -> Table:
        stated = stated_columns(self._spec)
        return read_table(file, self._spec, self._lookup.names_image, stated, whole)

    def _joined(self, table: Table, images: Sequence[int]) -> Joined:
        top = str(self._root).rstrip("/") + "/"
        path = str(table.file)[len(top) :] if str(table.file).startswith(top) else table.file.name
        stem = table.file.name.rpartition(".")[0].lower()
        named = set(map(split_in, re.findall("[a-z]+", stem.replace("trainval", "train")))) - {None}
        is_template = bool(TEMPLATE.search(stem))
        split = named.pop() if len(named) == 1 else "test" if is_template else split_of(path)
        columns = Columns(table, self._spec, images, is_template or split == "test")
        rows = zip(table.columns[columns.image], columns.splits or itertools.repeat(split))
        files = [self._lookup.find(cell, path[: path.rfind("/") + 1], own) for cell, own in rows]
        return Joined(table.file, columns, files, split)

    def _with_keyed(self, table: Table) -> Table:
        """A list that numbers its images, with the columns of lists that use those numbers."""
        keys = table.columns[0]
        if len(table.columns) != 2 or len({*keys}) < len(keys):
            return table
        names, columns = ["id", "image"], list(table.columns)
        for file in self._nearby:
            stem = word(file.name.rpartition(".")[0])
            is_wanted = file.parent == table.file.parent and ("label" in stem or "split" in stem)
            other = self._start(file) if is_wanted and file != table.file else None
            values = (
                dict(zip(*self._read(file).columns)) if other and len(other.columns) == 2 else {}
            )
            if values.keys() == {*keys}:
                names.append(
                    "label" if "label" in stem else stem if stem in FLAG_TITLES else "split"
                )
                columns.append([values[key] for key in keys])
        return replace(table, names=names, columns=columns) if len(columns) > 2 else table


def _rank(table: Joined) -> int:
    """Lower for a likelier home of the labels."""
    name = table.file.name
    is_plain = word(name.rpartition(".")[0]) in ("train", "val", "valid", "test", "labels")
    return 0 if is_plain else 1 if LABELS_NAME.search(name) else 2 if table.split else 3


def _agree(first: Joined, second: Joined) -> bool:
    assert first.labels and second.labels
    known = dict(zip(first.files, first.labels.rows))
    return all(
        file is None or known.get(file, own) == own
        for file, own in zip(second.files, second.labels.rows)
    )
