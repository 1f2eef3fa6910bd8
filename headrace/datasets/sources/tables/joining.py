"""Finding the tables that describe a folder's images, and giving each image its row."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.splits import split_in
from headrace.datasets.sources.tables.class_lists import NAMES_NAME, in_lines, in_table
from headrace.datasets.sources.tables.columns import (
    FLAG_TITLES,
    Columns,
    naming_images,
    stated_columns,
)
from headrace.datasets.sources.tables.labels import Labels, read_labels, without_denied
from headrace.datasets.sources.tables.lookup import Lookup, split_of
from headrace.datasets.sources.tables.reading import (
    WORKBOOK_ENDINGS,
    is_table,
    is_text,
    read_table,
    text_of,
)
from headrace.datasets.sources.tables.rows import SAMPLE_BYTES
from headrace.datasets.sources.tables.table import IMAGE_WORDS, Table, word
from headrace.datasets.sources.tree import is_image
from headrace.errors import DatasetError, HeadraceError, MissingExtra, OverLimit
from headrace.storage import Location

MOST_TABLES_IN_A_FOLDER = 24
"""More than this are a file for each image, such as captions."""
NOT_LABELS = re.compile(
    r"(?i)readme|licen[sc]e|notice|citation|requirements|changelog|bounding_boxes"
)
OUTPUTS = re.compile(r"(?i)^summary|prediction|^audit")
TEMPLATE = re.compile(r"(?i)submission")
LABELS_NAME = re.compile(r"(?i)label|metadata|annotation|class|truth|solution")
CROWDING = (".txt", ".json", ".xml")
LOG_COLUMNS = {"epoch", "step", "iteration"}
"""A training log counts in these, and its numbers only look like images' names."""
SPLIT_LIST = re.compile(r"(train|val|test)(?=images|list|set|files)")
"""As in TrainImages.txt."""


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

    @property
    def has_splits(self) -> bool:
        return bool(self.split or self.columns.splits)

    @property
    def has_groups(self) -> bool:
        return self.columns.group is not None

    def cells(self, column: int | None) -> Sequence[str]:
        return () if column is None else self.columns.table.columns[column]


def tables_among(names: Sequence[str], spec: DataSpec) -> list[str]:
    """But for what Headrace itself may have written there."""

    def kind(name: str) -> tuple[str, str]:
        return name.rpartition("/")[0], "" if is_text(name) else name.rpartition(".")[2].lower()

    tables = [
        name
        for name in names
        if is_table(name, spec.data_version) and not NOT_LABELS.search(os.path.basename(name))
        if os.path.basename(name) != os.path.basename(spec.corrections or "")
        if is_text(name) or not OUTPUTS.search(os.path.basename(name))
    ]
    crowds = collections.Counter(map(kind, tables))
    return [
        name
        for name in tables
        if crowds[kind(name)] <= MOST_TABLES_IN_A_FOLDER or not name.lower().endswith(CROWDING)
    ]


