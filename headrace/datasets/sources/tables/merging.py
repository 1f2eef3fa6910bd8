"""What several tables say of each image: its labels, its split and its group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.datasets.sources.splits import SPLITS, is_generic
from headrace.datasets.sources.tables import joining
from headrace.datasets.sources.tables.joining import counted
from headrace.datasets.sources.tables.spelling import note_on_respelling, usual_spellings

SEVERAL_ROWS_SHARE = 0.05
"""If more images than this have rows that differ, that is how the table gives several labels."""


@dataclass
class Described:
    """What the tables say of each file, by its number."""

    labels: dict[int, tuple[str, ...]] = field(default_factory=dict)
    ids: dict[int, str] = field(default_factory=dict)
    splits: dict[int, str] = field(default_factory=dict)
    groups: dict[int, str] = field(default_factory=dict)
    multi_label: bool = False
    notes: list[str] = field(default_factory=list)


def describe(
    tables: Sequence[joining.Rows], labelled: Sequence[joining.Rows], files: Sequence[str]
) -> Described:
    """With no `labelled` table, the lists label each image by its folder."""
    said = Described(multi_label=any(each.labels and each.labels.multi_label for each in labelled))
    lists = [
        each for each in tables if not each.labels and (each.split or each.splits or not labelled)
    ]
    for each in [*lists, *labelled]:
        missing = [cell for cell, file in zip(each.cells, each.files) if file is None]
        said.notes += counted(
            missing,
            f"row of {each.name} has no file, and is left out",
            f"rows of {each.name} have no file, and are left out",
        )
        said.ids.update(
            (file, cell) for file, cell in zip(each.files, each.cells) if file is not None
        )
        said.groups.update(
            (f, g) for f, g in zip(each.files, each.groups or ()) if f is not None and g
        )
    _add_splits(said, [*labelled, *lists], files)
    _add_labels(said, labelled, files)
    if not labelled:
        listed = [
            file
            for each in lists
            if not joining.TEMPLATE.search(each.name)
            for file in each.files
            if file is not None
        ]
        folders = {file: files[file].rpartition("/")[0].rpartition("/")[2] for file in listed}
        named: dict[int, tuple[str, ...]] = {
            file: (name,) for file, name in folders.items() if name and not is_generic(name)
        }
        said.labels = named if len({*named.values()}) > 1 else {}
    return said


def _add_splits(said: Described, tables: Sequence[joining.Rows], files: Sequence[str]) -> None:
    """Of an image that is listed twice, as in trainval.txt and val.txt, training lets go."""
    twice = set()
    for each in tables:
        for file, split in zip(
            each.files, each.splits or [each.split] * bool(each.split) * len(each.files)
        ):
            if file is not None and split and said.splits.setdefault(file, split) != split:
                said.splits[file] = max(split, said.splits[file], key=SPLITS.index)
                twice.add(files[file])
    said.notes += counted(
        sorted(twice),
        *(
            f"{n} listed in two splits, and kept out of the earlier"
            for n in ("image is", "images are")
        ),
    )


def _add_labels(said: Described, labelled: Sequence[joining.Rows], files: Sequence[str]) -> None:
    repeated: dict[int, tuple[str, ...]] = {}
    blank = []
    typed = [each.labels.rows for each in labelled if each.labels and not each.labels.classes]
    usual = usual_spellings(label for rows in typed for own in rows for label in own)
    said.notes += note_on_respelling(usual)
    for each in labelled:
        assert each.labels
        said.notes += [each.labels.note] * bool(each.labels.note)
        for file, own in zip(each.files, each.labels.rows):
            if usual:
                own = tuple(dict.fromkeys(usual.get(label, label) for label in own))
            if file is not None and not own and not said.multi_label:
                blank.append(files[file])
            elif file in said.labels:
                repeated[file] = tuple(
                    dict.fromkeys((*repeated.get(file, said.labels[file]), *own))
                )
            elif file is not None:
                said.labels[file] = own
    differing = [file for file, own in repeated.items() if len(own) > len(said.labels[file])]
    names = [files[file] for file in differing]
    said.notes += counted(
        blank, "image has no label, and is left out", "images have no label, and are left out"
    )
    if said.multi_label or len(differing) > max(SEVERAL_ROWS_SHARE * len(said.labels), 1):
        said.notes += counted(
            names,
            *(
                f"{n} rows with different labels, and all count (multi-label)"
                for n in ("image has", "images have")
            ),
        )
        said.labels.update(repeated)
        said.multi_label = True
        return
    said.notes += counted(
        names,
        "image has rows that disagree, and is left out",
        "images have rows that disagree, and are left out",
    )
    same = [files[file] for file in sorted(repeated.keys() - {*differing})]
    said.notes += counted(
        same,
        "image has a repeated row, and counts once",
        "images have repeated rows, and count once",
    )
    for file in differing:
        del said.labels[file]
