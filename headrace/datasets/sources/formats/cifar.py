"""CIFAR-10 and CIFAR-100, from their published archives or the folders that those unpack to."""

from __future__ import annotations

import functools
import io
import logging
import pickle
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.base import Source, Splits
from headrace.errors import DatasetError, first_line, some_of
from headrace.storage import Location, locate, unpacking
from headrace.storage.base import MAX_RECORD_BYTES
from headrace.storage.cache_folder import locked

log = logging.getLogger(__name__)

IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Edition:
    name: str
    archive: str
    folder: str
    files: dict[str, list[str]]
    names_file: str
    binary: bool = False

    @property
    def prefix(self) -> str:
        return "fine_" if self.name == "cifar100" else ""


def _editions(name: str) -> list[Edition]:
    """The Python version, and then the binary one."""
    if name == "cifar10":
        files = {"train": [f"data_batch_{i}" for i in range(1, 6)], "validation": ["test_batch"]}
        stem, folders = "cifar-10", ("cifar-10-batches-py", "cifar-10-batches-bin")
        names = "batches.meta", "batches.meta.txt"
    else:
        files = {"train": ["train"], "validation": ["test"]}
        stem, folders = "cifar-100", ("cifar-100-python", "cifar-100-binary")
        names = "meta", "fine_label_names.txt"
    binary = {split: [f"{file}.bin" for file in each] for split, each in files.items()}
    return [
        Edition(name, f"{stem}-python.tar.gz", folders[0], files, names[0]),
        Edition(name, f"{stem}-binary.tar.gz", folders[1], binary, names[1], binary=True),
    ]


class CifarSource(Source):
    def __init__(self, edition: Edition, path: Location, split: str) -> None:
        self.format, self.path = edition.name, str(path)
        wanted = [edition.names_file, *edition.files[split]]
        contents = dict(_read_files(path, wanted))
        missing = [name for name in wanted if name not in contents]
        if missing:
            raise DatasetError(f"{path} lacks {some_of(missing)}. Download it again.")
        name = wanted[0]
        try:
            self.classes = _class_names(edition, contents.pop(name))
            batches = []
            for name in wanted[1:]:
                batches.append(_batch(edition, contents.pop(name), len(self.classes)))
        except Exception as error:  # a corrupt pickle can raise nearly anything
            raise DatasetError(
                f"{name} in {path} is not a CIFAR file: {first_line(error)}. Download it again."
            ) from None
        planes, self.labels = (np.concatenate(parts) for parts in zip(*batches))
        self._pixels = np.ascontiguousarray(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))

    def read(self, indices: np.ndarray) -> list[Any]:
        return list(self.stacked(indices))

    def stacked(self, indices: np.ndarray) -> np.ndarray:
        return self._pixels.take(indices, axis=0)


def find(name: str, root: Location, spec: DataSpec | None = None) -> Splits:
    for edition in _editions(name):
        folders = [f for f in (root, root / edition.folder) if (f / edition.names_file).is_file()]
        archives = [a for a in (root, root / edition.archive) if a.name == edition.archive]
        for path in folders + [archive for archive in archives if archive.is_file()]:
            return {s: functools.partial(CifarSource, edition, path, s) for s in edition.files}
    return {}


def download(name: str, folder: Path) -> None:
    """Fetch the archive into `folder`, unless it is there."""
    from torchvision import datasets

    published = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    with locked(folder):
        if find(name, locate(folder)):
            return
        log.warning(f"Downloading {published.url} into {folder}.")
        partial = folder / f".{published.filename}.partial"
        try:
            datasets.utils.download_url(published.url, str(folder), partial.name, published.tgz_md5)
        except Exception as error:
            partial.unlink(missing_ok=True)
            raise DatasetError(
                f"Cannot download {published.url}: {first_line(error)}. Fetch it another way, "
                f"and put it in {folder} or give its folder as --data-path."
            ) from None
        partial.rename(folder / published.filename)


def _read_files(path: Location, names: list[str]) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        yield from ((name, (path / name).read_bytes()) for name in names if (path / name).is_file())
        return
    pieces = unpacking.unpacked_pieces(path, unpacking.unpacker_for(path.read_start(8)))
    stream: Any = SimpleNamespace(read=lambda _: next(filter(None, pieces), b""))
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=unpacking.PIECE) as archive:
            for member in archive:
                name = member.name.rpartition("/")[2]
                if name in names and member.isreg() and member.size <= MAX_RECORD_BYTES:
                    yield name, (archive.extractfile(member) or io.BytesIO()).read()
    except tarfile.TarError as error:
        raise DatasetError(f"{path} is corrupt: {first_line(error)}. Download it again.") from None
    for _ in pieces:
        pass  # gzip checks its CRC only at the very end


def _class_names(edition: Edition, data: bytes) -> list[str]:
    if edition.binary:
        return data.decode().split()
    return [_text(name) for name in _unpickle(data)[f"{edition.prefix}label_names"]]


def _batch(edition: Edition, data: bytes, classes: int) -> tuple[np.ndarray, np.ndarray]:
    if edition.binary:
        lead = 2 if edition.prefix else 1  # CIFAR-100 has a coarse label before the fine one
        rows = np.frombuffer(data, np.uint8).reshape(-1, lead + IMAGE_BYTES)
        planes, labels = rows[:, lead:], rows[:, lead - 1].astype(np.int32)
    else:
        content = _unpickle(data)
        planes, labels = content["data"].array, content[f"{edition.prefix}labels"]
        labels = np.array(getattr(labels, "array", labels), np.int32)
    if planes.dtype != np.uint8 or labels.ndim != 1 or planes.shape != (len(labels), IMAGE_BYTES):
        raise ValueError(f"it has {labels.size} labels, and pixels of shape {planes.shape}")
    if len(labels) and not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(f"it has labels outside 0 to {classes - 1}")
    return planes, labels


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _unpickle(data: bytes) -> dict[str, Any]:
    content = _Unpickler(io.BytesIO(data), encoding="bytes").load()
    return {_text(key): value for key, value in content.items()}


class _Type:
    """Stands in for `numpy.dtype`, and allows only whole numbers."""

    def __init__(self, code: Any, *flags: Any) -> None:
        if _text(code) not in ("u1", "i1", "i2", "i4", "i8"):
            raise pickle.UnpicklingError(f"it holds an array of {_text(code)}")
        self.code = _text(code)

    def __setstate__(self, state: Any) -> None:
        self.code = (">" if _text(state[1]) == ">" else "<") + self.code


class _Array:
    """Stands in for `numpy.ndarray`, whose constructor could be made to read any memory."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) >= 4:  # protocol 5 passes the bytes, type, shape and order at once
            self.__setstate__((1, arguments[2], arguments[1], arguments[3] == "F", arguments[0]))

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, fortran, data = state
        flat = np.frombuffer(data, kind.code)  # which refuses arrays of objects
        self.array = flat.reshape(shape, order="F" if fortran else "C")


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


class _Unpickler(pickle.Unpickler):
    """Nothing that a file names is imported: it gets one of our stand-ins, or an error."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray"):
            return _Array
        allowed = {("numpy", "dtype"): _Type, ("_codecs", "encode"): _latin1}
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return allowed[module, name]
