"""ImageNet's bounding boxes, and the table of its validation labels that Kaggle has."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.datasets.sources.tables.reading import word
from headrace.errors import DatasetError
from headrace.files import read_text
from headrace.storage import Location

SEPARATORS = ",;\t| "
CORNER_NAMES = (
    ("x1", "xmin", "left"),
    ("y1", "ymin", "top"),
    ("x2", "xmax", "right"),
    ("y2", "ymax", "bottom"),
)
FILE_NAMES = ("filename", "file", "name", "image", "imageid", "path")
BOX_OVERSHOOT = 0.5
"""Published boxes stray a little outside their images. Further out, they are not fractions."""


def file_key(name: str) -> str:
    """A file's name or relative path, without its extension, letter case or kind of slash."""
    key = unicodedata.normalize("NFC", name).replace("\\", "/").casefold()
    stem, _, extension = key.rpartition(".")
    return re.sub(r"^(\./)+", "", stem if stem and extension in EXTENSIONS else key)


def checked_box(values: Any, place: str) -> list[list[float]]:
    """One (x1, y1, x2, y2) box inside the image, in a list; an empty list if it has no area."""
    try:
        x1, y1, x2, y2 = numbers = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not all(-BOX_OVERSHOOT <= number <= 1 + BOX_OVERSHOOT for number in numbers):
        raise DatasetError(
            f"{place} has the box {str(values)[:80]}. Give x1, y1, x2 and y2 as fractions of the "
            "image's width and height, from 0 to 1."
        )
    box = [min(max(n, 0.0), 1.0) for n in (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))]
    return [box] if box[0] < box[2] and box[1] < box[3] else []


def read_boxes(path: Location) -> dict[str, list[list[float]]]:
    """Boxes by `file_key`."""
    boxes: dict[str, list[list[float]]] = {}
    columns = None
    for line, cells in _rows(path, lambda cells: len(cells) >= 5):
        named = _columns(cells, [FILE_NAMES, *CORNER_NAMES], optional=1)
        if named:
            columns = named
            continue
        cells = cells if columns else [cell for cell in cells if cell]  # without blank columns
        chosen = [cells[i] for i in columns or range(5) if i < len(cells)]
        numbers = [_number(cell) for cell in chosen[1:]]
        if len(numbers) == 4 and None not in numbers and (columns or len(cells) == 5):
            box = checked_box(numbers, f"{path}, line {line},")
            boxes.setdefault(file_key(chosen[0]), []).extend(box)
        elif boxes or sum(_number(cell) is not None for cell in cells) > 1:
            raise DatasetError(
                f"{path}, line {line}, is not a name and four numbers: {', '.join(cells)[:80]}."
                " Write each row as name,x1,y1,x2,y2."
            )
        elif {"w", "width", "h", "height"} & {word(cell) for cell in cells}:
            raise DatasetError(f"{path} gives widths and heights. Give the corners x1,y1,x2,y2.")
    if not boxes:
        raise DatasetError(f"{path} has no rows of name,x1,y1,x2,y2. Fix it, or remove it.")
    return boxes


def read_solution(path: Location) -> dict[str, str]:
    """Class names by `file_key`, from Kaggle's ImageId,PredictionString table."""
    classes: dict[str, str] = {}
    columns, has_boxes = [0, 1], False
    for line, cells in _rows(path, lambda cells: len(cells) >= 2):
        named = _columns(cells, [FILE_NAMES, ("predictionstring", "label", "class")])
        if named:
            classes, columns = {}, named  # what stood above the header was a title
            has_boxes = word(cells[named[1]]) == "predictionstring"
        elif len(cells) > max(columns) and all(cells[column] for column in columns):
            key, name = file_key(cells[columns[0]]), cells[columns[1]]
            if has_boxes or re.match(r"\S+( +\d+){4}", name):
                name = name.split()[0]
            if classes.setdefault(key, name) != name:
                raise DatasetError(f"{path}, line {line}, gives {key} a second class. Keep one.")
    return classes


def _rows(path: Location, is_row: Callable[[list[str]], bool]) -> Iterator[tuple[int, list[str]]]:
    """Non-empty rows and their line numbers, under the separator that makes most rows fit."""
    text = read_text(path, DatasetError).replace("\0", "")

    def parse(content: str, separator: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True)
        for row in reader:
            cells = [cell.strip().strip("\ufeff") for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith("#"):
                yield reader.line_num, cells

    try:
        # Decimal commas split a row too, so a tie goes to any other mark but the space.
        ranked = sorted(SEPARATORS, key=lambda mark: (mark == " ", mark == ","))
        separator = max(ranked, key=lambda s: sum(is_row(c) for _, c in parse(text[:20000], s)))
        yield from parse(text, separator)
    except csv.Error as error:
        raise DatasetError(f"{path} is not a CSV file ({error}). Save it as one.") from None


def _columns(
    cells: list[str], names: Sequence[Sequence[str]], optional: int = 0
) -> list[int] | None:
    """Where each column is, if this row is a header. An unnamed optional one is the first left."""
    words = [word(cell) for cell in cells]
    found = [next((words.index(n) for n in each if n in words), None) for each in names]
    if None in found[optional:]:
        return None
    unused = next((i for i in range(len(cells)) if i not in found), 0)
    return [unused if column is None else column for column in found]


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
