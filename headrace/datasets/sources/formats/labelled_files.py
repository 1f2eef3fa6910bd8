"""Image files whose labels, or whose splits, are in tables or lists."""

from __future__ import annotations

import collections
import functools
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources import tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.files import ID_MARK, FileSource
from headrace.datasets.sources.filters import matcher, nothing_included
from headrace.datasets.sources.formats import folders
from headrace.datasets.sources.groups import group_number, group_numbers
from headrace.datasets.sources.index import Build, Rows, cached_index
from headrace.datasets.sources.numbers import readings
from headrace.datasets.sources.splits import SPLITS, UNLABELLED, split_in
from headrace.datasets.sources.tables import unused
from headrace.datasets.sources.tables.columns import stated_columns
from headrace.datasets.sources.tables.joining import Joined, Tables, tables_among
from headrace.datasets.sources.tables.labels import note_on_look_alikes
from headrace.datasets.sources.tables.lookup import Lookup, split_of
from headrace.datasets.sources.tables.merging import LEFT_OUT, Annotations, merge
from headrace.datasets.sources.tables.reading import is_table
from headrace.datasets.sources.tables.table import NUMBER
from headrace.errors import DatasetError, some_of
from headrace.storage import Location, is_url, locate

log = logging.getLogger(__name__)

SETTINGS = (
    *("task", "include", "encoding", "data_version", "label_separator", "uncertain"),
    *("image_column", "label_column", "split_column", "group_column", "corrections"),
)


def find(root: Location, spec: DataSpec) -> Splits:
    table = root if root.is_file() and is_table(root.name) else _stated_table(root, spec)
    is_asked = bool(table or stated_columns(spec)) or spec.data == "table"
    if not is_asked and (not root.is_dir() or _has_class_folders(root, spec)):
        return {}
    # A list may lie in a folder of its own, such as meta/, beside the images' folder.
    bases = [root.parent, root.parent.parent] if table is root else [root] if root.is_dir() else []
    for base in bases:
        if base is bases[0] or not tree.first_image(bases[0]):
            inputs = [str(table), *(getattr(spec, name) for name in SETTINGS)]
            index = cached_index(
                base, inputs, functools.partial(_scan, base, table, spec), f"{spec.task} {table}"
            )
            if (
                not table
                and "train" not in index.facts["splits"]
                and folders.reads_columns(root, spec)
            ):
                return folders.find(root, spec)
            if index.facts["splits"]:
                whole = FileSource("table", base, base, index)
                return {
                    s: functools.partial(_part, whole, index.facts, s)
                    for s in index.facts["splits"]
                }
    if table:
        raise DatasetError(
            f"No column of {table} names an image in {root.parent if table is root else root}. "
            "Give the images' folder as the path and the table as labels, and check image_column."
        )
    return {}


def _stated_table(root: Location, spec: DataSpec) -> Location | None:
    if not spec.labels:
        return None
    is_own = is_url(spec.labels) or os.path.isfile(spec.labels)
    table = locate(spec.labels, spec) if is_own else root / spec.labels
    if not table.is_file():
        raise DatasetError(f"labels is {table}, and there is no such file. Check the path.")
    return table


def _has_class_folders(root: Location, spec: DataSpec) -> bool:
    """These outrank any table, unless a setting asks for one. Regression needs numbered ones."""
    if spec.label_pattern or spec.class_depth != 1 or (root / tree.KAGGLE_IMAGENET).is_dir():
        return True
    training = [root / name for name in tree.subfolders(root) if split_in(name) == "train"]
    return any(
        tree.has_class_folders(each)
        and (spec.label_kind != "numbers" or any(map(readings, tree.subfolders(each))))
        for each in [*training, *map(tree.inside_wrappers, training), root]
        if each is not root or not _has_splits(root)
    )


def _has_splits(root: Location) -> bool:
    names = tree.subfolders(root)
    return len(names) < 6 and {"train"} < {split_in(name) for name in names} - {None}


def _part(whole: Source, facts: dict[str, Any], split: str) -> Source:
    part = whole.subset(range(*facts["splits"][split]))
    if split == next(iter(facts["splits"])):
        log.info(facts["reading"])
        for note in (*facts["guesses"], *part.notes):
            log.warning(note)
    return part


