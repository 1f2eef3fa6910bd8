"""Images in a folder per class, or with their class in their name; and ImageNet's boxes."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.parallel import progress
from headrace.datasets.sources import tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.files import ID_MARK, FileSource
from headrace.datasets.sources.filters import is_among, matcher
from headrace.datasets.sources.formats import flat_splits, side_tables
from headrace.datasets.sources.formats.folder_notes import Oddities, no_classes
from headrace.datasets.sources.index import Build, Rows, cached_index
from headrace.datasets.sources.naming import class_of, leaf_names, normalised, same_leaves
from headrace.datasets.sources.numbers import readings
from headrace.datasets.sources.splits import SPLITS, UNLABELLED, is_generic, visible
from headrace.datasets.sources.tables.boxes import file_key, read_boxes
from headrace.errors import DatasetError, some_of
from headrace.storage import Location

log = logging.getLogger(__name__)

BOX_FILE = "imagenet_2012_bounding_boxes.csv"
LISTING_THREADS = 8
LISTS_FOLDER = re.compile(
    r"(?i)(.*[-_ ])?(meta|metadata|lists?|splits?|labels|annotations|imagesets)"
)


def find(root: Location, spec: DataSpec) -> Splits:
    if not root.is_dir():
        return {}
    base = root / tree.KAGGLE_IMAGENET if (root / tree.KAGGLE_IMAGENET).is_dir() else root
    tree.require_live_links(base)
    if not tree.subfolders(base) and not spec.label_pattern:
        example = tree.first_image(base)
        if example:
            raise no_classes(base, example)
        return {}
    base = tree.inside_wrappers(base, keep_splits=True) if spec.class_depth == 1 else base
    folders, others = tree.split_folders(base)
    if spec.class_depth == 1 and folders == {"train": base} and not tree.has_class_folders(base):
        holding = tree.image_folders(base)  # such as Dataset/ and Examples/
        classed = [name for name in holding if tree.has_class_folders(base / name)]
        if len(classed) == 1 and all(map(is_generic, holding)):
            folders, others = {"train": base / classed[0]}, sorted({*holding} - {*classed})
    if spec.class_depth == 1:
        folders = {split: tree.inside_wrappers(folder) for split, folder in folders.items()}
    layout = _Layout(root, base, folders, others, spec)
    splits: Splits = {split: functools.partial(layout.open, split) for split in folders}
    if "test" in folders and "train" in folders and not layout.has_labels("test"):
        del splits["test"]
        others.append(folders["test"].name)
        splits[UNLABELLED] = layout.open_unlabelled
    for split in layout.listed_splits():
        splits[split] = functools.partial(layout.open_listed, split)
    return splits


def reads_columns(root: Location, spec: DataSpec) -> bool:
    """Whether the stated columns are those of a flat split's table, beside training classes."""
    if not (spec.image_column or spec.label_column) or spec.split_column or spec.group_column:
        return False
    folders = tree.split_folders(root)[0]
    classed = {s for s, f in folders.items() if tree.has_class_folders(tree.inside_wrappers(f))}
    flat = (folder for split, folder in folders.items() if split not in classed)
    return "train" in classed and any(flat_splits.has_table(root, each, spec) for each in flat)


