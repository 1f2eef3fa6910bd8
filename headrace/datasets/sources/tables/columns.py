"""What each column of a table means, and which classes a cell names."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.splits import SPLIT_WORDS, split_in
from headrace.datasets.sources.tables.lookup import Lookup
from headrace.datasets.sources.tables.reading import IMAGE_WORDS, LABEL_WORDS, SAMPLE_ROWS, Table
from headrace.errors import DatasetError, some_of

TRUTHS = {"1": True, "1.0": True, "1,0": True, "true": True, "yes": True}
TRUTHS.update(dict.fromkeys(("0", "0.0", "0,0", "false", "no", ""), False))
SPLIT_TITLES = ("split", "set", "subset", "partition", "usage", "dataset", "phase")
FLAG_TITLES = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    **dict.fromkeys(
        ("istrain", "istraining", "istrainingimage", "traintestsplit"), ("test", "train")
    ),
    "istest": ("train", "test"),
}
"""The splits that false and true stand for."""
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
FEW_ROWS = 20


class Labels(NamedTuple):
    rows: Sequence[tuple[str, ...]]
    """Each row's classes."""
    multi_label: bool = False
    classes: Sequence[str] = ()
    """In the order of one-hot columns."""
    note: str = ""
    column: str = "one-hot"


def image_column(table: Table, lookup: Lookup, stated: str | None) -> int | None:
    """None if the table names no image. Numbers alone count only if nearly all of them do."""
    if stated:
        return table.find(stated)
    ranks = {}
    for number, column in enumerate(table.columns):
        cells = set(column[:: len(column) // SAMPLE_ROWS + 1])
        named = [cell for cell in cells if lookup.names_image(cell)]
        is_titled = table.word(number) in IMAGE_WORDS
        is_chance = all(map(str.isdecimal, named)) and len(named) < len(cells) / 2 and not is_titled
        is_unnamed = bool(table.names) and not table.word(number)
        if named and not is_chance and table.word(number) not in LABEL_WORDS:
            ranks[number] = (
                any("." in c for c in named),
                not is_unnamed,
                len(named),
                is_titled,
                -number,
            )
    return max(ranks, key=ranks.__getitem__, default=None)


def splits_of(table: Table, stated: str | None) -> tuple[int | None, list[str] | None]:
    """The column that gives each row's split, and those splits."""
    titled = (
        n for n in range(len(table.columns)) if table.word(n) in (*SPLIT_TITLES, *FLAG_TITLES)
    )
    for number in [table.column(stated, "split_column")] if stated else titled:
        values, flags = set(table.columns[number]), FLAG_TITLES.get(table.word(number))
        if flags and all(value.lower() in TRUTHS for value in values):
            meanings: dict[str, Any] = {value: flags[TRUTHS[value.lower()]] for value in values}
        else:
            meanings = {v: "validation" if v.lower() == "dev" else split_in(v) for v in values}
        unknown = sorted(repr(value) for value in values if not meanings[value])
        if not unknown:
            return number, [meanings[value] for value in table.columns[number]]
        if stated:
            raise DatasetError(
                f"split_column {stated} of {table.file} holds {some_of(unknown)}. Its cells must "
                f"be among {', '.join(SPLIT_WORDS)}. For numbered folds, give it as group_column."
            )
    return None, None


def labels_of(
    table: Table, taken: Collection[int | None], spec: DataSpec, known: Collection[str]
) -> Labels | None:
    """None if no column has labels. `taken` have other uses, and `known` are expected classes."""
    chosen = (
        _stated(table, spec.label_column) if spec.label_column else _detected(table, taken, known)
    )
    if len(chosen) > 1:
        return _one_hot(table, chosen)
    return _in_cells(table, chosen[0], spec.label_separator) if chosen else None


def _stated(table: Table, given: Sequence[str]) -> list[int]:
    names = [
        p.strip()
        for each in given
        for p in (each.split(",") if table.find(each) is None else [each])
    ]
    return [table.column(name, "label_column") for name in names]


def _detected(table: Table, taken: Collection[int | None], known: Collection[str]) -> list[int]:
    values = {
        n: set(column) for n, column in enumerate(table.columns) if n not in taken and any(column)
    }
    titled = [n for n in values if table.word(n) in LABEL_WORDS]
    if not titled and any(table.word(n) in LABEL_WORDS for n in range(len(table.columns))):
        return []  # the labels' column is empty, and no other is meant in its place
    free = [
        n for n in values if table.word(n) not in IMAGE_WORDS and (table.word(n) or not table.names)
    ]
    flags = [n for n in free if all(value.lower() in TRUTHS for value in values[n])]
    is_one_hot = table.names and len(flags) > 1 and flags == free
    varied = [n for n in free if len(table) < FEW_ROWS or len(values[n]) < 0.9 * len(table)]
    found = [n for n in values if values[n] <= {*known, ""}][:1] or ([] if is_one_hot else titled)
    if not found and is_one_hot:
        return flags
    found = found or [n for n in varied if len(values[n]) > 1] or varied[:1]
    together = len(set(zip(*(table.columns[n] for n in found))))
    if all(len(values[n]) == together for n in found):  # such as a class's number and its name
        return sorted(found, key=lambda n: all(map(NUMBER.fullmatch, values[n])))[:1]
    described = (
        f"{table.title(n)} ({len(values[n]):,} values, such as {min(values[n] - {''})[:24]})"
        for n in found
    )
    likeliest = min(found, key=lambda n: table.word(n).endswith("id"))
    raise DatasetError(
        f"The labels in {table.file} could be in column {some_of(described, 6)}. Say which with "
        f"label_column, as in --label-column '{table.title(likeliest)}'."
    )


def _one_hot(table: Table, chosen: list[int]) -> Labels:
    for number in chosen:
        odd = sorted(value for value in set(table.columns[number]) if value.lower() not in TRUTHS)
        if odd:
            raise DatasetError(
                f"Several label columns are one-hot, but {table.title(number)} of {table.file} "
                f"holds {some_of(odd, 3)}. Give one label_column, or columns of 0 and 1."
            )
    names, cells = [table.title(n) for n in chosen], list(zip(*(table.columns[n] for n in chosen)))
    meant = {
        row: tuple(n for n, cell in zip(names, row) if TRUTHS[cell.lower()]) for row in set(cells)
    }
    return Labels(
        [meant[row] for row in cells], any(len(each) > 1 for each in meant.values()), names
    )


def _in_cells(table: Table, number: int, stated: str | None) -> Labels:
    values, note = set(table.columns[number]) - {""}, ""
    mark = {"space": " ", "tab": "\t"}.get(stated or "", stated)
    if not mark and values and all(value[0] + value[-1] == "[]" for value in values):
        meant = {value: _listed(value) for value in values}
    else:
        mark = mark or _separator(values, table.word(number))
        parts = {
            value: value.split(mark) if mark and mark != "never" else [value] for value in values
        }
        meant = {
            v: tuple(dict.fromkeys(filter(None, map(str.strip, each)))) for v, each in parts.items()
        }
        if not mark and len(values) > len({part for value in values for part in value.split()}):
            note = (
                f"Each label of {table.file}, such as '{max(values, key=len)}', is read as one "
                "class. If its words are several labels, set label_separator to space."
            )
    meant[""] = ()
    several = any(len(each) > 1 for each in meant.values())
    if several and mark and not stated:
        note = (
            f"The labels of {table.file} are parted at '{mark}', so it is multi-label. If each "
            "cell is one class, set label_separator to never."
        )
    return Labels(
        [meant[value] for value in table.columns[number]], several, (), note, table.title(number)
    )


def _listed(cell: str) -> tuple[str, ...]:
    """Python's or JSON's list, or one whose items have no quotes."""
    items = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s][^,]*""", cell[1:-1])
    is_quoted = re.compile(r"""(['"]).*\1""").fullmatch
    texts = (
        ast.literal_eval(item) if "\\" in item and is_quoted(item) else item.strip("'\" ")
        for item in items
    )
    return tuple(dict.fromkeys(filter(None, texts)))


def _separator(values: Collection[str], title: str) -> str | None:
    """A mark parts labels if the parts turn up in other cells too."""
    if all(map(NUMBER.fullmatch, values)) and not title.endswith("s"):
        return None
    for mark in "|;, ":
        parts = collections.Counter(p.strip() for value in values for p in set(value.split(mark)))
        recur = sum(count > 1 for count in parts.values())
        if not any(mark in value for value in values):
            continue
        if mark in "|;" or (mark == "," and recur >= len(parts) / 4):
            return mark
        is_plural = title.endswith("s") and title not in ("class", "species", "diagnosis", "status")
        if mark == " " and (
            all(map(str.isdecimal, parts)) or (is_plural and len(values) > len(parts))
        ):
            return mark
    return None
