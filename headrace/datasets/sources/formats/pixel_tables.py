"""Pixels in a CSV: in one cell, as FER2013 has them, or in a column each, as Kaggle's digits."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.formats.array_files import Mapped
from headrace.datasets.sources.index import Build, Rows, cached_index
from headrace.datasets.sources.tables.reading import read_table
from headrace.datasets.sources.tables.rows import MARKS, SAMPLE_BYTES
from headrace.datasets.sources.tables.table import NUMBER, Table
from headrace.datasets.sources.tree import is_image
from headrace.errors import DatasetError, first_line
from headrace.files import encoding_of, replacing
from headrace.storage import Location

FEWEST_PIXELS = 64
PIXEL_TITLE = re.compile(r"(?i)(pix[a-z]*|px|p)?[-_ ]?\d+(x\d+)?")
TITLES = ("pixels", "pixel0", "pixel1", "pixel0000", "1x1")
IN_ONE_CELL = re.compile(rf"\[?\s*([-+\d.e]+[\s,]+){{{FEWEST_PIXELS - 1}}}")
PUNCTUATION = str.maketrans("[],", "   ")


def image_shape(count: int) -> tuple[int, ...] | None:
    """For a flat row of levels, which has to be a square of grey or of colour."""
    for channels in (1, 3) if count >= FEWEST_PIXELS else ():
        side = math.isqrt(count // channels)
        if side * side * channels == count:
            return side, side, channels
    return None


def read_pixel_table(file: Location, spec: DataSpec) -> tuple[Mapped, int, Table] | None:
    """A row of levels for each image; and the table, with one empty column in their place, and
    that column's number. None if this is another kind of table."""
    try:
        start = read_table(file, spec, lambda _: False, TITLES, whole=False)
    except DatasetError:
        return None
    if not len(start) or start.separator not in MARKS:
        return None
    if not _pixel_columns(start.names, [column[0] for column in start.columns]):
        return None
    if not _are_levels(start):
        return None

    def scan(build: Build) -> list[Rows]:
        build.watch(file)
        _convert(file, start, spec.encoding, build)
        build.watch(build.facts["levels"])
        return []

    facts = cached_index(file, spec.encoding, scan, "pixels").facts
    lines, *columns = zip(*facts["rows"])
    levels = Mapped(Path(facts["levels"]), 0, (len(lines), facts["width"]), facts["dtype"])
    return levels, facts["image"], Table(file, facts["names"], [*columns], lines, start.separator)


def _are_levels(start: Table) -> bool:
    """And not the flags, or the features, of images that are files."""
    cells = [cell for column in start.columns for cell in column]
    words = {word for cell in cells for word in cell.translate(PUNCTUATION).split()}
    is_titled = any(name.lower().startswith("pix") for name in start.names or ())
    numbers = {word for word in words if NUMBER.fullmatch(word)}
    are_flags = len(numbers - {"0", "1", "-1", "0.0", "1.0"}) <= len(start)  # but for their ids
    return is_titled or not (are_flags or any(map(is_image, words)))


def _pixel_columns(names: Sequence[str] | None, row: Sequence[str]) -> range:
    """Without titles, a column that is left over from a square is the label, and comes first."""
    for n, cell in enumerate(row):
        if IN_ONE_CELL.match(cell):
            return range(n, n + 1)
    if names:
        titled = [n for n, name in enumerate(names) if PIXEL_TITLE.fullmatch(name.strip())]
        found = range(titled[0], titled[-1] + 1) if titled else range(0)
        return found if len(found) == len(titled) and image_shape(len(found)) else range(0)
    options = range(len(row)), range(1, len(row))
    are_numbers = all(re.fullmatch(r"[-+\d.e ]+", cell) for cell in row[1:])
    return next((each for each in options if are_numbers and image_shape(len(each))), range(0))


def _rows(file: Location, start: Table, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """A line at a time, as the text is many times the size of the images."""
    encoding = encoding or encoding_of(file.read_start(SAMPLE_BYTES))
    with io.TextIOWrapper(file.open(), encoding, "replace", newline="") as text:
        lines = (line.lstrip("\ufeff") for line in text)
        rows = enumerate(csv.reader(lines, delimiter=start.separator, skipinitialspace=True), 1)
        yield from ((n, row) for n, row in rows if any(map(str.strip, row)))


def _convert(file: Location, start: Table, encoding: str | None, build: Build) -> None:
    """Into float32 levels in the cache, and then into bytes if that loses nothing."""
    rest: list[list[Any]] = []
    names, pixels, width, are_bytes, line = None, range(0), 0, True, 0
    path = build.home / "levels"
    try:
        with replacing(path) as out:
            for line, row in _rows(file, start, encoding):
                if line < start.lines[0]:
                    names = start.names and row
                    continue
                while not (names or row[-1].strip()):
                    row.pop()
                pixels = pixels or _pixel_columns(names, row)
                cells = row[pixels.start : pixels.stop]
                cells = cells[0].translate(PUNCTUATION).split() if len(cells) == 1 else cells
                if start.separator == ";":
                    cells = [cell.replace(",", ".") for cell in cells]
                levels, width = np.array(cells, np.float32), width or len(cells)
                if len(cells) != width or not image_shape(width):
                    wanted = f"the others have {width}" if rest else "a square is needed"
                    raise ValueError(f"it has {len(cells)} levels, where {wanted}")
                are_bytes = are_bytes and np.array_equal(levels, levels.clip(0, 255).round())
                out.write(levels.tobytes())
                row[pixels.start : pixels.stop] = [""]
                rest.append([line, *map(str.strip, row)])
    except (ValueError, csv.Error) as error:
        raise DatasetError(
            f"{file}, line {line}, is not an image: {first_line(error)}. Fix or remove that row."
        ) from None
    if are_bytes:
        with replacing(path) as out, open(path, "rb") as floats:
            while piece := floats.read(1 << 20):
                out.write(np.frombuffer(piece, np.float32).astype(np.uint8).tobytes())
    if names:
        names = list(map(str.strip, [*names[: pixels.start], "image", *names[pixels.stop :]]))
    count = 1 + len(names or rest[0][1:])
    build.facts.update(
        levels=str(path),
        dtype="u1" if are_bytes else "f4",
        width=width,
        names=names,
        image=pixels.start,
        rows=[(row + [""] * count)[:count] for row in rest],
    )
