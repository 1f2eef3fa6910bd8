"""Finding and reading the columns of a Parquet file that hold its images and its labels."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.base import unreadable_shard
from headrace.datasets.sources.numbers import LARGEST, parse_numbers
from headrace.datasets.sources.tables.columns import Columns
from headrace.datasets.sources.tables.table import Table
from headrace.errors import DatasetError, first_line, some_of
from headrace.extras import import_extra
from headrace.storage import Location
from headrace.storage.remembering import open_remembered

PLACEHOLDERS = ("None", "nan", "-1", "-1.0", "")
"""What fills the targets of a test split that has none."""


class Fields(NamedTuple):
    image: str
    label: str | None
    group: str | None
    classes: list[str] | None
    targets: list[str]
    """For regression, in place of `label`."""


@contextlib.contextmanager
def open_parquet(file: Location, buffer_size: int = 0, remember: bool = False) -> Iterator[Any]:
    """With `remember`, what is read of a remote file takes no request the next time."""
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    try:
        with open_remembered(file, remember) if file.storage.is_remote else file.open() as stream:
            yield import_extra("pyarrow.parquet", "parquet", "Reading Parquet").ParquetFile(
                stream, pre_buffer=False, buffer_size=buffer_size
            )
    except MemoryError:  # Arrow's is an ArrowException too
        raise DatasetError(
            f"A row group of {file} does not fit in memory. Write it with a smaller row_group_size."
        ) from None
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the system's fault: Arrow's own have no number
            raise unreadable_shard(file, error) from None
        raise DatasetError(
            f"{file} is corrupt: {first_line(error)}. Copy or download it again."
        ) from None


def columns_of(schema: Any, spec: DataSpec, file: Location, split: str) -> Fields:
    from pyarrow import types

    def holds_bytes(kind: Any) -> bool:
        inner = (
            kind.field("bytes").type
            if types.is_struct(kind) and kind.get_field_index("bytes") >= 0
            else kind
        )
        return bool(types.is_binary(inner) or types.is_large_binary(inner))

    names, named = schema.names, _class_names(schema)
    images = [n for n, field in enumerate(schema) if holds_bytes(field.type)]
    columns = Columns(Table(file, names, [()] * len(names)), spec, images) if images else None
    if not columns or columns.image not in images:
        raise DatasetError(
            f"{file} has no column of images' bytes, only {some_of(names, 12)}. Check the path."
        )
    declared = [n for n, name in enumerate(names) if name in named]
    is_number = types.is_integer, types.is_floating, types.is_decimal
    numeric = [n for n, field in enumerate(schema) if any(f(field.type) for f in is_number)]
    is_unlabelled = split == "test" and columns.lacks_stated
    labels = [] if is_unlabelled else [names[n] for n in columns.labels((), declared, numeric)]
    image, group = names[columns.image], None if columns.group is None else names[columns.group]
    if spec.label_kind == "numbers" and named.keys().isdisjoint(labels):
        return Fields(image, None, group, None, labels)
    if len(labels) > 1:
        raise DatasetError(
            "A Parquet dataset takes one label_column of classes, which may hold lists. To "
            "predict several numbers, give --task regression."
        )
    label = next(iter(labels), None)
    return Fields(image, label, group, named.get(label or ""), [])


def read_labels(
    table: Any, columns: Fields, spec: DataSpec, file: Location, split: str
) -> tuple[list[Any], list[Any]]:
    """Each row's label, which is None where it has none; and its group."""
    wanted = {columns.label, columns.group, *columns.targets}
    found = table.read(list(filter(None, wanted)), use_threads=False).to_pydict()
    labels = found.get(columns.label, [None] * table.metadata.num_rows)
    cells = (cell for name in columns.targets for cell in found[name])
    if columns.targets and (split != "test" or any(str(c) not in PLACEHOLDERS for c in cells)):
        labels = list(zip(*(_numbers(found[name], name, file) for name in columns.targets)))
    elif spec.label_kind != "grade" or columns.classes or all(each == -1 for each in labels):
        labels = [None if label == -1 else label for label in labels]
    return labels, found.get(columns.group, [])


def _numbers(cells: list[Any], name: str, file: Location) -> Any:
    if all(isinstance(cell, (int, float)) and abs(cell) <= LARGEST for cell in cells):
        return cells
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    cure = "Give it a number, remove the row, or choose another column with label_column."
    return parse_numbers(texts, lambda row: f"In {file}, row {row}, column {name}", cure)


def read_images(table: Any, row_group: int, column: str) -> Any:
    """A row group's encoded images, as a chunked binary column.

    An Arrow array holds 2 GiB, and pyarrow cannot split one that is inside a struct. A single
    value always fits. The stated size is too low where a dictionary holds repeated images.
    """
    import pyarrow

    about = table.metadata.row_group(row_group)
    if about.total_byte_size < 1 << 30:
        with contextlib.suppress(pyarrow.ArrowException):  # which one varies by release
            return images_in(table.read_row_group(row_group, [column], use_threads=False).column(0))
    rows = list(table.iter_batches(1, [row_group], [column], use_threads=False))
    if len(rows) != about.num_rows:
        raise pyarrow.ArrowInvalid(f"row group {row_group} lacks some of its rows")
    return images_in(pyarrow.Table.from_batches(rows).column(0))


def images_in(cells: Any) -> Any:
    """An image column's encoded images, as a binary column. A row that has none is null."""
    from pyarrow import types

    if types.is_struct(cells.type):
        return cells.flatten()[cells.type.get_field_index("bytes")]
    return cells


def contents_of(images: Any) -> tuple[list[int], list[memoryview]]:
    """The size of each, and views that hold them all, end to end."""
    from pyarrow import types

    offset_type = np.int64 if types.is_large_binary(images.type) else np.int32
    sizes, buffers = [], []
    for chunk in filter(len, images.chunks):
        _, offsets, data = chunk.buffers()
        edges = np.frombuffer(offsets, offset_type, chunk.offset + len(chunk) + 1)[chunk.offset :]
        sizes += np.diff(edges).tolist()
        buffers.append(memoryview(data or b"")[edges[0] : edges[-1]])
    return sizes, buffers


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Of each ClassLabel column, or list of them, that `datasets` has described."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, ValueError, TypeError):
        return {}
    inner = {name: f[0] if isinstance(f, list) and f else f for name, f in features.items()}
    inner = {name: f.get("feature", f) for name, f in inner.items() if isinstance(f, dict)}
    return {
        name: list(map(str, f["names"]))
        for name, f in inner.items()
        if isinstance(f, dict) and isinstance(f.get("names"), list)
    }
