"""Which column of a table, a list or a Parquet file is the image, the label, the split, the group.

A setting beats a title, and a title beats a guess from the values.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Sequence
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.numbers import readings
from headrace.datasets.sources.splits import SPLIT_WORDS, SPLITS, split_in, split_named
from headrace.datasets.sources.tables.flags import is_flag
from headrace.datasets.sources.tables.json_records import TASK_DATA
from headrace.datasets.sources.tables.rows import MARKS, SAMPLE_ROWS
from headrace.datasets.sources.tables.table import IMAGE_WORDS, LABEL_WORDS, NUMBER, TRUTHS, Table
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
NO_SPLIT = ("", "unassigned", "default")
"""As Vertex AI and CVAT say it."""
PRESENCE_TITLES = ("confidence", "conf", "score", "probability", "present", "ispresent", "value")
BOOKKEEPING = ("annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement")
"""Label Studio adds these to every table."""
NOT_CLASSES = ("fold", "kfold", "split", "partition", "width", "height", "md5", "url", "license")
NUMBERED_LABEL = re.compile(r"(label|class|tag|category)\d*")
FEW_ROWS = 20


def stated_columns(spec: DataSpec) -> list[str]:
    others = spec.image_column, spec.split_column, spec.group_column
    return [*spec.label_column, *filter(None, others)]


def naming_images(table: Table, names_image: Callable[[str], float]) -> list[int]:
    """The column that best names images, if any does. Numbers alone count only if most do."""
    ranks = {}
    for n, column in enumerate(table.columns):
        cells = set(column[:: len(column) // SAMPLE_ROWS + 1])
        named, is_titled = list(filter(names_image, cells)), table.word(n) in IMAGE_WORDS
        is_chance = all(map(str.isdecimal, named)) and len(named) < len(cells) / 2 and not is_titled
        if named and not is_chance and table.word(n) not in LABEL_WORDS:
            closeness = sum(min(names_image(cell), 1) for cell in named)
            ranks[n] = any("." in c for c in named), bool(table.word(n)), closeness, is_titled, -n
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
        self._is_current, self._is_one_name = spec.data_version > 2, spec.label_separator == "never"
        self._stated = [
            name.strip()
            for each in spec.label_column
            for name in (each.split(",") if table.find(each) is None else [each])
        ]
        self.lacks_stated = any(table.find(name) is None for name in self._stated)
        self._values_outrank_titles = spec.data_version == 1 and not self._wants_numbers
        self.note = ""
        self._taken = {self.image, self.group, *map(table.find, self._stated)}
        self.split, self.splits = self._splits(stated("split_column"))
        free = [n for n in range(len(table.columns)) if n not in self._taken and self._is_current]
        is_long = len({*table.columns[self.image]}) < len(table) and table.titled(LABEL_WORDS)
        titled = table.titled(PRESENCE_TITLES if is_long else PRESENCE_TITLES[:1], free)
        has_labels = len(table) and not self._wants_numbers and len(table.columns) > 2
        self.presence = titled[0] if titled and has_labels else None
        """The column that says whether a row's label is present."""
        self.has_annotators = bool(table.titled(("annotator",), free))
        self._ignored = table.titled((*BOOKKEEPING, "sheet"), free)
        self._ignored += [n for n in free if table.title(n).startswith(TASK_DATA)]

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
        free = [n for n in every if n not in (self.image, self.split, self.group, self.presence)]
        free = [n for n in free if n not in self._ignored]
        titled = table.titled(LABEL_WORDS, free)
        if not len(table):
            found = table.titled(("label", "labels"), free) or declared or titled
            if self._wants_numbers and not found:
                found = [n for n in numeric if n in free and table.word(n) not in IMAGE_WORDS]
            return [self._only("label_column", found)] if found else []
        values = {n: set(table.columns[n]) for n in free if any(table.columns[n])}
        numbered = [n for n in values if NUMBERED_LABEL.fullmatch(table.word(n))]
        if self._is_current and len(numbered) > 1 and self._share_labels(numbered):
            return numbered
        expected = [n for n in values if values[n] <= {*classes, ""}]
        if self._values_outrank_titles and (not titled or values.keys() & {*titled}):
            named = [n for n in values if table.word(n) and table.word(n) not in IMAGE_WORDS]
            are_flags = all(value.lower() in TRUTHS for n in named for value in values[n])
            if expected or (are_flags and len(named) > 1):
                return expected[:1] or named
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
            are_flags = self._is_current and all(is_flag(v) for n in free for v in values[n])
            if are_flags and len(free) > (1 if table.names else 2) and not expected:
                return free
            words = [n for n in free if not all(map(NUMBER.fullmatch, values[n]))]
            if self._is_current and self._are_one_name(words, free):
                return words
            free = [n for n in free if not (self._is_current and table.word(n) in NOT_CLASSES)]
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

    def _share_labels(self, numbers: Sequence[int]) -> bool:
        """As label1 and label2 do if they list an image's classes, and not if each has its own."""
        first, *others = ({*self.table.columns[n]} - {""} for n in numbers)
        is_ragged = not all(self.table.columns[numbers[-1]])
        return is_ragged and any(first & each for each in others) and not self._wants_numbers

    def _are_words(self, numbers: Sequence[int]) -> bool:
        """Whether only spaces part these columns, which could then be the words of one name."""
        table = self.table
        is_spaced = not table.names and table.separator not in ("", *MARKS, " {2,}")
        has_letters = (not all(map(NUMBER.fullmatch, table.columns[n])) for n in numbers)
        return is_spaced and len(numbers) > 1 and all(has_letters)

    def _are_one_name(self, words: Sequence[int], free: Sequence[int]) -> bool:
        """Unless the user says so, only if joining them makes the classes that one column has."""
        cells = self.table.columns
        counts = {len(set(zip(*(cells[n] for n in each)))) for each in (words, free)}
        is_forced = counts == {max((len({*cells[n]}) for n in free), default=0)}
        return self._are_words(words) and (self._is_one_name or is_forced)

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
        advice = f"Say which with {setting}{self._example(setting, found)}."
        if self._are_words(found):
            advice = f"If those are the words of one name, set label_separator to never. {advice}"
        raise DatasetError(
            f"The {what} in {table.file} could be in column {some_of(described, 6)}. {advice}"
            + several
        )

    def _example(self, setting: str, found: Sequence[int]) -> str:
        """Only where one choice stands out, since a wrong one would train without an error."""
        table, flag = self.table, f"--{setting.replace('_', '-')}"
        flags = [n for n, cells in enumerate(table.columns) if any(cells) and n in found]
        flags = [n for n in flags if all(map(is_flag, set(table.columns[n])))]
        likely = [n for n in found if not table.word(n).endswith("id")]
        if len(flags) > 1 and table.names:
            return f". For all the flags, give {flag} {shlex.join(map(table.title, flags))}"
        return f", as in {flag} '{table.title(likely[0])}'" if len(likely) == 1 else f" ({flag})"

    def _splits(self, stated: int | None) -> tuple[int | None, list[str | None] | None]:
        """The column that gives each row's split, and those splits."""
        table = self.table
        titled = table.titled((*SPLIT_TITLES, *FLAG_TITLES))
        if self._is_current and len(table):
            titled = [n for n in titled if n not in self._taken]
            others = [n for n in range(len(table.columns)) if n not in (*titled, *self._taken)]
            titled += [n for n in others if self._holds_splits(n)]
        for number in titled if stated is None else [stated]:
            meanings = self._meanings(number)
            unknown = sorted(repr(value) for value in meanings if meanings[value] == "")
            if not unknown:
                splits = [meanings[value] for value in table.columns[number]]
                return number, splits if any(splits) or not splits else None
            problem = f"{table.title(number)} of {table.file} holds {some_of(unknown)}"
            cure = f"Its cells must be among {', '.join(SPLIT_WORDS)}."
            if stated is not None:
                raise DatasetError(
                    f"split_column {problem}. {cure} For numbered folds, give it as group_column."
                )
            if any(meanings.values()) or table.word(number) in ("split", "partition"):
                self.note = f"Column {problem}, so it does not give the splits. {cure}"
        return None, None

    def _holds_splits(self, number: int) -> bool:
        """Whatever its title, unless that is a label's. A class may be called train."""
        table = self.table
        if table.word(number) in LABEL_WORDS:
            return False
        named = [split_named(v) for v in {*table.columns[number]} if v.lower() not in NO_SPLIT]
        return bool(named) and all(named)

    def _meanings(self, number: int) -> dict[str, Any]:
        """For each cell: its split, None if it assigns none, or "" if it is not understood."""
        cells, title = self.table.columns[number], self.table.word(number)
        values, flags = set(cells), FLAG_TITLES.get(title)
        if flags and all(value.lower() in TRUTHS for value in values):
            return {value: flags[TRUTHS[value.lower()]] for value in values}
        if not self._is_current:
            return {v: "validation" if v.lower() == "dev" else split_in(v) or "" for v in values}
        is_numbered = values in ({"0", "1", "2"}, {"0", "1"}) and title in ("split", "partition")
        if is_numbered and cells.count("0") > 1.4 * cells.count("1"):  # folds are of one size
            self.note = f"The splits of {self.table.file} are 0 train, 1 validation and 2 test."
            return {value: SPLITS[int(value)] for value in values}
        return {
            v: None if v.lower() in NO_SPLIT else split_named(v) or split_in(v) or ""
            for v in values
        }
