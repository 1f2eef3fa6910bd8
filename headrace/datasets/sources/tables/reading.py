"""From a file to columns of text: CSV, TSV, space-aligned text and JSON Lines.

The separator and the header are told by the images that the cells name, and not by their look.
"""

from __future__ import annotations

import collections
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.errors import DatasetError, first_line, some_of, suggest
from headrace.files import UNKNOWN_ENCODING, decode_text, encoding_of, read_bytes
from headrace.spreadsheets import from_text
from headrace.storage import Location

SAMPLE_BYTES = 1 << 16
SAMPLE_ROWS = 300
MARKS = ("\t", ";", "|", ",")
SPACINGS = (
    r" {2,}",
    r"\s+",
    rf"(?i)(?:{'|'.join(rf'(?<=[.]{e})' for e in sorted(EXTENSIONS))})\s+",
)
"""Aligned columns, plain words, and a file's name followed by the rest."""
IMAGE_WORDS = frozenset(
    {"image", "images", "img", "file", "filename", "filepath", "path", "imagepath", "imagename"}
    | {"id", "imageid", "imgid", "name", "fname", "idcode", "filepaths", "imgpath", "imagefile"}
)
LABEL_WORDS = frozenset(
    {"label", "labels", "class", "classes", "category", "categories", "target", "tags", "classname"}
    | {"labelname", "classid", "labelid", "categoryid", "breed", "species", "diagnosis", "dx"}
)
TRUTHS = {"1": True, "1.0": True, "1,0": True, "true": True, "yes": True}
TRUTHS.update(dict.fromkeys(("0", "0.0", "0,0", "false", "no", ""), False))
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
FINDINGS_SUFFIX = ".findings.csv"
"""The audit's list names images and labels, and may well be written inside the dataset."""


def is_table(name: str) -> bool:
    if name.endswith(FINDINGS_SUFFIX):
        return False
    return name.lower().endswith((".csv", ".tsv", ".txt", ".tab", ".lst", ".jsonl", ".ndjson"))


def word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


@dataclass
class Table:
    file: Location
    names: list[str] | None
    """None where there is no header."""
    columns: list[Sequence[str]]
    lines: Sequence[int] = ()
    """Each row's number in the file, from 1."""
    separator: str = ""
    encoding: str = ""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def title(self, column: int) -> str:
        """As a setting would name it."""
        return self.names[column] if self.names and self.names[column] else str(column + 1)

    def word(self, column: int) -> str:
        return word(self.names[column]) if self.names else ""

    def titled(self, words: Collection[str], among: Iterable[int] | None = None) -> list[int]:
        numbers = range(len(self.columns)) if among is None else among
        return [n for n in numbers if self.word(n) in words]

    def find(self, given: str) -> int | None:
        names = self.names or []
        for spellings, wanted in ((names, given), (list(map(word, names)), word(given))):
            if wanted and wanted in spellings:
                return spellings.index(wanted)
        return int(given) - 1 if given.isdecimal() and 0 < int(given) <= len(self.columns) else None

    def column(self, given: str, setting: str) -> int:
        found = self.find(given)
        if found is None:
            titles = [self.title(column) for column in range(len(self.columns))]
            has = (
                f"It has {some_of(titles, 12)}."
                if self.names
                else f"It has no header, so give a number from 1 to {len(titles)}."
            )
            hint = suggest(given, titles)
            raise DatasetError(f"{setting} is '{given}', and {self.file} lacks it.{hint} {has}")
        return found