def _scan(root: Location, table: Location | None, spec: DataSpec, build: Build) -> Iterator[Rows]:
    listing = tree.walk(root, build)
    files = list(filter(matcher(spec.include), listing.images))
    if listing.images and not files:
        raise nothing_included(root, spec.include)
    nearby = [root / name for name in tables_among(listing.others, spec)]
    for place in filter(None, [table, *nearby]):
        build.watch(place)
    reader = Tables(root, files, spec, nearby)
    tables, labelled = _joined(reader, table, nearby, spec)
    found, lookup = merge(tables, labelled, files), reader.lookup
    build.facts.update(splits={}, classes=[""], notes=found.notes, task=spec.task)
    if not found.labels and not table and not tree.has_class_folders(tree.inside_wrappers(root)):
        for error in reader.unread.values():
            raise error
    only_held_out = found.splits and "train" not in found.splits.values()
    if only_held_out and not (labelled or table) and spec.data_version > 2:
        return  # the folders give the classes, and the rest of the images are for training
    if not found.labels and not (table and found.ids):
        return
    classes = _classes(reader, labelled, found, [each.file for each in tables])
    parts: dict[str, list[int]] = collections.defaultdict(list)
    for file in sorted(found.labels):
        parts[found.splits.get(file) or (not table and lookup.split(file)) or "train"].append(file)
    parts[UNLABELLED] = _unlabelled(found, lookup)
    found.notes += [*reader.notes, *note_on_look_alikes(classes)]
    used = {*found.used, *reader.class_lists, *filter(None, [table])}
    found.notes += unused.notes(reader, root, listing.others, used, spec)
    _note_files_without_rows(found, files, parts[UNLABELLED])
    cells = (cell for each in tables for cell in each.cells(each.columns.group) if cell)
    spellings = group_numbers(cells, spec.data_version)
    groups = {file: spellings[cell] for file, cell in found.groups.items()}
    _note_groups(found, spellings, groups, parts)
    names = some_of(
        each.file.name + (f" (column {each.labels.column})" if each.labels else "")
        for each in labelled or tables
    )
    build.facts.update(
        classes=list(classes.values()) or [""],
        reading=f"The {'labels' if labelled else 'images'} of {root} are those in {names}.",
        guesses=[] if spec.encoding else _guessed_encodings(labelled, classes.values()),
        relatives=_relatives(tables, files, listing.images, spellings, parts),
    )
    numbers, start = {label: number for number, label in enumerate(classes)}, 0
    for split in (name for name in (*SPLITS, UNLABELLED) if parts[name]):
        members = parts[split]
        rows = Rows(
            [files[f] + ID_MARK + (found.ids.get(f) or _id_like(files[f], found)) for f in members]
        )
        if found.targets:
            rows.labels, blank = [0] * len(members), [0.0] * len(classes)
            rows.targets = [value for file in members for value in found.labels.get(file, blank)]
        else:
            own = [[numbers[label] for label in found.labels.get(file, ())] for file in members]
            rows.labels = own if found.multi_label else [each[0] if each else 0 for each in own]
        if spec.group_column:
            rows.groups = [groups.get(f) or group_number(files[f]) for f in members]
        yield rows
        build.facts["splits"][split] = start, start + len(members)
        start += len(members)


def _joined(
    reader: Tables, table: Location | None, nearby: Sequence[Location], spec: DataSpec
) -> tuple[list[Joined], list[Joined]]:
    """The tables that name images or their folders, and those of them whose labels count."""
    candidates = [table] if table else nearby
    tables = list(reader.join(candidates, bool(table)))
    labelled = reader.with_labels(tables)
    if not labelled and (table or spec.label_column or spec.data == "table"):
        joined = {each.file for each in tables}
        by_folder = list(reader.join_by_folder([f for f in candidates if f not in joined]))
        tables, labelled = [*tables, *by_folder], reader.with_labels(by_folder)
    if labelled and not any(each.has_splits for each in tables):
        joined = {each.file for each in tables}
        lists = reader.split_lists([file for file in nearby if file not in joined])
        # Another version of the table that the user chose has all of its columns.
        own = set(labelled[0].columns.table.names or ()) if table else set()
        tables += [each for each in lists if not own or own - {*(each.columns.table.names or ())}]
    for each in (each for each in tables if each.file == table):
        each.split = None  # on its own, val.csv is a whole dataset
    return tables, labelled