@dataclass
class _Layout:
    root: Location
    base: Location
    folders: dict[str, Location]
    others: list[str]
    """Folders with images that are in no split."""
    spec: DataSpec

    def has_labels(self, split: str) -> bool:
        folder = self.folders[split]
        if self.spec.label_pattern:
            example = class_of(tree.first_image(folder) or "", self.spec)
            if self._has_numbers:
                return bool(readings(example or ""))
            return example in self._training_index.facts["labels"]
        # Release 0.1 left such a split out, and its runs hold images out as if it were not there.
        is_sought = self.spec.holdout_by != "position"
        return not self._is_flat(split) or (
            is_sought and flat_splits.has_table(self.base, folder, self.spec)
        )

    def open(self, split: str) -> Source:
        folder, spec = self.folders[split], self.spec
        training = self.folders.get("train", folder)
        for each in {folder, training}:
            tree.require_live_links(each)
        has_own = self._is_plain or self._has_numbers or training is folder
        known = None if has_own else self._training_index.facts["labels"]
        index = self._training_index if split == "train" else self._index(split, known)
        source = FileSource("folder", self.root, folder, index)
        source.class_folders = folder.local
        if not len(source):
            raise no_classes(folder, tree.first_image(folder), spec)
        if self.others and split == ("train" if "train" in self.folders else min(self.folders)):
            source.notes += (f"These folders of {self.base} are left out: {some_of(self.others)}.",)
        for note in source.notes:
            log.warning(note)
        return source

    def listed_splits(self) -> list[str]:
        """Those into which lists divide the training folder."""
        if (
            "validation" in self.folders
            or "train" not in self.folders
            or self.spec.data_version < 3
        ):
            return []
        with contextlib.suppress(DatasetError):  # opening it will say what is wrong
            listed = self._training_index.facts["listed"]
            return [split for number, split in enumerate(SPLITS) if str(number) in listed]
        return []

    def open_listed(self, split: str) -> Source:
        if split == "train":
            whole = self.open(split)
        else:
            whole = FileSource("folder", self.root, self.folders["train"], self._training_index)
        own = str(SPLITS.index(split))
        return whole.subset([each == own for each in self._training_index.facts["listed"]])

    @functools.cached_property
    def _training_index(self) -> Any:
        return self._index("train")

    def open_unlabelled(self) -> Source:
        folder = self.folders["test"]

        def scan(build: Build) -> Iterator[Rows]:
            build.facts.update(classes=[""], notes=[])
            names = list(filter(matcher(self.spec.include), tree.walk(folder, build).images))
            yield Rows(names, [0] * len(names))

        index = cached_index(folder, self.spec.include, scan, UNLABELLED)
        if not len(index):
            raise DatasetError(f"There are no images in {folder}. Check the path.")
        return FileSource("folder", folder, folder, index)

    @property
    def _is_plain(self) -> bool:
        return not self.spec.label_pattern and self.spec.class_depth == 1

    @property
    def _has_numbers(self) -> bool:
        """If so, a split may have values that the training split lacks."""
        return self.spec.label_kind == "numbers"

    @functools.cached_property
    def _class_folders(self) -> list[str]:
        training = self.folders.get("train", next(iter(self.folders.values())))
        names = tree.subfolders(training)
        if self.spec.data_version > 2:
            names = [name for name in names if not _holds_lists(training / name)]
        return sorted(set(map(normalised, names)))

    def _is_flat(self, split: str) -> bool:
        names = tree.subfolders(self.folders[split])
        is_wrapped = len(names) == 1 and normalised(names[0]) not in self._class_folders
        wraps = is_wrapped and (is_generic(names[0]) or split == "test")
        wraps = wraps and not (self._has_numbers and readings(names[0]))
        if wraps and split != "train" and self.spec.class_depth != 1 and self.spec.data_version > 1:
            wraps = not tree.has_class_folders(tree.inside_wrappers(self.folders[split] / names[0]))
        return split != "train" and not self.spec.label_pattern and (not names or wraps)

    def _index(self, split: str, known: dict[str, int] | None = None) -> Any:
        """`known` is the training split's label for each class."""
        folder, spec = self.folders[split], self.spec
        if self._is_plain:
            names = self._class_folders
            if self._has_numbers:
                names = sorted(set(map(normalised, tree.subfolders(folder))))
            known = {name: label for label, name in enumerate(names)}
        box_file = flat_splits.find_file(BOX_FILE, [self.root, self.base])
        tables = flat_splits.tables_near(self.base, folder, spec)

        def scan(build: Build) -> Iterator[Rows]:
            build.facts.update(notes=[], listed="")
            others: list[str] = []
            for place in filter(None, (folder, box_file, *tables)):
                build.watch(place)
            if self._is_flat(split):
                build.facts["classes"] = (
                    self._training_index.facts["classes"]
                    if not self._is_plain and "train" in self.folders
                    else self._class_folders
                )
                parts = flat_splits.scan(self.base, folder, spec, build)
            else:
                parts = (self._scan_folders if self._is_plain else self._scan_paths)(
                    split, known, build, others
                )
            boxes, boxed = read_boxes(box_file, spec) if box_file else {}, 0
            is_filtered = split != "train" and (spec.include or spec.exclude_classes)
            filtered = dict.fromkeys(tree.walk(folder, build).images if is_filtered else ())
            build.facts["relatives"] = filtered
            seen = Rows()
            for rows in parts:
                if split == "train" and side_tables.wants_more(len(seen.names), self.folders):
                    seen.names += rows.names
                    seen.labels += rows.labels
                for name in rows.names if filtered else ():
                    filtered.pop(name.partition(ID_MARK)[0], None)
                rows.boxes = [_boxes_of(f"{folder.name}/{name}", boxes) for name in rows.names]
                boxed += sum(map(bool, rows.boxes))
                yield rows
            if box_file and split == "train" and not boxed:
                build.facts["notes"].append(f"{box_file} names none of the images in {folder}.")
            if seen.names:
                side_tables.read(self.root, self.base, self.folders, seen, others, spec, build)

        reading = [spec.label_pattern, spec.class_depth, spec.include, spec.exclude_classes]
        reading += [spec.task, spec.image_column, spec.label_column, spec.encoding]
        reading += [spec.data_version, spec.corrections]
        inputs = [split, known, str(box_file), list(map(str, tables)), reading]
        return cached_index(folder, inputs, scan, ascii(reading))

    def _scan_folders(
        self, split: str, known: Any, build: Build, others: list[str]
    ) -> Iterator[Rows]:
        """Files that are not images are added to `others`."""
        folder, keeps = self.folders[split], matcher(self.spec.include)
        names, route = sorted(tree.subfolders(folder), key=normalised), [folder.real()]
        found = Oddities(folder)
        found.add("loops", tree.loops_in(folder))
        found.add(
            "outside", [e.name for e in visible(folder) if not e.is_dir() and tree.is_image(e.name)]
        )
        build.facts["classes"] = list(known)
        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            listings = pool.map(lambda name: tree.walk(folder / name, build, route), names)
            for name, listing in zip(
                names, progress(listings, len(names), f"Indexing {split}", "class")
            ):
                files = [f"{name}/{file}" for file in listing.images]
                files = (
                    [file for file in files if keeps(f"{folder.name}/{file}")]
                    if self.spec.include
                    else files
                )
                if files or normalised(name) in known or split != "train":
                    found.inspect(name, listing, files, split)
                others += [f"{name}/{file}" for file in listing.others]
                label = self._label(normalised(name), known, folder / name) if files else None
                if label is not None:
                    yield Rows(files, [label] * len(files))
        build.facts["notes"] += found.notes()

    def _scan_paths(
        self, split: str, known: dict[str, int] | None, build: Build, others: list[str]
    ) -> Iterator[Rows]:
        folder, keeps = self.folders[split], matcher(self.spec.include)
        listing, found = tree.walk(folder, build), Oddities(folder)
        others += listing.others
        named = {
            file: class_of(file, self.spec)
            for file in listing.images
            if keeps(f"{folder.name}/{file}")
        }
        present = {*filter(None, named.values())} if known is None else {*known}
        is_leaf = self.spec.class_depth == "leaf" and not self.spec.label_pattern
        titles = leaf_names(present) if is_leaf else {name: name for name in present}
        labels = {name: label for label, name in enumerate(sorted(present, key=titles.__getitem__))}
        found.add(
            "unmatched" if self.spec.label_pattern else "outside",
            [f for f in named if not named[f]],
        )
        found.add("loops", listing.loops)
        found.add("unread", listing.unread)
        build.facts.update(
            classes=[titles[name] for name in labels], labels=labels, notes=found.notes()
        )
        meant = same_leaves({*filter(None, named.values())}, labels) if is_leaf else {}
        own = {
            file: self._label(meant.get(name, name), labels, folder / file)
            for file, name in named.items()
            if name
        }
        kept = [file for file in own if own[file] is not None]
        yield Rows(kept, [own[file] for file in kept])

    def _label(self, name: str, known: dict[str, int], place: Location) -> int | None:
        if name not in known and not is_among(name.rpartition("/")[2], self.spec.exclude_classes):
            raise DatasetError(
                f"{place} is a class that the training split does not have. Rename it, remove it, "
                f"add training images for it, or give '{name}' in exclude_classes."
            )
        return known.get(name)


def _holds_lists(folder: Location) -> bool:
    """Such a folder among the classes is not one of them."""
    is_named = LISTS_FOLDER.fullmatch(folder.name)
    return bool(is_named and visible(folder) and not tree.first_image(folder))


def _boxes_of(relative_path: str, boxes: dict[str, list[list[float]]]) -> list[list[float]]:
    """The table may name an image by any ending of its path."""
    parts = file_key(relative_path).split("/") if boxes else []
    endings = ("/".join(parts[i:]) for i in range(len(parts)))
    return next((boxes[ending] for ending in endings if ending in boxes), [])
