"""What several tables say of each image: its labels, its split and its group."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.datasets.sources.splits import SPLITS, is_generic
from headrace.datasets.sources.tables.joining import TEMPLATE, Joined
from headrace.datasets.sources.tables.labels import read_targets, usual_spellings
from headrace.datasets.sources.tables.lookup import split_of
from headrace.errors import DatasetError, some_of
from headrace.storage import Location

LEFT_OUT = "and is|are left out"
SEVERAL_ROWS_SHARE = 0.05
"""If more images than this have rows that differ, that is how the table gives several labels."""


@dataclass
class Annotations:
    """What the tables say of each file, by its number."""

    labels: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    """Classes, or numbers where there are `targets`."""
    targets: Sequence[str] = ()
    ids: dict[int, str] = field(default_factory=dict)
    splits: dict[int, str] = field(default_factory=dict)
    groups: dict[int, str] = field(default_factory=dict)
    multi_label: bool = False
    notes: list[str] = field(default_factory=list)
    used: Sequence[Location] = ()

    def count(self, items: Sequence[str], what: str) -> None:
        """Note them, if there are any. `what` gives words as singular|plural."""
        words = " ".join(each.split("|")[-(len(items) != 1)] for each in what.split(" "))
        if items:
            self.notes.append(f"{len(items):,} {words}: {some_of(items, 3)}.")


def merge(
    tables: Sequence[Joined], labelled: Sequence[Joined], files: Sequence[str]
) -> Annotations:
    """With no `labelled` table, the lists label each image by its folder."""
    found = Annotations()
    lists = [t for t in tables if not t.labels and (t.has_splits or t.has_groups or not labelled)]
    whole = (t for t in lists if t.has_splits or t.has_groups or len(t.columns.table.columns) == 1)
    found.used = [each.file for each in [*whole, *labelled]]
    for each in [*lists, *labelled]:
        found.notes += filter(None, [each.columns.note])
        ids, groups = each.cells(each.columns.image), each.cells(each.columns.group)
        missing = [cell for cell, file in zip(ids, each.files) if file is None]
        found.count(missing, f"row|rows of {each.file.name} has|have no file, {LEFT_OUT}")
        found.ids.update((file, cell) for file, cell in zip(each.files, ids) if file is not None)
        found.groups.update((f, g) for f, g in zip(each.files, groups) if f is not None and g)
    add_splits(found, [*labelled, *lists], files)
    if labelled and labelled[0].labels and labelled[0].labels.titles:
        found.targets = labelled[0].labels.classes
        _add_targets(found, labelled, files)
    else:
        _add_labels(found, labelled, files)
    if not labelled:
        listed = (f for each in lists if not TEMPLATE.search(each.file.name) for f in each.files)
        folders = {f: f"/{files[f]}".split("/")[-2] for f in listed if f is not None}
        found.labels = {f: (name,) for f, name in folders.items() if name and not is_generic(name)}
        if len({*found.labels.values()}) < 2:
            found.labels = {}
    return found


def add_splits(found: Annotations, tables: Sequence[Joined], files: Sequence[str]) -> None:
    """An image that is listed twice, as in trainval.txt and val.txt, is not trained on."""
    twice = set()
    for each in tables:
        for file, split in zip(each.files, each.columns.splits or itertools.repeat(each.split)):
            if file is not None and split and found.splits.setdefault(file, split) != split:
                found.splits[file] = max(split, found.splits[file], key=SPLITS.index)
                twice.add(files[file])
    found.count(sorted(twice), "image|images is|are listed in two splits, and kept in the later")


def _add_targets(found: Annotations, labelled: Sequence[Joined], files: Sequence[str]) -> None:
    places: dict[int, str] = {}
    for each in labelled:
        assert each.labels
        table, cells = each.columns.table, each.labels.rows
        named = {row: file for row, file in enumerate(each.files) if file is not None}
        tests = [
            r for r, f in named.items() if (found.splits.get(f) or split_of(files[f])) == "test"
        ]
        unlabelled = set() if any(any(cells[row]) for row in tests) else set(tests)
        rows = [row for row in named if row not in unlabelled]
        for row, values in zip(rows, read_targets(table, each.labels, rows)):
            file, place = named[row], f"row {table.lines[row]} of {table.file}"
            if found.labels.setdefault(file, values) != values:
                raise DatasetError(
                    f"{files[file]} has {some_of(found.labels[file])} in {places[file]}, and "
                    f"{some_of(values)} in {place}. Keep one row for each image."
                )
            places.setdefault(file, place)


def _add_labels(found: Annotations, labelled: Sequence[Joined], files: Sequence[str]) -> None:
    tables = [(each.files, each.labels) for each in labelled if each.labels]
    found.multi_label = any(labels.multi_label for _, labels in tables)
    typed = (row for _, labels in tables if not labels.classes for row in labels.rows)
    usual = usual_spellings(itertools.chain.from_iterable(typed), found.notes)
    found.notes += [labels.note for _, labels in tables if labels.note]
    repeated: dict[int, tuple[str, ...]] = {}
    blank = []
    skipped = {named[row] for named, labels in tables for row in labels.skipped}
    for file, own in (pair for named, labels in tables for pair in zip(named, labels.rows)):
        if file in skipped:
            continue
        if usual:
            own = tuple(dict.fromkeys(usual.get(label, label) for label in own))
        if file is not None and not own and not found.multi_label:
            blank.append(file)
        elif file in found.labels:
            repeated[file] = tuple(dict.fromkeys((*repeated.get(file, found.labels[file]), *own)))
        elif file is not None:
            found.labels[file] = own
    differing = [file for file, own in repeated.items() if len(own) > len(found.labels[file])]
    names = [files[file] for file in differing]
    are_opinions = any(each.columns.has_annotators for each in labelled)
    are_several = len(differing) > max(SEVERAL_ROWS_SHARE * len(found.labels), 1)
    if differing and any(each.columns.presence is not None for each in labelled):
        found.labels.update({file: () for file in blank if file not in found.labels})
        found.multi_label = True
    unlabelled = [files[file] for file in dict.fromkeys(blank) if file not in found.labels]
    found.count(unlabelled, f"image|images has|have no label, {LEFT_OUT}")
    if found.multi_label or (are_several and not are_opinions):
        found.count(
            names, "image|images has|have rows with different labels, and all count (multi-label)"
        )
        found.labels.update(repeated)
        found.multi_label = True
        return
    found.count(names, f"image|images has|have rows that disagree, {LEFT_OUT}")
    same = [files[file] for file in sorted(repeated.keys() - {*differing})]
    found.count(same, "image|images has|have a repeated row, and counts|count once")
    for file in differing:
        del found.labels[file]
