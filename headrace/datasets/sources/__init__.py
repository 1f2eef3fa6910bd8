"""Datasets as random-access tables, whatever their format."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace.datasets.sources import tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.formats import cifar, folders, tars, tfrecords
from headrace.datasets.sources.splits import SPLIT_WORDS, visible
from headrace.errors import DatasetError, first_line

log = logging.getLogger(__name__)

FORMATS: dict[str, Callable[[Path], Splits]] = {
    "cifar10": cifar.find_cifar10,
    "cifar100": cifar.find_cifar100,
    "webdataset": tars.find,
    "tfrecord": tfrecords.find,
    "folder": folders.find,
}
"""Each looks at a path, and gives a way to open each split that it finds there."""

UNFINISHED_MARKER = "UNFINISHED_PACK"
LAYOUTS = (
    "Headrace reads a folder of images per class (inside train/ and val/, if there are both), "
    "WebDataset .tar shards, TFRecord files and CIFAR archives."
)


def open_dataset(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    format: str | None = None,
    exif_rotation: bool = True,
    transform: Callable[[Any], Any] | None = None,
) -> Source:
    """One split, "train" or "validation", of the dataset at `path`.

    `transform` applies only when the source is indexed, as by torch's own DataLoader.
    """
    name = SPLIT_WORDS.get(split.lower())
    if name not in ("train", "validation"):
        raise DatasetError(f"split must be 'train' or 'validation', not '{split}'.")
    source = open_split(find_splits(path, format), name, path)
    source.exif_rotation, source.transform = exif_rotation, transform
    return source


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


def find_splits(path: str | os.PathLike[str], format: str | None = None) -> Splits:
    return _with_test_as_validation(*_all_splits(path, format))


def warn_of_unread_split(path: str) -> list[str]:
    """For commands that are taken to cover a whole dataset. Returns what it said."""
    splits, root = _all_splits(path, None)
    if not {"test", "validation"} <= set(splits):
        return []
    note = f"The test split of {root} is left out. To read it, give a folder with it alone."
    log.warning(note)
    return [note]


def _all_splits(path: str | os.PathLike[str], format: str | None) -> tuple[Splits, Path]:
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
                return splits, root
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


def _with_test_as_validation(splits: Splits, root: Path) -> Splits:
    test = splits.pop("test", None)

    def open_test() -> Source:
        assert test
        log.warning(f"{root} has no validation split, so its test split stands in.")
        return test()

    return {**splits, "validation": open_test} if test and "validation" not in splits else splits


def _unreadable(path: object, error: OSError) -> DatasetError:
    return DatasetError(
        f"Cannot open {error.filename or path}: {first_line(error)}. "
        "Check the path, its permissions and the space on its disk."
    )
