"""From lines of text to rows, and from rows to a table.

The separator and the header are told by the images that the cells name, and not by their look.
"""

from __future__ import annotations

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Dict, List

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.datasets.sources.splits import split_named
from headrace.datasets.sources.tables.table import (
    IMAGE_WORDS,
    LABEL_WORDS,
    NUMBER,
    TRUTHS,
    Table,
    as_cell,
    word,
)
from headrace.errors import DatasetError
from headrace.spreadsheets import from_text
from headrace.storage import Location

SAMPLE_BYTES = 1 << 16
SAMPLE_ROWS = 300
MARKS = ("\t", ";", "|", ",")
AFTER_FILE = rf"(?i)(?:{'|'.join(rf'(?<=[.]{e})' for e in sorted(EXTENSIONS))})\s+"
SPACINGS = (r" {2,}", r"\s+", rf"{AFTER_FILE}|(?<=\d)\s+|\s+(?=-?\d)", AFTER_FILE, r"^(\S+)\s+")
"""Aligned columns; plain words; numbers and names of several words; a file's name and the rest;
and one word and the rest."""

NumberedRows = Dict[int, List[str]]


def split_text(
    text: str, data_version: int, names_image: Callable[[str], float]
) -> tuple[NumberedRows, str]:
    """Also the separator."""
    sample = text if len(text) < SAMPLE_BYTES else text[:SAMPLE_BYTES].rpartition("\n")[0]
    spacings = SPACINGS if data_version > 2 else (*SPACINGS[:2], AFTER_FILE)
    separator = max(
        (*MARKS, *spacings), key=lambda each: _fit(sample, each, names_image, data_version)
    )
    numbered = dict(_rows(text, separator))
    if data_version > 1 and "'" in text:
        numbered = {number: list(map(from_text, row)) for number, row in numbered.items()}
    return numbered, separator


