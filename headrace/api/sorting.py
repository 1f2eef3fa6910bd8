"""Copies of images, in a folder for each answer. No file is ever moved or overwritten."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from headrace.api.outputs import explained, require_room
from headrace.datasets.decode.pillow import EXTENSIONS, extension_for
from headrace.datasets.parallel import progress
from headrace.datasets.sources.base import Source
from headrace.errors import CorruptImage, HeadraceError, counted
from headrace.evaluation.answers import OK, STATUSES
from headrace.evaluation.trained import Trained
from headrace.files import user_path
from headrace.tasks.base import Columns

log = logging.getLogger(__name__)

NO_CLASS = "no class"
"""For a multi-label model's ok answer of none."""
MOST_NAME_BYTES, READ_TOGETHER = 180, 16


def require_folder(path: str) -> None:
    """Before the work that would fill it."""
    folder = user_path(path)
    if folder.exists() and not folder.is_dir():
        raise HeadraceError(f"{folder} is a file. Give a folder to sort the images into.")
    require_room(folder / ".sorting")
    if folder.is_dir() and os.listdir(folder):
        log.warning(f"{folder} is not empty. Its files stay where they are, among the new copies.")


def sort_into(trained: Trained, source: Source, columns: Columns, path: str) -> None:
    """`columns` have each image's `status` and `predictions`."""
    folders, root = _class_folders(trained.task.classes), user_path(path)
    numbers: dict[Path, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
    counts: collections.Counter[str] = collections.Counter()
    groups = np.split(np.arange(len(source)), range(READ_TOGETHER, len(source), READ_TOGETHER))
    images = itertools.chain.from_iterable(map(source.read, groups))
    for index, stored in enumerate(progress(images, len(source), "Copying", "image")):
        if isinstance(stored, CorruptImage):  # there are no bytes to copy
            continue
        status = columns["status"][index]
        reply = trained.task.reply(columns["predictions"][index], trained.threshold)
        own = [folders[label] for label in reply.get("labels", [reply["label"]])] or [NO_CLASS]
        name, data = _as_file(source.name(index), stored)
        for folder in own if status == OK else [status]:
            file = root / folder / name
            with explained(file):
                _write_new(file, data, numbers[file])
        counts[status] += 1
    tally = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
    log.info(f"Copied {counted(sum(counts.values()), 'image')} into {root}: {tally}.")


def _class_folders(classes: Sequence[str]) -> dict[str, str]:
    """No two share one, even where case is ignored, and none has a status's."""
    taken, folders = {*STATUSES, NO_CLASS} - {OK}, {}
    for name in sorted(classes, key=lambda name: _safe(name) != name):
        folder = _safe(name)
        while folder.casefold() in taken:
            folder += f" (class {classes.index(name)})"
        taken.add(folder.casefold())
        folders[name] = folder
    return folders


def _safe(name: str) -> str:
    """One visible part of a path, on any system."""
    plain = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^\.+|[. ]+$', "_", name) or "_"
    return os.fsencode(plain)[:MOST_NAME_BYTES].decode(errors="ignore") or "_"


def _as_file(name: str, stored: Any) -> tuple[str, Any]:
    """An image in a table or an archive may have no file, or a name with no extension."""
    stem, suffix = os.path.splitext(os.path.basename(name))
    if isinstance(stored, np.ndarray):
        file = io.BytesIO()
        Image.fromarray(stored).save(file, "PNG")
        stored, suffix = file.getvalue(), ".png"
    elif suffix[1:].lower() not in (*EXTENSIONS, "npy"):
        with contextlib.suppress(CorruptImage, OSError):
            stem, suffix = stem + suffix, f".{extension_for(bytes(stored))}"
    return _safe(stem) + (f".{_safe(suffix[1:])[:20]}" if suffix else ""), stored


def _write_new(file: Path, data: Any, numbers: Iterator[int]) -> None:
    """Under the first free name. The copy that an earlier sorting made counts as this one."""
    file.parent.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        path = file if number == 1 else file.with_name(f"{file.stem}-{number}{file.suffix}")
        if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
            return
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            try:
                path.write_bytes(data)
            except BaseException:
                path.unlink()
                raise
            return
