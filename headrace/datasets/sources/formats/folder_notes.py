"""What to tell the user about class folders: what was left out, or why none were found."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources import tree
from headrace.datasets.sources.files import UNREAD_NOTE
from headrace.datasets.sources.filters import nothing_included
from headrace.datasets.sources.index import Build
from headrace.datasets.sources.naming import pattern_for
from headrace.datasets.sources.splits import SPLIT_WORDS, is_generic
from headrace.datasets.sources.tables import unused
from headrace.datasets.sources.tables.joining import Tables
from headrace.datasets.sources.unsupported import unsupported
from headrace.errors import DatasetError, some_of
from headrace.storage import Location


class Oddities:
    NOTES = (
        ("outside", "Images outside any class folder are left out"),
        ("unmatched", "Images whose names label_pattern does not match are left out"),
        ("unread", UNREAD_NOTE),
        ("loops", "Links back to a folder above them are not followed"),
        ("empty", "These classes have no images"),
        ("divided", "Each of these is read as one class, though it holds splits of its own"),
        (
            "nested",
            "Each of these is read as one class, though its images are in several folders. If "
            "those are the classes, set class_depth to leaf or to 2",
        ),
    )

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._found: dict[str, list[str]] = {kind: [] for kind, _ in self.NOTES}

    def add(self, kind: str, names: Sequence[str]) -> None:
        self._found[kind] += [str(self._folder / name) for name in names]

    def inspect(self, name: str, listing: tree.Listing, files: Sequence[str], split: str) -> None:
        """Of one class's folder."""
        self.add("unread", [f"{name}/{file}" for file in listing.unread])
        self.add("loops", [f"{name}/{link}" for link in listing.loops])
        inner = {file.split("/", 2)[1] for file in files if file.count("/") > 1}
        splits = {SPLIT_WORDS.get(each.lower()) for each in inner} - {None}
        if "train" in splits and len(splits) > 1:
            self.add("divided", [name])
        elif split == "train" and sum(not is_generic(each) for each in inner) > 1:
            self.add("nested", [name])
        elif split == "train" and not files:
            self.add("empty", [name])

    def notes(self) -> list[str]:
        return [
            f"{note}: {some_of(self._found[kind], 3)}."
            for kind, note in self.NOTES
            if self._found[kind]
        ]


def no_classes(folder: Location, example: str | None, spec: DataSpec | None = None) -> DatasetError:
    if spec and spec.include and example:
        return nothing_included(folder, spec.include)
    if spec and spec.label_pattern and example:
        return DatasetError(
            f"label_pattern matches no name in {folder}, such as {example}. Change it."
        )
    if spec and spec.class_depth not in (1, "leaf") and tree.subfolders(folder):
        return DatasetError(
            f"No image of {folder} is {spec.class_depth} folders deep. Lower class_depth."
        )
    listing = tree.walk(folder, Build(Path()))
    if not listing.images and (unread := unsupported(listing.others)):
        return DatasetError(f"{folder} has {unread}")
    pattern = pattern_for([name.rpartition("/")[2] for name in listing.images])
    advice = [
        f"{folder} holds no class folders with images in them. Put each class's images in a "
        f"folder of its own, as in {folder / 'cats' / '1.jpg'}."
    ]
    if example:
        given = f", as in --label-pattern '{pattern}'" if pattern else ""
        advice += [
            f"If the images have no labels yet, `headrace suggest {shlex.quote(str(folder))}` "
            "picks the ones to label first.",
            f"If a name such as {example} holds the class, set label_pattern{given}. If a table "
            "does, give it as labels, and for measurements --task regression.",
        ]
        reader = Tables(folder, listing.images, spec or DataSpec(), [])
        advice += unused.notes(reader, folder, listing.others, (), spec or DataSpec())
    return DatasetError(" ".join(advice))
