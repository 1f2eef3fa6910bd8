"""Which format a path holds, and which splits."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from headrace.datasets.sources import UNFINISHED_MARKER, tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.formats import cifar, folders, tars, tfrecords
from headrace.datasets.sources.splits import SPLIT_WORDS, visible
from headrace.errors import DatasetError, first_line

FORMATS: dict[str, Callable[[Path], Splits]] = {
    "cifar10": cifar.find_cifar10,
    "cifar100": cifar.find_cifar100,
    "webdataset": tars.find,
    "tfrecord": tfrecords.find,
    "folder": folders.find,
}
"""Each looks at a path, and gives a way to open each split that it finds there."""

LAYOUTS = (
    "Headrace reads a folder of images per class (inside train/ and val/, if there are both), "
    "WebDataset .tar shards, TFRecord files and CIFAR archives."
)


def open_split(splits: Splits, name: str, path: object) -> Source:
    if name not in splits:
        raise DatasetError(
            f"{path} has no {name} split, only {' and '.join(splits)}. "
            f"Add one, or ask for the split that it has (--split {next(iter(splits))})."
        )
    try:
        return splits[name]()
    except OSError as error:
        raise _unreadable(path, error) from None


def detect(path: str | os.PathLike[str], format: str | None = None) -> Splits:
    """A way to open each split that the dataset itself has."""
    if re.match(r"(?i)[a-z][a-z0-9+.-]+://|pipe:", os.fspath(path)):
        raise DatasetError(
            f"{path} is a URL, and Headrace reads files. Mount it or copy it to a local folder, "
            "and give that folder's path."
        )
    if format is not None and format not in FORMATS:
        raise DatasetError(f"format is one of {', '.join(FORMATS)}, not '{format}'.")
    root = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        if not root.exists():
            pattern = " Give the shards' folder, not a pattern." if {*"{*"} & {*root.name} else ""
            raise DatasetError(f"{root} does not exist.{pattern or ' Check the path.'}")
        if (root / UNFINISHED_MARKER).exists():
            raise DatasetError(f"{root} is from a pack that did not finish. Run that pack again.")
        root = _unwrap(root)
        for find in [FORMATS[format]] if format else FORMATS.values():
            splits = find(root)
            if splits:
                return splits
    except OSError as error:
        raise _unreadable(root, error) from None
    raise DatasetError(f"{root} holds no {format or 'image'} dataset. {LAYOUTS}")


def _unwrap(root: Path) -> Path:
    """Step into the only folder, as unzipping leaves one, and TFDS two."""
    for _ in range(3):
        entries = visible(root) if root.is_dir() else []
        if len(entries) != 1 or not entries[0].is_dir() or entries[0].name.lower() in SPLIT_WORDS:
            break
        if any(tree.is_image(entry.name) for entry in visible(Path(entries[0].path))):
            break
        root = Path(entries[0].path)
    return root


def _unreadable(path: object, error: OSError) -> DatasetError:
    return DatasetError(
        f"Cannot open {error.filename or path}: {first_line(error)}. "
        "Check the path, its permissions and the space on its disk."
    )
