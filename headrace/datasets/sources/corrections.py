"""A table of `image,label` that overrides a dataset's labels, once its splits are made."""

from __future__ import annotations

import csv
import io
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.base import Source, relabelled
from headrace.datasets.sources.filters import is_among, with_only_classes
from headrace.datasets.sources.matching import Sample, samples_named
from headrace.datasets.sources.naming import normalised
from headrace.datasets.sources.numbers import readings
from headrace.datasets.sources.splits import split_in
from headrace.datasets.sources.tables.json_records import choices_by_cell
from headrace.datasets.sources.tables.labels import Labels, read_targets
from headrace.datasets.sources.tables.reading import read_table
from headrace.datasets.sources.tables.table import IMAGE_WORDS, LABEL_WORDS
from headrace.datasets.sources.tasks import for_task
from headrace.datasets.sources.tree import is_image
from headrace.errors import DatasetError, counted, printable, some_of, suggest
from headrace.files import UNKNOWN_ENCODING, encoding_of, read_bytes
from headrace.spreadsheets import as_text
from headrace.storage import is_url, locate

log = logging.getLogger(__name__)

RUN_COPY = "applied-corrections.csv"
"""In a run's folder."""


class Part(NamedTuple):
    """A split as a run has it, and the name of the stored split that its images are from."""

    source: Source
    origin: str


class Row(NamedTuple):
    """As the review page writes it."""

    image: str
    cells: Sequence[str]
    """One for each of `label_columns`."""
    split: str = ""


def label_columns(source: Source) -> list[str]:
    return source.classes if source.label_kind == "numbers" and source.classes[1:] else ["label"]


def label_cells(source: Source, label: Any) -> list[str]:
    """Those that would give an image this label, which is like a row of `source.labels`."""
    if source.label_kind == "numbers":
        return _cells(source, tuple(label))
    numbers = np.flatnonzero(label) if source.multi_label else [label]
    return _cells(source, frozenset(source.classes[number] for number in numbers))


def _cells(source: Source, value: Any) -> list[str]:
    if value is None:
        return [""] * len(label_columns(source))
    if source.label_kind == "numbers":
        return [f"{number:.15g}" for number in value]
    return ["|".join(sorted(value)) or "[]"]


