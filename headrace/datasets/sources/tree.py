"""Reading a tree of folders: which are splits, which are classes, and which files are images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.datasets.sources.index import Build
from headrace.datasets.sources.splits import SPLIT_WORDS, split_in, visible
from headrace.errors import DatasetError, some_of

COMPANION_EXTENSIONS = frozenset(
    {"txt", "md", "json", "xml", "csv", "tsv", "yaml", "yml", "html", "log", "cls", "md5", "py"}
    | {"ini", "db", "url", "xmp", "aae", "npy", "npz", "mat", "pkl", "pt", "pth", "cache"}
)
"""Files that people keep beside images. Any other file may be an image that would be missed."""


def is_image(name: str) -> bool:
    return _extension(name) in EXTENSIONS


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in visible(folder) if entry.is_dir()]


def split_folders(base: Path) -> tuple[dict[str, Path], list[str]]:
    """Each split's folder, and the names of other folders with images. If `base` holds the
    classes themselves, it is the training split, even where one of them is called `train`."""
    names = subfolders(base)
    exact = [name for name in names if name.lower() in SPLIT_WORDS]
    labelled = exact or [name for name in names if split_in(name)]  # as in imagenet21k_train
    has_classes = any(subfolders(base / name) for name in labelled)
    if len(labelled) < len(names) and not (has_classes and (exact or len(names) < 6)):
        return {"train": base}, []
    others = [name for name in names if name not in labelled and _holds_images(base / name)]
    if others and len(labelled) == 1:
        if not exact:
            return {"train": base}, []
        raise DatasetError(
            f"{base / exact[0]} could be a split or a class, since there are also images in "
            f"{some_of(others, 3)}. If it is a split, give its own path. If it is a class, move "
            "all the classes into a new folder called train."
        )
    found: dict[str, Path] = {}
    for name in sorted(labelled, key=len, reverse=True):
        chosen = found.setdefault(split_in(name) or "", base / name)
        if not chosen.samefile(base / name):
            raise DatasetError(
                f"{base} has both {chosen.name}/ and {name}/, and only one can be the "
                f"{split_in(name)} split. Rename or merge one of them."
            )
    if "test" in found and not subfolders(found["test"]):
        others.append(found.pop("test").name)  # it has no labels
    return found, others


def require_live_links(folder: Path) -> None:
    """A class or a split on a disk that is not mounted would otherwise just not be there."""
    for entry in visible(folder):
        if _may_be_missed(entry.name) and entry.is_symlink() and not os.path.exists(entry.path):
            raise DatasetError(
                f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist. "
                "Mount or restore that, or remove the link."
            )


def walk(folder: str, unread: list[str], build: Build, above: Sequence[str] = ()) -> list[str]:
    """Images in torchvision's order: a folder's own files, then each of its subfolders."""
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return []
    build.watch(folder)
    files, deeper = [], []
    for entry in visible(folder):
        if entry.is_dir():
            deeper += walk(entry.path, unread, build, [*above, real])
        elif is_image(entry.name):
            files.append(entry.path)
        elif _may_be_missed(entry.name):
            unread.append(entry.path)
            if entry.is_symlink():  # its folder may yet be mounted
                build.watch(entry.path)
    return files + deeper


def _holds_images(folder: Path, depth: int = 4) -> bool:
    entries = visible(folder) if depth and os.access(folder, os.R_OK) else []
    return any(
        _holds_images(Path(entry.path), depth - 1) if entry.is_dir() else is_image(entry.name)
        for entry in entries
    )


def _may_be_missed(name: str) -> bool:
    return not is_image(name) and _extension(name) not in COMPANION_EXTENSIONS


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""
