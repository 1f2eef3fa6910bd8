"""Columns of text, and the words that title them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.errors import DatasetError, some_of, suggest
from headrace.storage import Location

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


def as_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