class Corrections:
    def __init__(self, spec: DataSpec) -> None:
        assert spec.corrections
        is_own = is_url(spec.corrections) or os.path.exists(spec.corrections)
        file = locate(spec.corrections, spec)
        if not is_own and spec.data_path:
            inside = locate(spec.data_path, spec) / spec.corrections
            file = inside if inside.is_file() else file
        if not file.is_file():
            raise DatasetError(
                f"corrections is {file}, and there is no such file. Check the path. A run that "
                f"used it has a copy, as {RUN_COPY}."
            )
        # The review page saves UTF-8, whatever the dataset's own tables are in.
        is_unicode = encoding_of(read_bytes(file, DatasetError)) not in ("cp1252", UNKNOWN_ENCODING)
        reading = DataSpec(encoding=None if is_unicode else spec.encoding)
        self._spec, self._table = spec, read_table(file, reading, is_image)
        table = self._table
        images = table.titled(("image",)) or table.titled(IMAGE_WORDS) if table.names else [0]
        if not images or len(table.columns) < 2:
            raise self._no_header()
        self._images = table.columns[images[0]]
        self._splits = [*(table.columns[n] for n in table.titled(("split",))), [""] * len(table)][0]
        self.rows: dict[Sample, Row] = {}
        """Once it has been `read`."""
        self.origins: dict[str, str] = {}
        """For each part, the `split` of its samples."""

    def as_csv(self) -> str:
        text, table = io.StringIO(), self._table
        rows = [*filter(None, [table.names]), *zip(*table.columns)]
        csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in rows)
        return text.getvalue()

    def possible_classes(self) -> Sequence[str]:
        columns = self._table.titled(LABEL_WORDS) if self._table.names else [1]
        return sorted({cell for n in columns for cell in self._table.columns[n]} - {""})

    def read(self, parts: Mapping[str, Part], stored: Mapping[str, Source]) -> dict[Sample, Any]:
        """Each row's numbers, its set of classes, or None. `stored` also has the images that other
        settings leave out."""
        first, known = next(iter(parts.values())).source, _known_classes(parts)
        values = (
            self._targets(first) if first.label_kind == "numbers" else self._classes(first, known)
        )
        labels: dict[Sample, Any] = {}
        lines: dict[Sample, int] = {}
        columns = self._samples(parts, stored), values, self._images, self._splits
        for sample, value, image, split, line in zip(*columns, self._table.lines):
            if labels.setdefault(sample, value) != value:
                raise DatasetError(
                    f"{self._table.file}, rows {lines[sample]} and {line}, give {sample.name} "
                    "different labels. Remove one of them."
                )
            lines[sample] = line
            self.rows[sample] = Row(image, _cells(first, value), split)
        self.origins = {name: part.origin for name, part in parts.items()}
        return labels

    def apply(self, parts: Mapping[str, Part], stored: Mapping[str, Source]) -> dict[str, Source]:
        """The parts under their new labels."""
        first, known = next(iter(parts.values())).source, _known_classes(parts)
        labels = self.read(parts, stored)
        rows = {
            name: {
                index: sample
                for index in range(len(source))
                if (sample := Sample(origin, source.name(index))) in labels
            }
            for name, (source, origin) in parts.items()
        }
        used = {sample for each in rows.values() for sample in each.values()}
        if unused := [sample.name for sample in labels if sample not in used]:
            log.warning(
                f"These images have corrections, but other settings leave them out: "
                f"{some_of(unused, 3)}."
            )
        given = () if first.label_kind == "numbers" else filter(None, map(labels.get, used))
        added = sorted({name for names in given for name in names} - {*known})
        found = {
            name: self._corrected(source, {i: labels[s] for i, s in rows[name].items()}, added)
            for name, (source, _) in parts.items()
        }
        dropped = sum(labels[sample] is None for sample in used)
        log.info(
            f"{self._table.file} labels {counted(len(used) - dropped, 'image')}, and leaves out "
            f"{dropped:,}."
        )
        for name in added:
            log.warning(f"The corrections add the class '{name}'.{suggest(name, known)}")
        return _without_emptied_classes(found, [part.source for part in parts.values()])

    def _samples(self, parts: Mapping[str, Part], stored: Mapping[str, Source]) -> Iterator[Sample]:
        """One for each row. A `split` column chooses between images of one name."""
        table, named = self._table, samples_named(map(printable, self._images), stored)
        if missing := [n for n, cell in enumerate(self._images) if not named[printable(cell)]]:
            source = next(iter(stored.values()))
            rows = some_of((f"'{self._images[n]}' (row {table.lines[n]})" for n in missing), 3)
            raise DatasetError(
                f"{table.file} names images that {source.path} lacks: {rows}. Name each as the "
                f"dataset does, such as '{source.id(0)}', or remove its row."
            )
        for cell, split, line in zip(self._images, self._splits, table.lines):
            found, part = named[printable(cell)], parts.get(split_in(split) or "")
            found = [sample for sample in found if part and sample.split == part.origin] or found
            if len(found) > 1:
                rivals = " or ".join(f"{each.name} ({each.split})" for each in found[:2])
                raise DatasetError(
                    f"In {table.file}, row {line}, '{cell}' could be {rivals}. Give more of its "
                    "path, or add a column named split."
                )
            yield found[0]

    def _label_column(self) -> int:
        table = self._table
        stated = [table.find(name) for name in self._spec.label_column if not name.isdecimal()]
        found = table.titled(("label",)) or table.titled(LABEL_WORDS) or list(filter(None, stated))
        if len(found) != 1 and (table.names or len(table.columns) > 2):
            raise self._no_header()
        return found[0] if found else 1

    def _no_header(self) -> DatasetError:
        return DatasetError(
            f"{self._table.file} needs a column of images and one of labels. Begin it with the "
            "line image,label."
        )

    def _targets(self, source: Source) -> list[tuple[float, ...] | None]:
        """A column for each target; or, for one target, the label column."""
        table = self._table
        columns = [table.find(name) for name in source.classes]
        if None in columns and len(columns) > 1:
            raise DatasetError(
                f"{table.file} needs a column for each target: {some_of(source.classes)}."
            )
        chosen = [self._label_column() if number is None else number for number in columns]
        cells = list(zip(*(table.columns[number] for number in chosen)))
        filled = [row for row, each in enumerate(cells) if any(each)]
        labels = Labels(cells, titles=list(map(table.title, chosen)))
        numbers = dict(zip(filled, read_targets(table, labels, filled)))
        return list(map(numbers.get, range(len(table))))

    def _classes(self, source: Source, known: Sequence[str]) -> list[frozenset[str] | None]:
        """Each row's, spelt as the dataset spells them."""
        spellings = {_plain(name): name for name in reversed(known)}
        exact = set(known)

        def meant(cell: str) -> frozenset[str] | None:
            is_list = source.multi_label and _plain(cell) not in spellings
            names = _items(cell, self._spec.label_separator, exact) if is_list else [cell]
            chosen = choices_by_cell({cell} - exact).get(cell) or []
            names = chosen if len(chosen) == 1 or (chosen and source.multi_label) else names
            names = [
                n if n in exact else spellings.setdefault(_plain(n), normalised(n)) for n in names
            ]
            kept = [name for name in names if not is_among(name, self._spec.exclude_classes)]
            return frozenset(kept) if cell and (kept or source.multi_label) else None

        cells = self._table.columns[self._label_column()]
        meanings = {cell: meant(cell) for cell in dict.fromkeys(cells)}
        return [meanings[cell] for cell in cells]

    def _corrected(self, source: Source, labels: Mapping[int, Any], added: list[str]) -> Source:
        """None, among `labels`, leaves an image out."""
        used = () if source.label_kind == "numbers" else filter(None, labels.values())
        lacking = sorted({name for names in used for name in names} - {*source.classes, *added})
        classes = [*source.classes, *added, *lacking]
        view = relabelled(source, classes, range(len(source.classes)))
        numbers, kept = {name: n for n, name in enumerate(classes)}, np.ones(len(source), bool)
        for index, label in labels.items():
            if label is None:
                kept[index] = False
            elif source.label_kind == "numbers":
                view.labels[index] = label
            elif source.multi_label:
                view.labels[index] = [name in label for name in classes]
            else:
                view.labels[index] = numbers[min(label)]
        if not kept.any():
            raise DatasetError(
                f"{self._table.file} leaves out every image of a split of {source.path}. An empty "
                "label leaves an image out, so fill some in."
            )
        if source.label_kind == "grade" and classes != source.classes:
            view.stated_task = None  # its grades are to be put in order again
            view = for_task(view, replace(self._spec, task=source.task))
        return view.subset(kept)


