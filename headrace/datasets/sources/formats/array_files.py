"""The arrays in .npy, .npz, HDF5 and idx files. Each is mapped where it lies, or else from a plain
copy in the cache. Nothing is unpickled."""

from __future__ import annotations

import functools
import io
import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import DatasetError, OverLimit, first_line
from headrace.extras import import_extra
from headrace.storage import Location, unpacking
from headrace.storage.zips import ZipStorage

ARRAY_FILE = re.compile(r"(?i)(\.(npy|npz|h5|hdf5|hdf)|[-._]idx\d?([-._]\w+)?|-ubyte)(\.gz)?$")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
HEADER_BYTES = 1 << 14
HDF5_SLICE_BYTES = 16 << 20


class Mapped(NamedTuple):
    """Where an array's bytes lie. Unlike the map, it is small when sent to another process."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: Any
    order: Any = "C"

    def open(self) -> np.ndarray:
        values = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)
        return np.asarray(values)


@dataclass
class Array:
    file: Location
    name: str
    """The file's, followed by the array's own if it has one."""
    shape: tuple[int, ...]
    dtype: np.dtype
    locate: Callable[[], Mapped | np.ndarray]

    def __str__(self) -> str:
        return f"{self.name} ({' × '.join(map(str, self.shape))}, {self.dtype})"

    def mapped(self) -> Mapped | np.ndarray:
        """Only text is held in memory."""
        stored = self.file.size() / self.file.storage.compression_ratio(self.file.key)
        size = math.prod(self.shape) * self.dtype.itemsize
        if size > unpacking.FREE_GROWTH_BYTES + unpacking.MAX_GROWTH * stored:
            raise OverLimit(
                f"{self} in {self.file.parent} unpacks to over {unpacking.MAX_GROWTH} times its "
                "file's size, which images do not. If you trust it, save it uncompressed."
            )
        found = self.locate()
        if isinstance(found, Mapped) and found.offset + size > found.path.stat().st_size:
            raise _corrupt(self.file, "it was cut short")
        return found

    def values(self) -> np.ndarray:
        found = self.mapped()
        return found.open() if isinstance(found, Mapped) else found


def arrays_in(file: Location, name: str) -> list[Array]:
    """`name` is the file's path in its dataset."""
    start = _start(file)
    try:
        if start.startswith(b"PK"):
            inside = Location(ZipStorage(file), "/")
            members = (e.name for e in inside.scan() if e.name.endswith(".npy"))
            return [_npy(inside / each, f"{name}/{each[:-4]}") for each in members]
        if start.startswith(b"\x93NUMPY"):
            return [_npy(file, name)]
        if re.search(r"(?i)\.h(df)?5?(\.gz)?$", file.name):
            return _hdf5(file, name)
        _, code, count = struct.unpack(">HBB", start[:4])
        if start[:2] != b"\0\0" or code not in IDX_TYPES:
            raise ValueError("it is not an array file")
        shape, dtype = struct.unpack_from(f">{count}I", start, 4), np.dtype(IDX_TYPES[code])
        locate = functools.partial(_mapped, file, 4 + 4 * count, shape, dtype, "C")
        return [Array(file, name, shape, dtype, locate)]
    except (ValueError, struct.error, OSError, RecursionError) as error:
        raise _corrupt(file, first_line(error)) from None


def _start(file: Location) -> bytes:
    start = file.read_start(HEADER_BYTES)
    if _is_gzip(file):
        return next(unpacking.unpacked_pieces(file, unpacking.unpacker_for(start)), b"")
    return start


def _npy(file: Location, name: str) -> Array:
    stream = io.BytesIO(_start(file))
    is_first = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    order = "F" if is_fortran else "C"
    locate = functools.partial(_mapped, file, stream.tell(), shape, dtype, order)
    return Array(file, name, shape, dtype, locate)


def _mapped(file: Location, offset: int, shape: Any, dtype: np.dtype, order: str) -> Mapped:
    if dtype.hasobject:
        raise DatasetError(
            f"{file} holds Python objects, which are never unpickled. Save it as an array of "
            "numbers or of text, with images of one size."
        )
    if not _is_gzip(file) and offset + math.prod(shape) * dtype.itemsize > file.size():
        raise _corrupt(file, "it was cut short")
    path, start = _on_disk(file)
    return Mapped(path, start + offset, shape, dtype, order)


def _is_gzip(file: Location) -> bool:
    return file.read_start(2) == b"\x1f\x8b"


def _on_disk(file: Location) -> tuple[Path, int]:
    in_place = None if _is_gzip(file) else file.storage.local_range(file.key)
    return in_place or (Path(unpacking.plain_copy(file).key), 0)


def _hdf5(file: Location, name: str) -> list[Array]:
    """Links to other files, and data that lies in them, are not followed."""
    h5py = import_extra("h5py", "hdf5", f"Reading {file}")
    path = file.local if file.local and not _is_gzip(file) else Path(unpacking.plain_copy(file).key)
    found = []

    def locate(key: str) -> Mapped | np.ndarray:
        try:
            with h5py.File(path, "r") as opened:
                return _hdf5_array(opened[key], file, path)
        except OSError as error:
            raise _corrupt(file, first_line(error)) from None

    def add(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape and not (item.is_virtual or item.external):
            own = functools.partial(locate, key)
            found.append(Array(file, f"{name}/{key}", item.shape, item.dtype, own))

    with h5py.File(path, "r") as opened:
        opened.visititems(add)
    return found


def _hdf5_array(item: Any, file: Location, path: Path) -> Mapped | np.ndarray:
    chunk_bytes = math.prod(item.chunks or (1,)) * item.dtype.itemsize
    if chunk_bytes > unpacking.FREE_GROWTH_BYTES + unpacking.MAX_GROWTH * path.stat().st_size:
        raise OverLimit(f"{file} has chunks of {chunk_bytes:,} bytes. Save it with smaller ones.")
    if item.dtype.hasobject:
        return item[()]
    if item.id.get_offset() is not None:
        return Mapped(path, item.id.get_offset(), item.shape, item.dtype)
    rows, chunk_rows = HDF5_SLICE_BYTES * len(item) // item.nbytes, (item.chunks or (1,))[0]
    step = max(rows // chunk_rows, 1) * chunk_rows
    pieces = (item[start : start + step].tobytes() for start in range(0, len(item), step))
    return Mapped(unpacking.cached_copy(file, item.name, pieces), 0, item.shape, item.dtype)


def _corrupt(file: Location, problem: str) -> DatasetError:
    return DatasetError(f"{file} is corrupt: {problem}. Copy or download it again.")
