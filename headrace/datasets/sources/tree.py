"""Reading a tree of folders: which are splits, which are classes, and which files are images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.datasets.decode.pillow import EXTENSIONS
from headrace.datasets.sources.index import Build
from headrace.datasets.sources.splits import (
    SPLIT_WORDS,
    is_generic,
    is_split_name,
    split_in,
    visible,
)
from headrace.errors import DatasetError, some_of
from headrace.storage import Location

KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
COMPANION_EXTENSIONS = frozenset(
    {"txt", "md", "json", "xml", "csv", "tsv", "yaml", "yml", "html", "log", "cls", "md5", "py"}
    | {"ini", "db", "url", "xmp", "aae", "npy", "npz", "mat", "pkl", "pt", "pth", "cache", "jsonl"}
    | {"xlsx", "xlsm", "ndjson", "tab", "lst"}
)
"""Files that people keep beside images. Any other file may be an image that would be missed."""


@dataclass
class Listing:
    """What lies below a folder, as paths from it."""

    images: list[str] = field(default_factory=list)
    """In torchvision's order: a folder's own files, then each of its subfolders."""
    others: list[str] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)
    """Links back to a folder above them."""

    @property
    def unread(self) -> list[str]:
        return [name for name in self.others if _may_be_missed(name)]


def is_image(name: str) -> bool:
    return _extension(name) in EXTENSIONS


def subfolders(folder: Location) -> list[str]:
    """But for links back to this folder or to one above it."""
    entries = (entry for entry in visible(folder) if entry.is_dir())
    return [
        e.name
        for e in entries
        if not (e.is_symlink() and _is_above(folder / e.name, [folder.real()]))
    ]


def loops_in(folder: Location) -> list[str]:
    return sorted(
        {entry.name for entry in visible(folder) if entry.is_dir()} - {*subfolders(folder)}
    )


def image_folders(folder: Location) -> list[str]:
    return [name for name in subfolders(folder) if first_image(folder / name)]


def first_image(folder: Location, depth: int = 5) -> str | None:
    entries = visible(folder) if depth and folder.is_readable() else []
    own = next(
        (entry.name for entry in entries if is_image(entry.name) and not entry.is_dir()), None
    )
    deeper = (first_image(folder / entry.name, depth - 1) for entry in entries if entry.is_dir())
    return own or next(filter(None, deeper), None)


def has_class_folders(folder: Location) -> bool:
    """Whether two or more of its folders hold images, under names that could be classes."""
    named = (
        name for name in subfolders(folder) if not is_generic(name) and first_image(folder / name)
    )
    return next(named, None) is not None and next(named, None) is not None


def inside_wrappers(folder: Location, keep_splits: bool = False) -> Location:
    """Past folders such as images/ or train/train/, which alone hold images and name no class."""
    while True:
        holding = (name for name in subfolders(folder) if first_image(folder / name))
        only = next(holding, None)
        if only is None or next(holding, None) or (keep_splits and only.lower() in SPLIT_WORDS):
            return folder
        if not (is_generic(only) or only == folder.name) or len(subfolders(folder / only)) < 2:
            return folder
        folder = folder / only


def split_folders(base: Location) -> tuple[dict[str, Location], list[str]]:
    """Each split's folder, and the names of other folders with images. If `base` holds the
    classes themselves, it is the training split, even where one of them is called `train`."""
    names = subfolders(base)
    exact = [name for name in names if name.lower() in SPLIT_WORDS]
    loose = [name for name in names if split_in(name) not in {None, *map(split_in, exact)}]
    # As in test1 beside train, or in imagenet21k_train.
    labelled = [*exact, *filter(is_split_name, loose)] if exact else loose
    if not any(subfolders(base / name) for name in labelled):
        rest = (name for name in names if not is_generic(name) and first_image(base / name))
        if not labelled or next(rest, None):
            return {"train": base}, []
    elif len(labelled) < len(names) and not (exact or len(names) < 6):
        return {"train": base}, []
    others = [name for name in names if name not in labelled and first_image(base / name)]
    if len(labelled) == 1 and not all(map(is_generic, others)):
        if not exact:
            return {"train": base}, []
        raise DatasetError(
            f"{base / exact[0]} could be a split or a class, since there are also images in "
            f"{some_of(others, 3)}. If it is a split, give its own path. If it is a class, move "
            "all the classes into a new folder called train."
        )
    found: dict[str, Location] = {}
    for name in sorted(labelled, key=len, reverse=True):
        chosen = found.setdefault(split_in(name) or "", base / name)
        if chosen.real() != (base / name).real():
            raise DatasetError(
                f"{base} has both {chosen.name}/ and {name}/, and only one can be the "
                f"{split_in(name)} split. Rename or merge one of them."
            )
    return found, others


def require_live_links(folder: Location) -> None:
    """A class or a split on a disk that is not mounted would otherwise just not be there."""
    for entry in visible(folder):
        place = folder / entry.name if entry.is_symlink() else None
        if place and _may_be_missed(entry.name) and not place.exists():
            raise DatasetError(
                f"{place} is a link to {os.readlink(place.key)}, which does not exist. "
                "Mount or restore that, or remove the link."
            )


def walk(folder: Location, build: Build, above: Sequence[str] = ()) -> Listing:
    """`above` are the real paths of folders by which this one was reached."""
    listing = Listing()

    def enter(place: Location, prefix: str, route: list[str]) -> None:
        build.watch(place)
        inner = []
        for entry in visible(place):
            if entry.is_dir():
                inner.append(entry)
            else:
                (listing.images if is_image(entry.name) else listing.others).append(
                    prefix + entry.name
                )
                if entry.is_symlink() and _may_be_missed(entry.name):  # it may yet be mounted
                    build.watch(place / entry.name)
        for entry in inner:
            below = place / entry.name
            if entry.is_symlink() and _is_above(below, route):
                listing.loops.append(prefix + entry.name)
            else:
                enter(below, f"{prefix}{entry.name}/", [*route, below.real()])

    enter(folder, "", [*above, folder.real()])
    return listing


def _is_above(link: Location, route: Sequence[str]) -> bool:
    target = link.real().rstrip("/") + "/"
    return any(f"{each}/".startswith(target) for each in route)


def _may_be_missed(name: str) -> bool:
    return not is_image(name) and _extension(name) not in COMPANION_EXTENSIONS


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""
