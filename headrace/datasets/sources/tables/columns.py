"""Which column of a table, a list or a Parquet file is the image, the label, the split, the group.

A setting beats a title, and a title beats a guess from the values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.numbers import readings
from headrace.datasets.sources.splits import SPLIT_WORDS, split_in
from headrace.datasets.sources.tables.reading import (
    IMAGE_WORDS,
    LABEL_WORDS,
    NUMBER,
    SAMPLE_ROWS,
    TRUTHS,
    Table,
)
from headrace.errors import DatasetError, some_of

SPLIT_TITLES = ("split", "set", "subset", "partition", "usage", "dataset", "phase")
FLAG_TITLES = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    **dict.fromkeys(
        ("istrain", "istraining", "istrainingimage", "traintestsplit"), ("test", "train")
    ),
    "istest": ("train", "test"),
}
"""The splits that false and true stand for."""
FEW_ROWS = 20


def stated_columns(spec: DataSpec) -> list[str]:
    others = spec.image_column, spec.split_column, spec.group_column
    return [*spec.label_column, *filter(None, others)]


def naming_images(table: Table, names_image: Callable[[str], bool]) -> list[int]:
    """The column that best names images, if any does. Numbers alone count only if most do."""
    ranks = {}
    for n, column in enumerate(table.columns):
        cells = set(column[:: len(column) // SAMPLE_ROWS + 1])
        named, is_titled = list(filter(names_image, cells)), table.word(n) in IMAGE_WORDS
        is_chance = all(map(str.isdecimal, named)) and len(named) < len(cells) / 2 and not is_titled
        if named and not is_chance and table.word(n) not in LABEL_WORDS:
            ranks[n] = any("." in c for c in named), bool(table.word(n)), len(named), is_titled, -n
    return sorted(ranks, key=ranks.__getitem__)[-1:]


class Columns:
    """By number. A table with no rows, such as a Parquet schema, is resolved by its titles."""

    def __init__(
        self, table: Table, spec: DataSpec, images: Sequence[int], is_test: bool = False
    ) -> None:
        """`images` are the columns that could be the image. A test table may lack the split and
        the group."""

        def stated(setting: str) -> int | None:
            given = getattr(spec, setting)
            is_excused = is_test and setting != "image_column"
            return (
                (table.find(given) if is_excused else table.column(given, setting))
                if given
                else None
            )

        self.table, self.group, image = table, stated("group_column"), stated("image_column")
        titled = table.titled(("image", "img"), images)
        self.image = self._only("image_column", titled or images) if image is None else image
        self._wants_numbers = spec.label_kind == "numbers"
        self.split, self.splits = self._splits(stated("split_column"))
        self._stated = [
            name.strip()
            for each in spec.label_column
            for name in (each.split(",") if table.find(each) is None else [each])
        ]
        self.lacks_stated = any(table.find(name) is None for name in self._stated)

    def labels(
        self,
        classes: Collection[str] = (),
        declared: Sequence[int] = (),
        numeric: Sequence[int] = (),
    ) -> list[int]:
        """`classes` are those expected. A schema has `declared` classes, and `numeric` columns."""
        table, every = self.table, range(len(self.table.columns))
        if self._stated:
            return [table.column(name, "label_column") for name in self._stated]
        free = [n for n in every if n not in (self.image, self.split, self.group)]
        titled = table.titled(LABEL_WORDS, free)
        if not len(table):
            found = table.titled(("label", "labels"), free) or declared or titled
            if self._wants_numbers and not found:
                found = [n for n in numeric if n in free and table.word(n) not in IMAGE_WORDS]
            return [self._only("label_column", found)] if found else []
        values = {n: set(table.columns[n]) for n in free if any(table.columns[n])}
        expected = [n for n in values if values[n] <= {*classes, ""}]
        if titled:  # if that column is empty, no other is meant in its place
            titled = [n for n in titled if n in values]
            twins = [n for n in expected if any(self._are_alike([n, own]) for own in titled)]
            found = [n for n in expected if n in titled] or twins or titled
        else:
            free = [n for n in values if table.word(n) not in IMAGE_WORDS]
            free = [n for n in free if table.word(n) or not table.names]
            numeric = [n for n in free if self._wants_numbers and self._is_numeric(n)]
            if numeric:
                return [self._only("label_column", numeric)]
            are_flags = all(value.lower() in TRUTHS for n in free for value in values[n])
            if table.names and len(free) > 1 and are_flags and not expected:
                return free
            few = [n for n in free if len(table) < FEW_ROWS or len(values[n]) < 0.9 * len(table)]
            found = [n for n in expected or few if len(values[n]) > 1] or (expected or few)[:1]
        if self._wants_numbers:
            # Of columns of words, the error should be about one such as "12 kg".
            found.sort(key=lambda n: not any(map(str.isdecimal, "".join(values[n]))))
            found = list(filter(self._is_numeric, found)) or found[:1]
        if self._are_alike(found) and not (self._wants_numbers and len(found) > 1):
            # Of a class's number and its name, the name.
            return sorted(found, key=lambda n: all(map(NUMBER.fullmatch, values[n])))[:1]
        return [self._only("label_column", found)]

    def _is_numeric(self, number: int) -> bool:
        """Mostly, so that a column with a bad cell is still chosen, and the cell named."""
        cells = list(filter(None, self.table.columns[number]))[:SAMPLE_ROWS]
        return 2 * sum(bool(readings(cell)) for cell in cells) > len(cells)

    def _are_alike(self, numbers: Sequence[int]) -> bool:
        """Whether each of these columns follows from any other."""
        columns = [self.table.columns[n] for n in numbers]
        return all(len(set(column)) == len(set(zip(*columns))) for column in columns)

    def _only(self, setting: str, found: Sequence[int]) -> int:
        if len(found) == 1:
            return found[0]
        table, what = self.table, setting.replace("_column", "s")
        described = [
            table.title(n) + (f" ({len(own):,} values, such as {min(own)[:24]})" if own else "")
            for n, own in ((n, set(table.columns[n]) - {""}) for n in found)
        ]
        several = (
            " With --task regression it takes several."
            if sum(map(self._is_numeric, found)) > 1
            else ""
        )
        likeliest = min(found, key=lambda n: table.word(n).endswith("id"))
        raise DatasetError(
            f"The {what} in {table.file} could be in column {some_of(described, 6)}. Say which "
            f"with {setting}, as in --{setting.replace('_', '-')} '{table.title(likeliest)}'."
            + several
        )

    def _splits(self, stated: int | None) -> tuple[int | None, list[str] | None]:
        """The column that gives each row's split, and those splits."""
        table = self.table
        titled = table.titled((*SPLIT_TITLES, *FLAG_TITLES))
        for number in titled if stated is None else [stated]:
            values, flags = set(table.columns[number]), FLAG_TITLES.get(table.word(number))
            if flags and all(value.lower() in TRUTHS for value in values):
                meanings: dict[str, Any] = {value: flags[TRUTHS[value.lower()]] for value in values}
            else:
                meanings = {v: "validation" if v.lower() == "dev" else split_in(v) for v in values}
            unknown = sorted(repr(value) for value in values if not meanings[value])
            if not unknown:
                return number, [meanings[value] for value in table.columns[number]]
            if stated is not None:
                raise DatasetError(
                    f"split_column {table.title(number)} of {table.file} holds {some_of(unknown)}. "
                    f"Its cells must be among {', '.join(SPLIT_WORDS)}. For numbered folds, give "
                    "it as group_column."
                )
        return None, None
