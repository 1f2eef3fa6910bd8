"""Tables beside class folders: the labels of a split that has no such folders, as ImageNet's
validation split has none; and tables that would give the images other classes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources import tree
from headrace.datasets.sources.files import ID_MARK
from headrace.datasets.sources.filters import is_among, matcher
from headrace.datasets.sources.index import Build, Rows
from headrace.datasets.sources.splits import split_in, visible
from headrace.datasets.sources.tables.boxes import file_key, read_solution
from headrace.datasets.sources.tables.joining import Tables, counted, tables_among
from headrace.datasets.sources.tables.lookup import Lookup
from headrace.datasets.sources.tables.merging import describe
from headrace.errors import DatasetError
from headrace.storage import Location

SOLUTION_FILE = "loc_val_solution.csv"
MOST_COMPARED = 50_000
LARGEST_COMPARED_BYTES = 20_000_000


def find_file(name: str, folders: Sequence[Location]) -> Location | None:
    readable = (folder for folder in folders if folder.is_readable())
    found = (
        folder / e.name for folder in readable for e in folder.scan() if e.name.lower() == name
    )
    return next(found, None)


def tables_near(base: Location, folder: Location) -> list[Location]:
    """In a split's folder and beside it, but for those that are named for another split."""
    solution = _solution(base) if split_in(folder.name) == "validation" else None
    names = {place: [e.name for e in visible(place) if not e.is_dir()] for place in (folder, base)}
    own = (split_in(folder.name), None) if folder != base else ("train", None)
    tables = [
        place / n for place in names for n in tables_among(names[place]) if split_in(n) in own
    ]
    return [solution] if solution else tables


def has_table(base: Location, folder: Location) -> bool:
    if not tables_near(base, folder):
        return False
    files = tree.walk(folder, Build(Path())).images
    reader, tables = _reader(base, folder, files)
    try:
        return bool(reader.with_labels(list(reader.naming_images(tables, False))))
    except DatasetError:  # opening the split will say what is ambiguous
        return True


def scan(base: Location, folder: Location, spec: DataSpec, build: Build) -> Iterator[Rows]:
    """Under the training split's classes, which `build.facts` holds."""
    classes, files = (
        build.facts["classes"],
        list(filter(matcher(spec.include), tree.walk(folder, build).images)),
    )
    reader, tables = _reader(base, folder, files)
    ids: dict[int, str] = {}
    if tables and tables[0].name.lower() == SOLUTION_FILE:
        answers = read_solution(tables[0])
        found = {
            n: answers.get(file_key(file.rpartition("/")[2]), "") for n, file in enumerate(files)
        }
    else:
        labelled = reader.with_labels(list(reader.naming_images(tables, False)), classes)
        said, tables = describe(labelled, labelled, files), [each.table.file for each in labelled]
        found, ids = {file: " ".join(own) for file, own in sorted(said.labels.items())}, said.ids
        rest = [file for n, file in enumerate(files) if n not in said.ids]
        build.facts["notes"] += said.notes + counted(
            rest, "file has no row, and is left out", "files have no row, and are left out"
        )
    if files and not found:
        raise DatasetError(
            f"{folder} holds images but no class folders, so their labels are unknown. Sort them "
            "into a folder per class, or put a table of their labels, such as "
            "LOC_val_solution.csv, beside it."
        )
    labels = {_spelling(name): label for label, name in enumerate(classes)}
    labels.update({name: label for label, name in enumerate(classes)})
    rows = Rows()
    for file, answer in found.items():
        label = labels.get(answer, labels.get(_spelling(answer)))
        if label is not None:
            rows.names.append(files[file] + (ID_MARK + ids[file] if ids else ""))
            rows.labels.append(label)
        elif not is_among(answer, spec.exclude_classes):
            problem = f"the unknown class {answer}" if answer else "no class"
            raise DatasetError(f"{tables[0]} gives {problem} for {files[file]}. Fix that row.")
    yield rows


def rival_tables(base: Location, folder: Location, files: Sequence[str]) -> list[str]:
    """A note for each table whose labels would part these images otherwise than their folders."""
    notes = []
    small = [t for t in tables_near(base, folder) if t.size() < LARGEST_COMPARED_BYTES]
    reader = _reader(base, folder, files)[0] if small else None
    for table in small:
        assert reader
        with contextlib.suppress(DatasetError):  # it is in no state to be an alternative
            for rows in reader.with_labels(list(reader.naming_images([table], False))):
                assert rows.labels
                pairs = {
                    (files[f].partition("/")[0], own)
                    for f, own in zip(rows.files, rows.labels.rows)
                    if f is not None
                }
                if len(pairs) > min(len({each[side] for each in pairs}) for side in (0, 1)):
                    notes.append(
                        f"The classes are the folders of {folder}, but {table.name} gives those "
                        f"images other labels. To use these, give --labels {table}."
                    )
    return notes


def _reader(
    base: Location, folder: Location, files: Sequence[str]
) -> tuple[Tables, list[Location]]:
    tables, prefix = tables_near(base, folder), f"{folder.name}/" * (folder != base)
    return Tables(base, Lookup([prefix + file for file in files]), DataSpec(), tables), tables


def _solution(base: Location) -> Location | None:
    above = (
        []
        if base.storage.is_remote and tree.KAGGLE_IMAGENET not in base.key
        else list(base.parents)[:3]
    )
    return find_file(SOLUTION_FILE, [base, *above])


def _spelling(name: str) -> str:
    return str(int(name)) if name.isdecimal() else name.casefold()
