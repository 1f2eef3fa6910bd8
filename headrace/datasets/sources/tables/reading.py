"""From a file to a table: CSV, TSV, space-aligned text, Excel, JSON and XML."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.splits import split_in
from headrace.datasets.sources.tables import cvat, json_records, workbooks
from headrace.datasets.sources.tables.rows import SAMPLE_BYTES, SAMPLE_ROWS, split_text, table_of
from headrace.datasets.sources.tables.table import (
    IMAGE_WORDS,
    Table,
    as_cell,
    word,
)
from headrace.errors import DatasetError, some_of
from headrace.files import UNKNOWN_ENCODING, decode_text, encoding_of, read_bytes
from headrace.storage import Location

SPARSEST = 1000
"""A table of records has at most this many cells for each that is filled."""
TEXT_ENDINGS = (".csv", ".tsv", ".txt", ".tab", ".lst")
LINES_ENDINGS = (".jsonl", ".ndjson")
WORKBOOK_ENDINGS = (".xlsx", ".xlsm")
FINDINGS_SUFFIX = ".findings.csv"
"""The audit's list names images and labels, and may well be written inside the dataset."""


def is_text(name: str) -> bool:
    """Whether it is a table of lines, whose start can be read without the rest."""
    return name.lower().endswith((*TEXT_ENDINGS, *LINES_ENDINGS))


def is_table(name: str, data_version: int = DataSpec.data_version) -> bool:
    is_lock = name.rpartition("/")[2].startswith("~$")  # of a workbook that is open in Excel
    later = (*WORKBOOK_ENDINGS, ".json", ".xml") if data_version > 2 and not is_lock else ()
    is_own = name.endswith(FINDINGS_SUFFIX)
    return not is_own and (is_text(name) or name.lower().endswith(later))


def read_table(
    file: Location,
    spec: DataSpec,
    names_image: Callable[[str], float],
    stated: Collection[str] = (),
    whole: bool = True,
) -> Table:
    """`names_image` is greater for a closer match. `stated` are column names that the user gave.
    Unless `whole`, only the start of a text is read."""
    name = file.name.lower()
    if name.endswith(".xml"):
        return _of_records(file, list(enumerate(cvat.read_records(file), 1)))
    if name.endswith(WORKBOOK_ENDINGS):
        return _of_sheets(file, spec, names_image, stated)
    text, encoding = text_of(file, spec, whole or name.endswith(".json"))
    text = text.replace("\0", "").replace("\ufeff", "")
    if name.endswith(LINES_ENDINGS) and spec.data_version < 3:
        return _of_records(file, list(json_records.parse_lines(text, file).items()), encoding)
    if name.endswith((*LINES_ENDINGS, ".json")):
        records = json_records.read_records(text, file, names_image, name.endswith(LINES_ENDINGS))
        return _of_records(file, records, encoding)
    try:
        numbered, separator = split_text(text, spec.data_version, names_image)
    except csv.Error as error:
        raise DatasetError(f"{file} is not a table ({error}). Save it as CSV.") from None
    table = table_of(file, numbered, separator, spec, names_image, stated, whole)
    return replace(table, encoding=encoding)


def _of_sheets(
    file: Location, spec: DataSpec, names_image: Callable[[str], float], stated: Collection[str]
) -> Table:
    """The sheets that name images, as one table. A sheet that is named for a split is that one."""
    tables = {}
    for title, rows in workbooks.read_sheets(file).items():
        width = max(map(len, rows.values()), default=0)
        if width * len(rows) > workbooks.MAX_CELLS:
            raise workbooks.too_wide(file)
        padded = {number: row + [""] * (width - len(row)) for number, row in rows.items()}
        tables[title] = table_of(file, padded, ",", spec, names_image, stated)
    named = {
        title: {c for column in table.columns for c in column[:SAMPLE_ROWS] if names_image(c)}
        for title, table in tables.items()
    }
    naming = [title for title in tables if not all(map(str.isdecimal, named[title]))]
    naming = naming or [t for t in tables if named[t] and tables[t].titled(IMAGE_WORDS)]
    if len(naming) < 2:
        return tables[[*naming, *tables][0]] if tables else Table(file, None, [])
    if len({tuple(map(word, tables[title].names or ())) for title in naming}) > 1:
        raise DatasetError(
            f"The sheets {some_of(naming)} of {file} all name images, under different headers. "
            "Save the one with the labels as CSV, or hide the others."
        )
    names, splits = tables[naming[0]].names, {title: split_in(title) for title in naming}
    are_splits = "train" in splits.values() and all(splits.values())
    sheets = splits if are_splits else dict(zip(naming, naming))
    records = [
        (line, {**dict(zip(names or itertools.count(), row)), "sheet": sheets[title]})
        for title in naming
        for line, *row in zip(tables[title].lines, *tables[title].columns)
    ]
    return _of_records(file, records)


def _of_records(
    file: Location, records: Sequence[tuple[int, json_records.Record]], encoding: str = ""
) -> Table:
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    if len(keys) * len(records) > SPARSEST * sum(len(record) + 1 for _, record in records):
        raise DatasetError(f"{file} is not a table: its records hardly share their keys.")
    columns: list[Sequence[str]] = [[as_cell(r.get(key)) for _, r in records] for key in keys]
    has_titles = not keys or isinstance(keys[0], str)
    names = list(map(str, keys)) if has_titles else None
    return Table(file, names, columns, [number for number, _ in records], encoding=encoding)


def text_of(file: Location, spec: DataSpec, whole: bool = True) -> tuple[str, str]:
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
        end = data.rfind(b"\n" if b"\n" in data else b"\r")
        data = data[: end // 2 * 2 if b"\0" in data else end + 1]
    return bytes(data)