class Tables:
    """The tables near some images. Those that name none of the images may still name classes."""

    def __init__(
        self, root: Location, files: Sequence[str], spec: DataSpec, nearby: Sequence[Location]
    ) -> None:
        self._root, self._spec, self._nearby = root, spec, nearby
        self.is_current = spec.data_version > 2
        self.lookup = Lookup(files, self.is_current)
        self.unread: dict[Location, HeadraceError] = {}
        """Files that may be tables of these images, and why they cannot be read."""
        self.class_lists: list[Location] = []
        self.notes: list[str] = []
        self._whole: dict[Location, Table] = {}

    def join(self, files: Sequence[Location], is_stated: bool = False) -> Iterator[Joined]:
        """Those of `files` that name images."""
        stated, found = self._spec.image_column, []
        for file in files:
            start = None if is_stated else self._start(file)
            if is_stated or (start and self._names_images(start)):
                table = self._read(file)
                if not len(table):
                    raise DatasetError(f"{file} has no rows. Save or download it again.")
                images, lacks = self._image_columns(table), stated and table.find(stated) is None
                is_optional = TEMPLATE.search(file.name) or not is_text(file.name)
                if (images or stated) and not (lacks and is_optional and not is_stated):
                    is_numbered = images == [1] and not table.names
                    found.append((self._with_keyed(table) if is_numbered else table, images))
        for table, images in found:
            spec = replace(self._spec, **self._elsewhere(table, [each for each, _ in found]))
            yield self._joined(table, images, spec)

    def _elsewhere(self, table: Table, others: Sequence[Table]) -> dict[str, Any]:
        """The stated columns that this table may lack, as a list of splits lacks the groups. That
        one split's table has them is no excuse for another's."""
        general = [other for other in others if not split_in(other.file.name)]
        return {
            name: None
            for name in ("image_column", "split_column", "group_column")
            if (given := getattr(self._spec, name)) and table.find(given) is None
            if any(other.find(given) is not None for other in general)
        }

    def join_by_folder(self, files: Sequence[Location]) -> Iterator[Joined]:
        """Those of `files` that have a row for each folder, which stands for its images."""
        inside = list(self.lookup.folders.items()) if files and self.is_current else []
        folders, stated = Lookup([path for path, _ in inside], True), stated_columns(self._spec)
        for file in files if inside else ():
            try:
                table = read_table(file, self._spec, folders.names_image, stated, whole=False)
                if not naming_images(table, folders.names_image) or _is_log(table):
                    continue
                table = read_table(file, self._spec, folders.names_image, stated)
            except HeadraceError:
                continue
            for n in naming_images(table, folders.names_image):
                cells = table.columns[n]
                rows = [
                    (row, self.lookup.files[image])
                    for row, cell in enumerate(cells if len({*cells}) == len(cells) else ())
                    for folder in folders.candidates(cell)
                    for image in inside[folder][1]
                ]
                columns: list[Sequence[str]] = [[c[row] for row, _ in rows] for c in table.columns]
                columns[n], lines = [path for _, path in rows], [table.lines[r] for r, _ in rows]
                if rows:
                    yield self._joined(
                        replace(table, columns=columns, lines=lines), [n], self._spec
                    )

    def split_lists(self, files: Sequence[Location]) -> list[Joined]:
        """Those of `files` that put images, or their folders, into splits."""
        reader, found = self.without_settings(), []
        for file in files if self.is_current else ():
            try:
                joined = list(reader.join([file])) or list(reader.join_by_folder([file]))
            except DatasetError as error:
                joined, self.unread[file] = [], error
            found += [each for each in joined if each.has_splits and each.found]
        return [each for each in found if not TEMPLATE.search(each.file.name)]

    def without_settings(self) -> Tables:
        """For tables other than the one that the stated columns are in."""
        reader = copy.copy(self)
        reader._spec = DataSpec(encoding=self._spec.encoding, data_version=self._spec.data_version)
        return reader

    def mentions(self, file: Location) -> bool:
        """Whether a file of any kind names some of the images."""
        start = self._start(file) if is_table(file.name) else None
        return bool(start and self._names_images(start)) or self._quotes_images(file)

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
            if each.columns.presence is not None:
                labels = without_denied(labels, each.columns.table, each.columns.presence)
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
                    f"labels, as in --labels {self._path(rival.file)}."
                )
            if not (rival and each.found <= rival.found):
                chosen.append(each)
        return chosen

    def class_names(self, numbers: Collection[str], used: Collection[Location]) -> dict[str, str]:
        """By label, from a list beside the tables that gives each of these numbers a name."""
        for file in self._nearby:
            table = self._start(file) if NAMES_NAME.search(file.name) and file not in used else None
            if table is None or not (0 < len(table.columns) <= 2 or self.is_current):
                continue
            if self.is_current and file.name.lower().endswith((".txt", ".lst")):
                pairs = in_lines(text_of(file, self._spec)[0], numbers)
            else:
                pairs = in_table(self._read(file), "0" in numbers)
            names = {number: name.strip("/") for number, name in pairs}
            if len({*names.values()}) == len(pairs) and names.keys() >= {*numbers}:
                self.class_lists.append(file)
                if self.is_current and len(names) == len(numbers) + 1 and "0" in numbers:
                    self.notes.append(
                        f"{file} has one more name than there are classes. Class 0 is read as "
                        f"{names['0']!r}; if that is a title, remove it."
                    )
                return names
        return {}

    def _image_columns(self, table: Table) -> list[int]:
        """A few numbers that repeat are labels, even if there are images of those names."""
        images = naming_images(table, self.lookup.names_image)
        for n in images if self.is_current else ():
            cells, most = {*table.columns[n]}, min(len(table), len(self.lookup.files)) / 2
            if len(cells) <= most and all(map(str.isdecimal, cells)):
                return table.titled(IMAGE_WORDS, images)
        return images

    def _names_images(self, table: Table) -> bool:
        """The numbers of a training log, or of a list of classes, only look like images' names."""
        images = self._image_columns(table)
        if not images or not self.is_current:
            return bool(images)
        if not all(map(str.isdecimal, table.columns[images[0]])):
            return True
        is_short = len(table) < len(self.lookup.files) / 2 and len(table.columns) > 1
        is_key = is_short and all(len({*cells}) == len(cells) for cells in table.columns)
        is_class_list = is_key and NAMES_NAME.search(table.file.name)
        return not _is_log(table) and not (is_class_list and not split_in(table.file.name))

    def _quotes_images(self, file: Location) -> bool:
        if not (file.is_file() and file.is_readable()):
            return False
        words = re.findall(r"[^\s\"'<>,;|=\[\]]+", file.read_start(SAMPLE_BYTES).decode("latin-1"))
        return any(is_image(each) and self.lookup.names_image(each) for each in words)

    def _start(self, file: Location) -> Table | None:
        if not (is_text(file.name) or (file.is_file() and file.is_readable())):
            return None
        try:
            return self._read(file, whole=False)
        except (OverLimit, MissingExtra) as error:
            self.unread[file] = error
        except DatasetError as error:  # a file that nobody pointed at need not be a table
            if file.name.lower().endswith(WORKBOOK_ENDINGS) or self._quotes_images(file):
                self.unread[file] = error
        return None

    def _read(self, file: Location, whole: bool = True) -> Table:
        if file in self._whole:
            return self._whole[file]
        stated = stated_columns(self._spec)
        table = read_table(file, self._spec, self.lookup.names_image, stated, whole)
        if not is_text(file.name):
            self._whole[file] = table
        return table

    def _path(self, file: Location) -> str:
        top = str(self._root).rstrip("/") + "/"
        return str(file)[len(top) :] if str(file).startswith(top) else file.name

    def _joined(self, table: Table, images: Sequence[int], spec: DataSpec) -> Joined:
        path = self._path(table.file)
        stem = table.file.name.rpartition(".")[0].lower()
        words = SPLIT_LIST.sub(r"\1 ", stem) if self.is_current else stem
        named = {*map(split_in, re.findall("[a-z]+", words.replace("trainval", "train")))} - {None}
        if self.is_current and images == [0] and not table.names and len(table.columns) == 2:
            # CelebA's list_eval_partition.txt is not of one split.
            is_partition = "partition" in stem or ("split" in stem and len(named) != 1)
            if is_partition and not spec.labels and {*table.columns[1]} <= {"0", "1", "2"}:
                title = word(stem) if word(stem) in FLAG_TITLES else "partition"
                table = replace(table, names=["image", title])
        is_template = bool(TEMPLATE.search(stem))
        split = named.pop() if len(named) == 1 else "test" if is_template else split_of(path)
        columns = Columns(table, spec, images, is_template or split == "test")
        split = None if self.is_current and table.titled(("partition",)) else split
        cells, home = table.columns[columns.image], path[: path.rfind("/") + 1]
        rows = zip(cells, columns.splits or itertools.repeat(split))
        files = [self.lookup.find(cell, home, own) for cell, own in rows]
        if len({*files}) < len(files) and self.is_current:  # where there is a 007, 7 is another
            respelt = list(map(self.lookup.is_respelt, cells))
            exact = {file for file, is_respelt in zip(files, respelt) if not is_respelt}
            files = [None if r and file in exact else file for file, r in zip(files, respelt)]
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


def _rank(table: Joined) -> tuple[int, bool]:
    """Lower for a likelier home of the labels. Text goes before Excel, JSON and XML."""
    name = table.file.name
    is_plain = word(name.rpartition(".")[0]) in ("train", "val", "valid", "test", "labels")
    ranks = is_plain, LABELS_NAME.search(name), table.split, "attr" in name.lower(), True
    return list(map(bool, ranks)).index(True), not is_text(name)


def _is_log(table: Table) -> bool:
    return bool(table.titled(LOG_COLUMNS))


def _agree(first: Joined, second: Joined) -> bool:
    assert first.labels and second.labels
    known = dict(zip(first.files, first.labels.rows))
    return all(
        file is None or known.get(file, own) == own
        for file, own in zip(second.files, second.labels.rows)
    )
