"""Tables beside class folders. Their splits are used; other labels, and the rest, are mentioned."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources import tree
from headrace.datasets.sources.index import Build, Rows
from headrace.datasets.sources.numbers import readings
from headrace.datasets.sources.splits import SPLITS, split_in, visible
from headrace.datasets.sources.tables import unused
from headrace.datasets.sources.tables.joining import Joined, Tables, tables_among
from headrace.datasets.sources.tables.merging import LEFT_OUT, Annotations, add_splits, merge
from headrace.errors import DatasetError, some_of
from headrace.storage import Location

log = logging.getLogger(__name__)

MOST_COMPARED = 50_000
LARGEST_COMPARED_BYTES = 20_000_000
MOST_RIVALS_NAMED = 3


def wants_more(count: int, splits: Collection[str]) -> bool:
    """Of the training images. All are needed only if lists may divide them."""
    return count < MOST_COMPARED or "validation" not in splits


def read(
    root: Location,
    base: Location,
    folders: Mapping[str, Location],
    images: Rows,
    inside: Sequence[str],
    spec: DataSpec,
    build: Build,
) -> None:
    """Add to the facts: `notes`, and `listed`, a character for each image if lists divide them.

    `inside` are the training folder's other files.
    """
    folder, notes = folders["train"], build.facts["notes"]
    prefix = str(folder)[len(str(root)) :].strip("/") + "/" if folder != root else ""
    beside = _files_beside(root, base, folders, build)
    names = list(dict.fromkeys([*beside, *(prefix + name for name in inside)]))
    names = _without_other_splits(root, folders, names, spec, build)
    tables = [root / name for name in tables_among(names, spec) if (root / name).is_file()]
    tables.sort(key=lambda table: (table.name.lower().endswith(".txt"), table.key.count("/")))
    tables = tables[: unused.MOST_TRIED]
    for table in tables:
        build.watch(table)
    plain = DataSpec(task=spec.task, encoding=spec.encoding, data_version=spec.data_version)
    reader = Tables(root, [prefix + name for name in images.names if names], plain, tables)
    lists = [] if "validation" in folders else reader.split_lists(tables)
    build.facts["listed"] = _listed(lists, reader.lookup.files, folders, notes)
    used = {each.file for each in lists if build.facts["listed"]}
    classes, rivals = [build.facts["classes"][label] for label in images.labels], []
    for table in (table for table in tables if table.size() < LARGEST_COMPARED_BYTES):
        joined, agrees = _compared(reader, table, classes)
        if agrees is False:
            rivals.append(_note_on_rival(folder, table, joined))
        is_in_a_class = folder in table.parent.parents and tree.first_image(table.parent)
        if agrees is False or is_in_a_class or _adds_nothing(joined, agrees, len(classes)):
            used.add(table)
    notes += list(dict.fromkeys(rivals))[:MOST_RIVALS_NAMED]
    for table in used:
        reader.unread.pop(table, None)
    names = [name for name in names if name in beside or root / name in tables]
    notes += unused.notes(reader, root, names, used, spec)


def _files_beside(
    root: Location, base: Location, folders: Mapping[str, Location], build: Build
) -> dict[str, None]:
    """Those that are no images: in the training folder and above it, and in folders of no split."""
    folder = folders["train"]
    above = {place for each in folders.values() for place in (each, *each.parents)}
    found = []
    # A new list may divide the images. With a validation folder, it is not worth a new index.
    watch = (lambda _: None) if "validation" in folders else build.watch
    for place in dict.fromkeys([root, base, folder]):
        watch(place)
        prefix = str(place)[len(str(root)) :].strip("/") + "/" if place != root else ""
        found += [prefix + entry.name for entry in visible(place) if not entry.is_dir()]
    for name in tree.subfolders(root) if root != folder else ():
        if root / name not in above and (root / name).is_readable():
            with contextlib.suppress(OSError):  # the dataset does not need this folder
                others = tree.walk(root / name, Build(build.home)).others
                watch(root / name)
                found += [f"{name}/{other}" for other in others]
    return dict.fromkeys(name for name in found if not tree.is_image(name))


def _without_other_splits(
    root: Location, folders: Mapping[str, Location], names: list[str], spec: DataSpec, build: Build
) -> list[str]:
    """val.csv is about val/, even if train/ has such images, unless it names none there."""
    for split in {*folders} - {"train"}:
        own = [name for name in names if split_in(name) == split]
        if tables := tables_among(own, spec)[: unused.MOST_TRIED]:
            for name in tables:
                build.watch(root / name)
            files = tree.walk(folders[split], Build(build.home)).images
            reader = Tables(root, files, spec, []).without_settings()
            own = list({*own} - {name for name in tables if not reader.mentions(root / name)})
        names = [name for name in names if name not in own]
    return names


def _listed(
    lists: Sequence[Joined], files: Sequence[str], own_folders: Collection[str], notes: list[str]
) -> str:
    """Each image's place in SPLITS, or a dash. Where no list is for training, the rest are."""
    found = Annotations()
    add_splits(found, lists, files)
    splits = {f: s for f, s in found.splits.items() if s == "train" or s not in own_folders}
    named = {file for each in lists for file in each.files} - found.splits.keys()
    rest = None if "train" in splits.values() else "train"
    own = [splits.get(file, "train" if file in named else rest) for file in range(len(files))]
    if "train" not in own or {*own} <= {"train", None}:
        return ""
    notes += [*found.notes, *filter(None, (each.columns.note for each in lists))]
    found.notes = notes
    unlisted = list(itertools.compress(files, (not split for split in own)))
    found.count(unlisted, f"image|images is|are in no split's list, {LEFT_OUT}")
    log.info(f"The splits are those in {some_of(each.file.name for each in lists)}.")
    return "".join(str(SPLITS.index(split)) if split else "-" for split in own)


