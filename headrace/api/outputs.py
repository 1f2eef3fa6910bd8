"""The files that a user names for a result."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO

from headrace.errors import HeadraceError, first_line
from headrace.files import replacing, user_path


def require_room(path: str | os.PathLike[str]) -> None:
    """Refuse a place that cannot take a file, before the work that would fill it."""
    file = user_path(path)
    if file.is_dir():
        raise HeadraceError(f"{file} is a folder. Give a file's name.")
    if not file.exists():
        with explained(file):
            nearest = next(folder for folder in file.absolute().parents if folder.exists())
            tempfile.TemporaryFile(dir=nearest).close()


@contextlib.contextmanager
def output_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """It appears whole or not at all. A pipe or a device is written to, and never replaced."""
    file = user_path(path)
    with explained(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        is_stream = file.exists() and not file.is_file()
        with open(file, "wb") if is_stream else replacing(file.resolve()) as stream:
            yield stream


def write_page(path: str | os.PathLike[str], page: str) -> None:
    with output_file(path) as file:
        file.write(page.encode("utf-8", "backslashreplace"))


@contextlib.contextmanager
def explained(file: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(
            f"Cannot write {file}: {first_line(error)}. Check its permissions and the free space, "
            "or give another path."
        ) from None
