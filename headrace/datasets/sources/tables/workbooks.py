"""Excel workbooks."""

from __future__ import annotations

import io
import warnings
import zipfile
from typing import Any

from headrace.errors import DatasetError, OverLimit, first_line
from headrace.extras import import_extra
from headrace.files import read_bytes
from headrace.storage import Location
from headrace.storage.zips import METHODS

MAX_BYTES = 500_000_000
"""Unpacked."""
MAX_GROWTH, FREE_GROWTH_BYTES = 100, 4_000_000
MAX_CELLS = 20_000_000
"""With the empty ones that lie before others, which take no room in the file."""


def read_sheets(file: Location) -> dict[str, dict[int, list[str]]]:
    """Each visible sheet's rows that are not empty, by number."""
    data, sheets, cells = read_bytes(file, DatasetError, MAX_BYTES), {}, 0
    import_extra("defusedxml", "tables", f"Reading {file}")  # which openpyxl then parses with
    openpyxl = import_extra("openpyxl", "tables", f"Reading {file}")
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        if any(member.compress_type not in METHODS for member in members):
            raise ValueError("it has an unusual compression")
        size = sum(member.file_size for member in members)
        if size > min(MAX_BYTES, FREE_GROWTH_BYTES + MAX_GROWTH * len(data)):
            raise _too_large(
                file, f"unpacks to over {MAX_GROWTH} times its size, or {MAX_BYTES // 10**6} MB"
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that it would not save
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
                sheet.reset_dimensions()  # some writers misstate them
                rows: dict[int, list[str]] = {}
                for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
                    cells += len(row) + 4
                    if cells > MAX_CELLS:
                        raise too_wide(file)
                    if row.count(None) < len(row):
                        rows[number] = list(map(_text, row))
                sheets[sheet.title] = rows
    except OverLimit:
        raise
    except Exception as error:  # the parsers raise many types on bad data
        cause = first_line(error.__cause__ or error)
        raise DatasetError(
            f"{file} is not an Excel workbook ({cause}). Save it again, or as CSV."
        ) from None
    return sheets


def _text(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else str(int(value) if is_whole else value)


def too_wide(file: Location) -> OverLimit:
    return _too_large(file, f"spans over {MAX_CELLS:,} cells")


def _too_large(file: Location, problem: str) -> OverLimit:
    return OverLimit(f"{file} {problem}, the limit for a workbook. Save its table as CSV.")
