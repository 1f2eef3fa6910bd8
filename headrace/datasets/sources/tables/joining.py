"""Finding the tables that describe a folder's images, and giving each image its row."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.splits import split_in
from headrace.datasets.sources.tables import columns
from headrace.datasets.sources.tables.lookup import Lookup, split_of
from headrace.datasets.sources.tables.reading import Table, is_table, read_table, word
from headrace.errors import DatasetError, some_of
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
class Rows:
    """One table's rows, and the file that each names."""

    table: Table
    cells: Sequence[str]
    files: list[int | None]
    split: str | None
    """That which the table's name or folder gives."""
    splits: Sequence[str] | None
    groups: Sequence[str] | None
    taken: Collection[int | None]
    labels: columns.Labels | None = None
    found: set[int | None] = field(init=False)

    def __post_init__(self) -> None:
        self.found = set(self.files) - {None}

    @property
    def name(self) -> str:
        return self.table.file.name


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


def stated_columns(spec: DataSpec) -> list[str]:
    return [
        *spec.label_column,
        *filter(None, (spec.image_column, spec.split_column, spec.group_column)),
    ]


class Tables:
    """The tables near some images. Those that name none of the images may still name classes."""

    def __init__(
        self, root: Location, lookup: Lookup, spec: DataSpec, nearby: Sequence[Location]
    ) -> None:
        self._root, self._lookup, self._spec, self._nearby = root, lookup, spec, nearby

    def naming_images(self, files: Sequence[Location], is_stated: bool) -> Iterator[Rows]:
        for file in files:
            start = None if is_stated else self._start(file)
            if is_stated or (start and columns.image_column(start, self._lookup, None) is not None):
                table, stated = self._read(file), self._spec.image_column
                if not len(table):
                    raise DatasetError(f"{file} has no rows. Save or download it again.")
                image = columns.image_column(table, self._lookup, stated)
                if image is None and stated and (is_stated or not TEMPLATE.search(file.name)):
                    table.column(stated, "image_column")
                if image is not None:
                    yield self._rows(
                        table if table.names else self._joined_by_key(table, image), image
                    )

    def with_labels(self, tables: list[Rows], known: Collection[str] = ()) -> list[Rows]:
        """Those whose labels count: for any image, one table's."""
        ranked = [each for each in tables if not TEMPLATE.search(each.name)]
        chosen: list[Rows] = []
        for each in sorted(
            ranked,
            key=lambda each: (not self._has_stated(each), self._rank(each), -len(each.found)),
        ):
            if self._spec.label_column and not self._has_stated(each) and chosen:
                continue
            rival = next(
                (c for c in chosen if len(c.found & each.found) > len(each.found) / 2), None
            )
            if rival and self._rank(rival) < self._rank(each):
                continue
            each.labels = columns.labels_of(each.table, each.taken, self._spec, known)
            if each.labels and (
                each.split == "test" and len(set(each.labels.rows)) < 2 and len(each.files) > 3
            ):
                each.labels = None  # a placeholder, such as -1
            if each.labels and rival and not _agree(rival, each):
                raise DatasetError(
                    f"{rival.table.file} and {each.table.file} both label the same images. Say "
                    f"which with labels, as in --labels {rival.name}."
                )
            if each.labels and not (rival and each.found <= rival.found):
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

    def _rank(self, rows: Rows) -> int:
        """Lower for a likelier home of the labels."""
        is_plain = word(rows.name.rpartition(".")[0]) in ("train", "val", "valid", "test", "labels")
        return 0 if is_plain else 1 if LABELS_NAME.search(rows.name) else 2 if rows.split else 3

    def _has_stated(self, rows: Rows) -> bool:
        return all(
            rows.table.find(name.split(",")[0]) is not None or rows.table.find(name) is not None
            for name in self._spec.label_column
        )

    def _start(self, file: Location) -> Table | None:
        try:
            return read_table(
                file, self._lookup.names_image, stated_columns(self._spec), whole=False
            )
        except DatasetError:  # a file that nobody pointed at need not be a table
            return None

    def _read(self, file: Location) -> Table:
        return read_table(file, self._lookup.names_image, stated_columns(self._spec))

    def _rows(self, table: Table, image: int) -> Rows:
        spec, top = self._spec, str(self._root).rstrip("/") + "/"
        path = str(table.file)[len(top) :] if str(table.file).startswith(top) else table.file.name
        stem = table.file.name.rpartition(".")[0].lower()
        named = {
            split_in(part) for part in re.findall("[a-z]+", stem.replace("trainval", "train"))
        } - {None}
        split: str | None = (
            named.pop() if len(named) == 1 else "test" if TEMPLATE.search(stem) else split_of(path)
        )
        is_spare = split == "test" or TEMPLATE.search(stem)
        stated = (
            spec.split_column
            if spec.split_column and not (is_spare and table.find(spec.split_column) is None)
            else None
        )
        split_column, splits = columns.splits_of(table, stated)
        group = None
        if spec.group_column:
            group = (
                table.find(spec.group_column)
                if is_spare
                else table.column(spec.group_column, "group_column")
            )
        home, cells, find = path[: path.rfind("/") + 1], table.columns[image], self._lookup.find
        files = [
            find(cell, home, own) for cell, own in zip(cells, splits or itertools.repeat(split))
        ]
        groups = None if group is None else table.columns[group]
        return Rows(table, cells, files, split, splits, groups, (image, split_column, group))

    def _joined_by_key(self, table: Table, image: int) -> Table:
        """A list that numbers its images, with the columns of lists that use those numbers."""
        keys = table.columns[0]
        if image != 1 or len(table.columns) != 2 or len({*keys}) < len(keys):
            return table
        joined = Table(table.file, ["id", "image"], list(table.columns))
        for file in self._nearby:
            stem = word(file.name.rpartition(".")[0])
            is_wanted = file.parent == table.file.parent and ("label" in stem or "split" in stem)
            other = self._start(file) if is_wanted and file != table.file else None
            values = (
                dict(zip(*self._read(file).columns)) if other and len(other.columns) == 2 else {}
            )
            if values.keys() == {*keys}:
                assert joined.names
                joined.names.append(
                    "label" if "label" in stem else stem if stem in columns.FLAG_TITLES else "split"
                )
                joined.columns.append([values[key] for key in keys])
        return joined if len(joined.columns) > 2 else table


def _agree(first: Rows, second: Rows) -> bool:
    assert first.labels and second.labels
    known = dict(zip(first.files, first.labels.rows))
    return all(
        file is None or known.get(file, own) == own
        for file, own in zip(second.files, second.labels.rows)
    )


def counted(items: Sequence[str], one: str, many: str) -> list[str]:
    """A note, if there are any."""
    return (
        [f"{len(items):,} {one if len(items) == 1 else many}: {some_of(items, 3)}."]
        if items
        else []
    )
