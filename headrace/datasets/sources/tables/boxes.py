"""ImageNet's bounding boxes."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.datasets.sources.tables.reading import read_table
from headrace.errors import DatasetError
from headrace.storage import Location

FILE_TITLES = ("filename", "file", "name", "image", "imageid", "path")
CORNERS = (
    ("x1", "xmin", "left"),
    ("y1", "ymin", "top"),
    ("x2", "xmax", "right"),
    ("y2", "ymax", "bottom"),
)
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


def read_boxes(path: Location, spec: DataSpec) -> dict[str, list[list[float]]]:
    """Boxes by `file_key`."""
    table = read_table(path, spec, lambda cell: _number(cell) is not None, sum(CORNERS, ()))
    corners = [table.titled(titles)[0] for titles in CORNERS if table.titled(titles)]
    columns = list(range(len(table.columns)))
    if len(corners) == 4:
        others = table.titled(FILE_TITLES) + [n for n in columns if n not in corners]
        columns = others[:1] + corners
    elif table.titled(("w", "width", "h", "height")):
        raise DatasetError(f"{path} gives widths and heights. Give the corners x1,y1,x2,y2.")
    boxes: dict[str, list[list[float]]] = {}
    for line, name, *cells in zip(table.lines, *(table.columns[n] for n in columns)):
        numbers = list(map(_number, cells))
        if len(numbers) == 4 and None not in numbers:
            box = checked_box(numbers, f"{path}, line {line},")
            boxes.setdefault(file_key(name), []).extend(box)
        elif not name.startswith("#") and name not in (table.names or ()):
            raise DatasetError(
                f"{path}, line {line}, is not a name and four numbers: "
                f"{', '.join([name, *cells])[:80]}. Write each row as name,x1,y1,x2,y2."
            )
    if not boxes:
        raise DatasetError(f"{path} has no rows of name,x1,y1,x2,y2. Fix it, or remove it.")
    return boxes


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
