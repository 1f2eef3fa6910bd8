"""Which format a path holds, and which splits."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode import dicom
from headrace.datasets.sources import UNFINISHED_MARKER, tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.formats import (
    arrays,
    cifar,
    folders,
    labelled_files,
    parquet,
    shard_files,
    tars,
    tfrecords,
)
from headrace.datasets.sources.index import Build
from headrace.datasets.sources.splits import SPLIT_WORDS, UNLABELLED, visible
from headrace.datasets.sources.tables.reading import is_table
from headrace.datasets.sources.unsupported import unsupported
from headrace.errors import DatasetError, first_line
from headrace.storage import Location, locate, untarred, unzipped, without_secrets

CIFAR = ("cifar10", "cifar100")
SELF_CONTAINED = (*CIFAR, "webdataset")
FORMATS: dict[str, Callable[[Location, DataSpec], Splits]] = {
    **{name: functools.partial(cifar.find, name) for name in CIFAR},
    "webdataset": tars.find,
    "tfrecord": tfrecords.find,
    "parquet": parquet.find,
    "array": arrays.find,
    "table": labelled_files.find,
    "folder": folders.find,
}
"""Each looks at a path, and gives a way to open each split that it finds there."""

LAYOUTS = (
    "Headrace reads a folder of images per class (inside train/ and val/, if there are both), "
    "images with a table of labels, arrays, WebDataset shards, TFRecord and Parquet files, and "
    "CIFAR."
)
READERS = {
    **dict.fromkeys(("image_column", "label_column"), ("table", "parquet", "array")),
    "group_column": ("table", "parquet"),
    **dict.fromkeys(("labels", "split_column", "label_separator", "uncertain"), ("table", "array")),
    **dict.fromkeys(("label_pattern", "class_depth"), ("folder",)),
}
"""The formats that read each of these settings. To ignore one would be to mislead."""


def open_split(splits: Splits, name: str, path: object) -> Source:
    if name not in splits and UNLABELLED in splits and (name == "test" or len(splits) == 1):
        raise DatasetError(
            f"The {name} images of {path} have no labels. `headrace predict` classifies them; to "
            "score them or to train on them, give their table as labels. If its labels are "
            "measurements, give --task regression."
        )
    if name not in splits:
        raise DatasetError(
            f"{path} has no {name} split, only "
            f"{' and '.join(s for s in splits if s != UNLABELLED)}. Add one, or ask for the split "
            f"that it has (--split {next(iter(splits))})."
        )
    try:
        return splits[name]()
    except OSError as error:
        raise _unreadable(path, error) from None


def detect(path: str | os.PathLike[str], spec: DataSpec, format: str | None = None) -> Splits:
    """A way to open each split that the dataset itself has."""
    if format is not None and format not in FORMATS:
        raise DatasetError(f"format is one of {', '.join(FORMATS)}, not '{format}'.")
    spec = replace(spec, data=format) if format else spec
    try:
        root = locate(path, spec)
        if not root.exists():
            pattern = " Give the shards' folder, not a pattern." if {*"{*"} & {*root.name} else ""
            raise DatasetError(f"{root} does not exist.{pattern or ' Check the path.'}")
        if root.is_dir() and (root / UNFINISHED_MARKER).exists():
            raise DatasetError(f"{root} is from a pack that did not finish. Run that pack again.")
        root = _unwrap(root, spec.data_version)
        names = [format] if format else list(FORMATS)
        if spec.data_version < 3:  # DICOM was not read
            root = replace(root, hidden=tuple(f".{each}" for each in dicom.EXTENSIONS))
        elif format not in SELF_CONTAINED and _has_archives(root, spec):
            names = [name for name in names if name != "webdataset"]
            if root.is_file() or not tree.first_image(root):
                root = _unwrap(untarred(root), spec.data_version)
        for name in names:
            splits = FORMATS[name](root, spec)
            if splits:
                _require_used(spec, name, root)
                return splits
        others = tree.walk(root, Build(Path())).others if root.is_dir() else [root.name]
    except OSError as error:
        raise _unreadable(without_secrets(os.fspath(path)), error) from None
    if unread := unsupported(others):
        raise DatasetError(f"{root if root.is_dir() else root.parent} has {unread}")
    raise DatasetError(f"{root} holds no {format or 'image'} dataset. {LAYOUTS}")


def _has_archives(root: Location, spec: DataSpec) -> bool:
    """Whether it is, or holds, tars of files and folders: neither WebDataset's nor CIFAR's."""
    found = shard_files.list_shards(tars.WEBDATASET.pattern, root).values()
    first = min((shard for shards in found for shard in shards), default=None)
    if first is None or any(FORMATS[name](root, spec) for name in CIFAR):
        return False
    return not tars.is_webdataset(first)


def _require_used(spec: DataSpec, format: str, root: Location) -> None:
    for name, formats in READERS.items():
        if getattr(spec, name) != getattr(DataSpec, name) and format not in formats:
            raise DatasetError(
                f"{name} is for a dataset of the {formats[0]} format, and {root} is read as "
                f"{format}. Remove that setting."
            )


def _unwrap(root: Location, data_version: int) -> Location:
    """Step into the only folder, as unzipping leaves one, and TFDS two; or into the only zip."""
    for _ in range(3):
        entries = visible(root) if root.is_dir() else []
        if len(entries) != 1 or entries[0].name.lower() in SPLIT_WORDS:
            break
        inner = unzipped(root / entries[0].name)
        if not inner.is_dir():
            break
        names = [entry.name for entry in visible(inner)]
        has_table = any(is_table(name, data_version) for name in names)
        is_class = any(map(tree.is_image, names)) and not has_table
        if is_class and entries[0].is_dir():
            break
        root = inner
    return root


def _unreadable(path: object, error: OSError) -> DatasetError:
    return DatasetError(
        f"Cannot open {error.filename or path}: {first_line(error)}. "
        "Check the path, its permissions and the space on its disk."
    )
