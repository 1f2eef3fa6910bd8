"""Finding and reading the columns of a Parquet file that hold its images and its labels."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.tables.columns import Columns
from headrace.datasets.sources.tables.reading import Table
from headrace.errors import DatasetError, first_line, some_of
from headrace.extras import import_extra
from headrace.storage import Location


class Fields(NamedTuple):
    image: str
    label: str | None
    group: str | None
    classes: list[str] | None


@contextlib.contextmanager
def open_parquet(file: Location, buffer_size: int = 0) -> Iterator[Any]:
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    try:
        with file.open() as stream:
            yield import_extra("pyarrow.parquet", "parquet", "Reading Parquet").ParquetFile(
                stream, pre_buffer=False, buffer_size=buffer_size
            )
    except (arrow.ArrowException, OSError) as error:
        raise DatasetError(
            f"{file} is corrupt: {first_line(error)}. Copy or download it again."
        ) from None


def columns_of(schema: Any, spec: DataSpec, file: Location) -> Fields:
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
    labels = columns.labels(declared=[n for n, name in enumerate(names) if name in named])
    if len(labels) > 1:
        raise DatasetError("A Parquet dataset takes one label_column. It may hold lists.")
    label, group = (
        None if n is None else names[n] for n in (next(iter(labels), None), columns.group)
    )
    return Fields(names[columns.image], label, group, named.get(label or ""))


def read_labels(table: Any, columns: Fields) -> tuple[list[Any], list[Any]]:
    """Each row's label, which is None where it has none; and its group."""
    found = table.read(
        list(filter(None, {columns.label, columns.group})), use_threads=False
    ).to_pydict()
    labels = found.get(columns.label, [None] * table.metadata.num_rows)
    return [None if label == -1 else label for label in labels], found.get(columns.group, [])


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