def _known_classes(parts: Mapping[str, Part]) -> list[str]:
    return list(dict.fromkeys(name for part in parts.values() for name in part.source.classes))


def _plain(name: str) -> object:
    """A spreadsheet saves 007 as 7, and 1.0 as 1."""
    numbers = readings(name)
    return min(numbers.values()) if numbers else normalised(name).casefold()


def _items(cell: str, separator: str | None, known: set[str]) -> list[str]:
    """Of a multi-label cell, in which [] is no class."""
    text = cell[1:-1] if cell[:1] + cell[-1:] == "[]" else cell
    spaced = separator == "space" or {*text.split()} <= known
    marks = [mark for mark in (separator, "|", ";", ",", spaced and " ") if mark and mark in text]
    items = text.split(marks[0]) if marks else [text]
    return list(filter(None, (item.strip().strip("'\"") for item in items)))


def _without_emptied_classes(
    parts: dict[str, Source], before: Sequence[Source]
) -> dict[str, Source]:
    """So that one class can be merged into another. A grade keeps its place on the scale."""

    def present(sources: Any) -> set[str]:
        return {each.classes[n] for each in sources for n in np.flatnonzero(each.label_counts())}

    emptied = present(before) - present(parts.values())
    if not emptied or before[0].label_kind == "grade":
        return parts
    log.info(f"The corrections leave no image of {some_of(sorted(emptied))}.")
    return {
        name: with_only_classes(source, [each not in emptied for each in source.classes])
        for name, source in parts.items()
    }
