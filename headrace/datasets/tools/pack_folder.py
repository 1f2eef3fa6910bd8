"""The folder that a pack fills. It is whole or refused, wherever a kill falls."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from headrace.datasets.sources import UNFINISHED_MARKER
from headrace.errors import DatasetError
from headrace.files import write_text


@contextlib.contextmanager
def building(target: Path) -> Iterator[Path]:
    """A folder that exists is filled, not replaced: it may be a mount point, or a shell's own."""
    target = target.resolve()
    exists, unfinished = target.exists(), (target / UNFINISHED_MARKER).exists()
    partial = (target if exists else target.parent) / f".{target.name}.partial"
    if exists and not unfinished and (not target.is_dir() or set(target.iterdir()) - {partial}):
        raise DatasetError(f"{target} already holds something. Give a new or empty folder.")
    for marker in [
        *target.parent.glob(f".*.partial/{UNFINISHED_MARKER}"),
        partial / UNFINISHED_MARKER,
    ]:
        _remove_if_abandoned(marker.parent)
    try:
        partial.mkdir(parents=True)
    except FileExistsError:
        raise DatasetError(f"Another pack is writing {target}. Wait for it.") from None
    try:
        with filelock.FileLock(partial / ".lock"):
            write_text(partial / UNFINISHED_MARKER, "")
            for leftover in _packed_files(target) if exists else ():
                leftover.unlink()
            yield partial
            if exists:
                write_text(target / UNFINISHED_MARKER, "")
                for file in _packed_files(partial):
                    os.replace(file, target / file.name)
            else:
                os.replace(partial, target)
            for name in (".lock", UNFINISHED_MARKER):
                (target / name).unlink(missing_ok=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_if_abandoned(partial: Path) -> None:
    """A pack that was killed has let go of its lock."""
    if partial.is_dir():
        with contextlib.suppress(OSError), filelock.FileLock(partial / ".lock", timeout=0):
            shutil.rmtree(partial)


def _packed_files(folder: Path) -> list[Path]:
    ours = r"metadata\.json|(train|validation|test|unlabelled)(-\d+(\.tar|-of-\d+)|\.index\.gz)"
    return [file for file in folder.iterdir() if re.fullmatch(ours, file.name)]