def _relatives(
    tables: Sequence[Joined],
    files: Sequence[str],
    images: Sequence[str],
    spellings: Mapping[str, int],
    parts: Mapping[str, Sequence[int]],
) -> dict[str, int | None]:
    """See `FileSource.relatives`. `files` are those of `images` that `include` keeps."""
    samples = {files[file] for split in SPLITS for file in parts[split]}
    rest, scored = Lookup([n for n in images if n not in samples]), {*filter(parts.get, SPLITS[1:])}
    found: dict[str, int | None] = {n: None for n in rest.files if split_of(n) in scored}
    for each in tables if rest.files else ():
        ids, groups = each.cells(each.columns.image), each.cells(each.columns.group)
        for row, file in enumerate(each.files):
            is_scored = (each.columns.splits[row] if each.columns.splits else each.split) in scored
            group = spellings.get(groups[row]) if groups and not is_scored else None
            if (is_scored or group) and (file is None or files[file] not in samples):
                for other in rest.candidates(ids[row] if file is None else files[file]):
                    found.setdefault(rest.files[other], group)
    return found


def _note_groups(
    found: Annotations,
    spellings: Mapping[str, int],
    groups: Mapping[int, int],
    parts: Mapping[str, Sequence[int]],
) -> None:
    names = {number: cell for cell, number in reversed(list(spellings.items()))}
    alike = [f"{cell!r} as {names[n]!r}" for cell, n in spellings.items() if names[n] != cell]
    found.count(alike, "group|groups is|are spelt much like another, and read as that one")
    trained = {groups.get(file) for file in parts["train"]}
    scored = {groups.get(file) for split in SPLITS[1:] for file in parts[split]}
    shared = sorted(names[number] for number in filter(None, trained & scored))
    found.count(shared, "group|groups is|are in both the training split and another")


def _guessed_encodings(tables: Sequence[Joined], classes: Collection[str]) -> list[str]:
    """Most bytes mean something in Windows-1252, so only the user can tell that it was meant."""
    examples = some_of([repr(name) for name in classes if not name.isascii()], 3)
    return [
        f"{each.file} is not valid UTF-8, so it is read as Windows-1252, with labels such as "
        f"{examples}. If those are garbled, give its encoding, as in --encoding cp932; "
        "--encoding utf-8 finds a bad byte."
        for each in tables
        if each.columns.table.encoding == "cp1252" and not all(map(str.isascii, classes))
    ]


def _classes(
    reader: Tables, labelled: Sequence[Joined], found: Annotations, used: Collection[Location]
) -> dict[str, str]:
    """Each label's name, in the order of the classes."""
    if found.targets:
        return {f"{n}": name for n, name in enumerate(found.targets)}
    present = {label for each in set(found.labels.values()) for label in each}
    columns = [name for each in labelled if each.labels for name in each.labels.classes]
    if columns:
        is_numbered = all(map(str.isdecimal, columns)) and reader.is_current
        names = reader.class_names(columns, used) if is_numbered else {}
        return {name: names.get(name, name) for name in (*columns, *sorted(present))}
    if not present or not all(map(NUMBER.fullmatch, present)):
        return {label: label for label in sorted(present)}
    names = reader.class_names(present, used)
    return {
        n: names.get(n, n) for n in sorted(present, key=lambda n: (float(n.replace(",", ".")), n))
    }


def _unlabelled(found: Annotations, lookup: Lookup) -> list[int]:
    """Those that a table lists, in its order; or else those in a folder such as test/."""
    listed = [
        f
        for f in found.ids
        if f not in found.labels and (found.splits.get(f) == "test" or not found.labels)
    ]
    return listed or [
        f for f in range(len(lookup.files)) if lookup.split(f) == "test" and f not in found.ids
    ]


def _id_like(path: str, found: Annotations) -> str:
    """For a file with no row: its name, written as the table writes the others'."""
    example = next(iter(found.ids.values()))
    name = path if "/" in example else path.rpartition("/")[2]
    return name if tree.is_image(example) else name.rpartition(".")[0]


def _note_files_without_rows(
    found: Annotations, files: Sequence[str], unlabelled: Collection[int]
) -> None:
    """Only in folders that the tables draw on: others hold logos, masks or another split."""

    def top(file: int) -> str:
        return files[file].partition("/")[0] if "/" in files[file] else "."

    used, known = set(map(top, found.ids)), {*found.ids, *unlabelled}
    rest = [file for file in range(len(files)) if file not in known]
    inside = [files[file] for file in rest if top(file) in used]
    found.count(inside, f"file|files has|have no row, {LEFT_OUT}")
    outside = ["the top folder" if f == "." else f for f in sorted(set(map(top, rest)) - used)]
    if outside:
        found.notes.append(f"No row names the images in {some_of(outside)}, so they are left out.")
