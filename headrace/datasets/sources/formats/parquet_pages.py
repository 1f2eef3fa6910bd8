"""Where a Parquet column's values lie in its file, if they are stored as they are.

`datasets` writes images so: uncompressed, and each after its length. pyarrow reads no less than a
row group and does not tell where a value was, so the pages are walked here. Anything else, sound
or corrupt, is left to pyarrow.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

# From parquet.thrift: the numbers of a PageHeader's fields, and then of its inner headers'.
PAGE_SIZE, DATA_PAGE, DATA_PAGE_V2 = 3, 5, 8
COUNT, ENCODING, LEVEL_ENCODING = 1, 2, 3
V2_NULLS, V2_ENCODING, V2_DEFINITION_BYTES, V2_REPETITION_BYTES = 2, 4, 5, 6
PLAIN, RLE = 0, 3
# From Thrift's compact protocol: the types of fields.
BOOLEANS, INTEGERS, BINARY, STRUCT = (1, 2), (4, 5, 6), 8, 12
DEEPEST_STRUCT, LONGEST_VARINT = 3, 10


class PlainChunk(NamedTuple):
    """One row group's part of an uncompressed column of bytes."""

    start: int
    size: int
    full_level: int
    """The definition level of a row that has a value. If it is 0, no levels are stored."""


class _NotPlain(Exception):
    pass


def plain_chunks(table: Any, column: str) -> dict[int, PlainChunk]:
    """By row group: those that the file's footer does not rule out already."""
    paths = (column, f"{column}.bytes")
    leaves = [(number, leaf) for number, leaf in enumerate(table.schema) if leaf.path in paths]
    if len(leaves) != 1:  # another column has a dot in its name
        return {}
    (number, leaf), about = leaves[0], table.metadata
    chunks = (about.row_group(group).column(number) for group in range(about.num_row_groups))
    level = leaf.max_definition_level
    return {
        group: PlainChunk(chunk.data_page_offset, chunk.total_compressed_size, level)
        for group, chunk in enumerate(chunks)
        if chunk.compression == "UNCOMPRESSED" and not chunk.has_dictionary_page
    }


def values_in(file: IO[bytes], chunk: PlainChunk, rows: int) -> list[tuple[int, int]] | None:
    """Each row's offset and size. None unless every row has a value, and they fill the pages."""
    found: list[tuple[int, int]] = []
    try:
        file.seek(chunk.start)
        while file.tell() < chunk.start + chunk.size and len(found) < rows:
            found += _page_values(file, chunk.full_level, rows - len(found))
    except (_NotPlain, KeyError, TypeError, ValueError, OSError):  # such as an offset of 2**70
        return None
    return found if (len(found), file.tell()) == (rows, chunk.start + chunk.size) else None


def _page_values(file: IO[bytes], level: int, most: int) -> Iterator[tuple[int, int]]:
    header = _struct(file, DEEPEST_STRUCT)
    at = file.tell()
    end = at + header[PAGE_SIZE]
    page = header.get(DATA_PAGE_V2) or header[DATA_PAGE]
    _require(page[COUNT] <= most)
    if DATA_PAGE_V2 in header:
        _require(page[V2_ENCODING] == PLAIN and not page[V2_NULLS])
        at += page[V2_DEFINITION_BYTES] + page[V2_REPETITION_BYTES]
    else:
        _require(page[ENCODING] == PLAIN and (page[LEVEL_ENCODING] == RLE or not level))
        if level:
            at += 4 + _length(file, at, end)
            _require(_has_no_nulls(file, page[COUNT], level) and file.tell() <= at)
    for _ in range(page[COUNT]):
        size = _length(file, at, end)
        yield at + 4, size
        at += 4 + size
    _require(at == end)
    file.seek(end)


def _has_no_nulls(file: IO[bytes], count: int, level: int) -> bool:
    """The definition levels are runs of one level, and groups of eight that are packed in bits."""
    width = level.bit_length()
    while count > 0:
        length, is_packed = divmod(_varint(file), 2)
        if is_packed:
            _require(0 < 8 * length < count + 8)
            bits = np.frombuffer(_take(file, length * width), np.uint8)
            rows = np.unpackbits(bits, bitorder="little").reshape(-1, width)[:count]
            is_full = bool((rows @ 2 ** np.arange(width) == level).all())
        else:
            is_full = length > 0 and _take(file, 1)[0] == level
        if not is_full:
            return False
        count -= 8 * length if is_packed else length
    return True


def _length(file: IO[bytes], at: int, end: int) -> int:
    _require(at + 4 <= end)
    file.seek(at)
    return int.from_bytes(_take(file, 4), "little")


def _struct(file: IO[bytes], depth: int) -> dict[int, Any]:
    """Its whole numbers and its inner structs, by their fields' numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while first := _take(file, 1)[0]:
        step, kind = divmod(first, 16)
        number = number + step if step else _natural(file)
        if kind in INTEGERS:
            fields[number] = _natural(file)
        elif kind == STRUCT and depth > 1:
            fields[number] = _struct(file, depth - 1)
        elif kind == BINARY:
            file.seek(_varint(file) + file.tell())
        else:
            _require(kind in BOOLEANS)
    return fields


def _natural(file: IO[bytes]) -> int:
    """The size of a zigzag number. Only a checksum is ever negative."""
    return _varint(file) >> 1


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 7 * LONGEST_VARINT, 7):
        (byte,) = _take(file, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise _NotPlain


def _take(file: IO[bytes], count: int) -> bytes:
    found = file.read(count)
    _require(len(found) == count)
    return found


def _require(condition: bool) -> None:
    if not condition:
        raise _NotPlain