def table_of(
    file: Location,
    numbered: NumberedRows,
    separator: str,
    spec: DataSpec,
    names_image: Callable[[str], float],
    stated: Collection[str],
    whole: bool = True,
) -> Table:
    rows, lines, is_current = list(numbered.values()), list(numbered), spec.data_version > 2
    if is_current:
        if rows and len(rows[0]) == 1 < len(rows[-1]) and rows[0][0].isdecimal():
            del rows[0], lines[0]  # a count of the rows
        _add_omitted_splits(rows)
        _add_omitted_title(rows[:SAMPLE_ROWS], separator, names_image)
    width = _usual_width(rows[:SAMPLE_ROWS])
    header, start = _header(rows[:SAMPLE_ROWS], width, names_image, {*map(word, stated)})
    rows, lines, width = rows[start:], lines[start:], len(header) if header else width
    if is_current and separator in MARKS and spec.label_kind != "numbers":
        width = _join_further_labels(rows, header, names_image, spec.label_kind == "flags") or width
    for line, row in zip(lines, rows):
        if len(row) > width and separator not in MARKS:  # the last cell has spaces in it
            row[width - 1 :] = [" ".join(row[width - 1 :])]
        elif len(row) > width and any(row[width:]) and whole:
            raise DatasetError(
                f"{file}, line {line}, has {len(row)} cells, where the others have {width}: "
                f"{separator.join(row)[:80]}. Put quotes around a cell that holds a '{separator}'. "
                "If they are further labels, give --task multilabel."
            )
    columns = [[row[i].strip() if i < len(row) else "" for row in rows] for i in range(width)]
    kept = [i for i in range(width) if any(columns[i]) or (header and header[i].strip())]
    names = header and [header[i].strip() for i in kept]
    return Table(file, names, [columns[i] for i in kept], lines, separator)


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, with their numbers as a spreadsheet shows them."""
    if separator in MARKS:
        rows: Iterator[list[str]] = csv.reader(
            io.StringIO(text), delimiter=separator, skipinitialspace=True
        )
    else:
        split = re.compile(separator).split
        rows = (list(filter(None, split(line.strip()))) for line in text.split("\n"))
    return ((n, row) for n, row in enumerate(rows, 1) if any(map(str.strip, row)))


def _fit(
    sample: str, separator: str, names_image: Callable[[str], float], data_version: int
) -> tuple[float, ...]:
    """Greater is better: the rows that name an image, and how closely; then those of one width."""
    rows = [row for _, row in itertools.islice(_rows(sample, separator), SAMPLE_ROWS)]
    matches = [max(names_image(from_text(c.strip())) for c in row[:8]) for row in rows]
    naming = list(itertools.compress(rows, matches))
    width = _usual_width(naming or rows)
    even = sum(len(row) == width for row in naming or rows) / max(len(naming or rows), 1)
    is_ragged = separator == "\t" and naming and all(row[1:] and all(row) for row in naming)
    is_split = width > 1 and (even > 0.5 or (bool(is_ragged) and data_version > 2))
    closeness = sum(match for match in matches if match > 1)
    return len(naming), closeness, is_split and separator in MARKS, is_split, round(even, 1)


def _usual_width(rows: Sequence[list[str]]) -> int:
    counts = collections.Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _header(
    rows: list[list[str]], width: int, names_image: Callable[[str], float], stated: set[str]
) -> tuple[list[str] | None, int]:
    """The header, if there is one, and the first row of data. Above them may stand titles."""
    naming = (n for n, row in enumerate(rows) if any(names_image(cell.strip()) for cell in row))
    first = next(naming, min(len(rows), 10))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows[: first + 1]]
    known = IMAGE_WORDS | LABEL_WORDS | {each for each in stated if not each.isdecimal()}
    above = [
        n for n in range(first) if filled[n] >= min(width, 2) and len(rows[n]) >= min(width, 2)
    ]
    named = [n for n in above if known & {*map(word, rows[n])} and not _has_file(rows[n])]
    if named:
        # A title may hold one of the words too, but it does not line up with the data.
        best = max(
            reversed(named),
            key=lambda n: (len(rows[n]) == width, len(known & {*map(word, rows[n])})),
        )
        return [*rows[best], *[""] * (width - len(rows[best]))], best + 1
    above = [n for n in above if len(rows[n]) == width]
    for n in above[:1]:
        data = rows[n + 1 :]
        repeats = any(
            cell in (row[i] for row in data if len(row) > i) for i, cell in enumerate(rows[n])
        )
        is_numbered = re.search(r"\d", rows[n][0]) or any(map(str.isdecimal, rows[n]))
        if data and not (repeats or is_numbered or _has_file(rows[n])):
            return rows[n], n + 1
    return None, above[0] if above else first if first < len(rows) else 0


def _has_file(row: Sequence[str]) -> bool:
    return any(
        cell.strip().rpartition(".")[2].lower() in EXTENSIONS and "." in cell for cell in row
    )


def _add_omitted_splits(rows: list[list[str]]) -> None:
    """Vertex AI lets a row go without its first cell."""
    is_short = [_has_file(row[:1]) for row in rows[:SAMPLE_ROWS]]
    if any(split_named(row[0]) and _has_file(row[1:2]) for row in rows) and any(is_short):
        for row in rows:
            row[:0] = [""] * _has_file(row[:1])


def _add_omitted_title(
    rows: list[list[str]], separator: str, names_image: Callable[[str], float]
) -> None:
    """CelebA and R write no title for the first column."""
    first = next((n for n, row in enumerate(rows) if any(names_image(c.strip()) for c in row)), 0)
    header, data = rows[first - 1] if first else [], rows[first:]
    if header and not header[-1].strip():
        _shift_titles_of_flags(header, data)
    if len(header) < 2 or any(len(row) != len(header) + 1 or not row[-1] for row in data):
        return
    image = max(range(len(data[0])), key=lambda n: (_has_file(data[0][n : n + 1]), -n))
    titled = [n for n, title in enumerate(header) if word(title) in IMAGE_WORDS]
    are_values = separator in MARKS or all(NUMBER.fullmatch(c) for row in data for c in row[1:])
    if not _has_file(header) and (image - 1 in titled if image else are_values and not titled):
        header.insert(0, "")


def _shift_titles_of_flags(header: list[str], data: list[list[str]]) -> None:
    """A spreadsheet pads such a header at its end, which puts each title over the wrong column."""
    titled = [n for n, title in enumerate(header) if title.strip()]
    if len(titled) < 2 or _has_file(header) or (IMAGE_WORDS | LABEL_WORDS) & {*map(word, header)}:
        return
    first, end = titled[0], titled[-1] + 2
    flags = [[cell.strip() for cell in row[first + 1 : end]] for row in data]
    is_full = all(len(row) == len(titled) and {*row} <= {"1", "0", "-1"} for row in flags)
    if is_full and all(_has_file(row[first : first + 1]) for row in data):
        header[first:] = ["image", *header[first : end - 1], *[""] * (len(data[0]) - end)]


def _join_further_labels(
    rows: list[list[str]],
    header: list[str] | None,
    names_image: Callable[[str], float],
    is_multi: bool,
) -> int | None:
    """If the rows end in a varying number of labels, make those one cell, and give the width.

    Further cells are labels if some of them are also first labels, as the end of a name that
    holds a comma, or a remark, is not."""
    if header:
        start = max((n for n, title in enumerate(header) if title.strip()), default=0)
    else:
        naming = ([names_image(cell.strip()) for cell in row] for row in rows[:SAMPLE_ROWS])
        start = 1 + max((row.index(max(row)) for row in naming if any(row)), default=0)
        start += all(split_named("".join(row[start : start + 1])) for row in rows)
    if not any(any(row[start + 1 :]) for row in rows):
        return None
    tails = [list(itertools.takewhile(bool, map(str.strip, row[start:]))) for row in rows]
    firsts, further = {t[0] for t in tails if t}, {label for t in tails for label in t[1:]}
    has_gaps = any(any(map(str.strip, row[start + len(t) :])) for row, t in zip(rows, tails))
    is_vertex = all(row[start - 1].startswith("gs://") for row in rows if len(row) >= start > 0)
    varies = len({*map(len, filter(None, tails))}) > 1 and not has_gaps
    are_flags = all(label.lower() in (*TRUTHS, "-1") for label in firsts | further)
    if are_flags or not ((varies or is_vertex) and (is_multi or firsts & further)):
        return None
    for row, tail in zip(rows, tails):
        row[start:] = [as_cell(tail)]
    return start + 1