def read_table(
    file: Location,
    spec: DataSpec,
    names_image: Callable[[str], bool],
    stated: Collection[str] = (),
    whole: bool = True,
) -> Table:
    """`stated` are column names that the user gave. Unless `whole`, only the start is read."""
    text, encoding = _text_of(file, spec, whole)
    text = text.replace("\0", "").replace("\ufeff", "")
    if file.name.lower().endswith((".jsonl", ".ndjson")):
        return _json_lines(file, text, encoding)
    try:
        sample = text if len(text) < SAMPLE_BYTES else text[:SAMPLE_BYTES].rpartition("\n")[0]
        separator = max((*MARKS, *SPACINGS), key=lambda each: _fit(sample, each, names_image))
        numbered = dict(_rows(text, separator))
    except csv.Error as error:
        raise DatasetError(f"{file} is not a table ({error}). Save it as CSV.") from None
    rows = list(numbered.values())
    if spec.data_version > 1 and "'" in text:
        rows = [list(map(from_text, row)) for row in rows]
    width = _usual_width(rows[:SAMPLE_ROWS])
    header, start = _header(rows[:SAMPLE_ROWS], width, names_image, {*map(word, stated)})
    rows, lines, width = rows[start:], list(numbered)[start:], len(header) if header else width
    for line, row in zip(lines, rows):
        if len(row) > width and separator not in MARKS:  # the last cell has spaces in it
            row[width - 1 :] = [" ".join(row[width - 1 :])]
        elif len(row) > width and any(row[width:]) and whole:
            raise DatasetError(
                f"{file}, line {line}, has {len(row)} cells, where the others have {width}: "
                f"{separator.join(row)[:80]}. Put quotes around a cell that holds a '{separator}'."
            )
    columns = [[row[i].strip() if i < len(row) else "" for row in rows] for i in range(width)]
    kept = [i for i in range(width) if any(columns[i]) or (header and header[i].strip())]
    names = header and [header[i].strip() for i in kept]
    return Table(file, names, [columns[i] for i in kept], lines, separator, encoding)


def _text_of(file: Location, spec: DataSpec, whole: bool) -> tuple[str, str]:
    """Also its encoding."""
    data = read_bytes(file, DatasetError) if whole else _start_of(file)
    encoding = spec.encoding or encoding_of(data)
    if not whole:  # only to see if it names images, so that a bad byte cannot hide a table
        data, encoding = data.decode(encoding, "ignore").encode(errors="ignore"), "utf-8"
    elif encoding == UNKNOWN_ENCODING and spec.data_version == 1:
        # A stored run resumes only under the class names that it began with.
        data, encoding = data.decode("cp1252", "replace").encode(), "utf-8"
    cure = ", or give its encoding, as in --encoding cp932"
    return decode_text(data, encoding, file, DatasetError, cure), encoding


def _start_of(file: Location) -> bytes:
    data = file.read_start(SAMPLE_BYTES)
    if len(data) == SAMPLE_BYTES:  # whole lines, and whole characters of UTF-16
        data = data[: data.rfind(b"\n") // 2 * 2 if b"\0" in data else data.rfind(b"\n") + 1]
    return bytes(data)


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, with their numbers as a spreadsheet shows them."""
    if separator in MARKS:
        rows: Iterator[list[str]] = csv.reader(
            io.StringIO(text), delimiter=separator, skipinitialspace=True
        )
    else:
        rows = map(re.compile(separator).split, map(str.strip, text.split("\n")))
    return ((n, row) for n, row in enumerate(rows, 1) if any(map(str.strip, row)))


def _fit(sample: str, separator: str, names_image: Callable[[str], bool]) -> tuple[float, ...]:
    """Greater is better: the rows that name an image, then those of one width, then any split."""
    rows = [row for _, row in itertools.islice(_rows(sample, separator), SAMPLE_ROWS)]
    naming = [row for row in rows if any(names_image(from_text(c.strip())) for c in row[:8])]
    width = _usual_width(naming or rows)
    even = sum(len(row) == width for row in naming or rows) / max(len(naming or rows), 1)
    is_split = width > 1 and even > 0.5
    return len(naming), is_split and separator in MARKS, is_split, round(even, 1)


def _usual_width(rows: Sequence[list[str]]) -> int:
    counts = collections.Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _header(
    rows: list[list[str]], width: int, names_image: Callable[[str], bool], stated: set[str]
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


def _json_lines(file: Location, text: str, encoding: str) -> Table:
    decode, records = json.JSONDecoder(parse_int=str, parse_float=str).decode, {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records[number] = dict(decode(line))
        except (ValueError, TypeError, RecursionError) as error:
            raise DatasetError(
                f"{file}, line {number}, is not a JSON object ({first_line(error)}). Fix it."
            ) from None
    names = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = ([_as_cell(record.get(name)) for record in records.values()] for name in names)
    return Table(file, names, list(cells), list(records), encoding=encoding)


def _as_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