def _compared(
    reader: Tables, table: Location, classes: Sequence[str]
) -> tuple[list[Joined], bool | None]:
    """Whether the table groups the images as their `classes` do. None if it does not say."""

    def agree(pairs: set[tuple[str, Any]]) -> bool:
        return len(pairs) == min(len({each[side] for each in pairs}) for side in (0, 1))

    joined: list[Joined] = []
    try:
        joined = list(reader.join([table]))
        by_folder = [] if joined else list(reader.join_by_folder([table]))
        joined += by_folder
        labelled = reader.with_labels(joined)
        found = merge(labelled, labelled, reader.lookup.files)
    except DatasetError:  # with --labels, the user hears what is amiss
        if not joined or not joined[0].columns.table.names:  # such as a list of boxes
            return joined, None
        return joined, any(
            len({*cells}) > 1
            and agree({(classes[f], c) for f, c in zip(each.files, cells) if f is not None})
            for each in joined
            for n, cells in enumerate(each.columns.table.columns)
            if n != each.columns.image
        )
    if not found.labels:
        return joined, None
    pairs = {(classes[file], own) for file, own in found.labels.items()}
    if found.targets:
        return joined, all(own[0] in readings(name).values() for name, own in pairs)
    if by_folder and len({own for _, own in pairs}) > 0.9 * len(pairs):
        return joined, None  # other names for the same classes, of which a few may coincide
    return joined, agree(pairs)


def _adds_nothing(joined: Sequence[Joined], agrees: bool | None, count: int) -> bool:
    """It gives the folders' own classes, or only lists all `count` images."""
    return any(
        (agrees and not each.columns.splits)
        or (len(each.found) == count and len(each.columns.table.columns) == 1)
        for each in joined
    )


def _note_on_rival(folder: Location, table: Location, joined: Sequence[Joined]) -> str:
    """A table of one split is not the whole dataset."""
    columns = [f" in column {each.labels.column}" for each in joined if each.labels]
    flag = "--data table" if any(each.split for each in joined) else f"--labels {table}"
    return (
        f"The classes are the folders of {folder}, but {table.name} groups those images "
        f"otherwise{''.join(columns)}. If it holds the labels, give {flag}."
    )
