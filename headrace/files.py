"""Reading text as people save it, and writing files that are whole or absent."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol

from bs4.dammit import UnicodeDammit

from headrace.errors import HeadraceError, first_line

MAX_TEXT_BYTES = 2_000_000_000
UNKNOWN_ENCODING = "latin-1"
"""It has a character for every byte, so it reads any file, and rarely as it was meant."""


class StoredFile(Protocol):
    """A file that may be remote or in an archive. `storage.Location` is one."""

    def open(self) -> IO[bytes]: ...

    def size(self) -> int: ...


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded as a shell does it. `Path.expanduser` raises for `~x` if x is no user."""
    return Path(os.path.expanduser(path))


def read_text(
    path: Path | StoredFile, error: type[HeadraceError], most_bytes: int = MAX_TEXT_BYTES
) -> str:
    data = read_bytes(path, error, most_bytes)
    return decode_text(data, encoding_of(data), path, error)


def read_bytes(
    path: Path | StoredFile, error: type[HeadraceError], most_bytes: int = MAX_TEXT_BYTES
) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") if isinstance(path, Path) else path.open() as file:
            size = path.stat().st_size if isinstance(path, Path) else path.size()
            # In pieces: a pipe has no size, and read(n) takes n bytes however few there are.
            while max(size, len(data)) <= most_bytes and (piece := file.read(1 << 20)):
                data += piece
    except OSError as problem:
        raise error(f"Cannot read {path}: {first_line(problem)}. Check the path.") from None
    if max(size, len(data)) > most_bytes:
        raise error(
            f"{path} is over {most_bytes / 1e6:,g} MB, the limit for such a file. Check the path."
        )
    return bytes(data)


def encoding_of(data: bytes) -> str:
    """The first of these that decodes all of it. Statistical detectors misread short tables."""
    tried = [json.detect_encoding(data), "cp1252", UNKNOWN_ENCODING]
    return UnicodeDammit(data, user_encodings=tried).original_encoding or "utf-8"


def decode_text(
    data: bytes, encoding: str, path: object, error: type[HeadraceError], other_cure: str = ""
) -> str:
    if encoding == UNKNOWN_ENCODING:
        raise error(f"{path} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8{other_cure}.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise error(
            f"{path}, line {line}, has the byte {problem.object[problem.start]:#04x}, which is not "
            f"{encoding}. Correct that line{other_cure}."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # some network file systems cannot flush a folder
        sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", errors="backslashreplace"))
