"""The labels of a split that has no class folders, as ImageNet's validation split has none."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources import tree
from headrace.datasets.sources.files import ID_MARK
from headrace.datasets.sources.filters import is_among, matcher
from headrace.datasets.sources.index import Build, Rows
from headrace.datasets.sources.splits import split_in, visible
from headrace.datasets.sources.tables.joining import Tables, tables_among
from headrace.datasets.sources.tables.merging import LEFT_OUT, merge
from headrace.errors import DatasetError
from headrace.storage import Location

SOLUTION_FILE = "loc_val_solution.csv"


def find_file(name: str, folders: Sequence[Location]) -> Location | None:
    readable = (folder for folder in folders if folder.is_readable())
    found = (
        folder / e.name for folder in readable for e in folder.scan() if e.name.lower() == name
    )
    return next(found, None)


def tables_near(base: Location, folder: Location, spec: DataSpec) -> list[Location]:
    """In a split's folder and beside it, but for those that are named for another split."""
    is_near = not base.storage.is_remote or tree.KAGGLE_IMAGENET in base.key
    above = list(base.parents)[:3] if is_near else []
    if split_in(folder.name) == "validation" and (
        solution := find_file(SOLUTION_FILE, [base, *above])
    ):
        return [solution]
    names = {place: [e.name for e in visible(place) if not e.is_dir()] for place in (folder, base)}
    own = (split_in(folder.name), None) if folder != base else ("train", None)
    tables = (place / name for place in names for name in tables_among(names[place], spec))
    return [table for table in tables if split_in(table.name) in own]


def has_table(base: Location, folder: Location, spec: DataSpec) -> bool:
    tables = tables_near(base, folder, spec)
    files = tree.walk(folder, Build(Path())).images if tables else []
    reader = _reader(base, folder, files, spec)
    try:
        return bool(reader.with_labels(reader.join(tables)))
    except DatasetError:  # opening the split will say what is ambiguous
        return True


def scan(base: Location, folder: Location, spec: DataSpec, build: Build) -> Iterator[Rows]:
    """Under the training split's classes, which `build.facts` holds."""
    classes, tables = build.facts["classes"], tables_near(base, folder, spec)
    files = list(filter(matcher(spec.include), tree.walk(folder, build).images))
    is_solution = bool(tables) and tables[0].name.lower() == SOLUTION_FILE
    if is_solution:  # each cell is a class and a box, once for each object
        spec = replace(spec, label_column=spec.label_column or ("2",), label_separator="never")
    reader = _reader(base, folder, files, spec)
    labelled = reader.with_labels(reader.join(tables), classes)
    found = merge(labelled, labelled, files)
    answers = {file: " ".join(map(str, own)) for file, own in sorted(found.labels.items())}
    if is_solution:  # a benchmark's score needs every image
        answers = {n: re.sub(r"( +[\d.]+){4}.*", "", answers.get(n, "")) for n in range(len(files))}
    else:
        rest = [file for n, file in enumerate(files) if n not in found.ids]
        found.count(rest, f"file|files has|have no row, {LEFT_OUT}")
        build.facts["notes"] += found.notes
    if files and not found.labels:
        for error in reader.unread.values():
            raise error
        raise DatasetError(
            f"{folder} holds images but no class folders, so their labels are unknown. Sort them "
            "into a folder per class, or put a table of their labels, such as "
            "LOC_val_solution.csv, beside it."
        )
    if found.targets:  # as if each value had a folder
        classes = build.facts["classes"] = sorted(set(answers.values()))
    labels = {_spelling(name): label for label, name in enumerate(classes)}
    labels.update({name: label for label, name in enumerate(classes)})
    rows = Rows()
    for file, answer in answers.items():
        label = labels.get(answer, labels.get(_spelling(answer)))
        if label is not None:
            rows.names.append(files[file] + ("" if is_solution else ID_MARK + found.ids[file]))
            rows.labels.append(label)
        elif not is_among(answer, spec.exclude_classes):
            problem = f"the unknown class {answer}" if answer else "no class"
            raise DatasetError(
                f"{labelled[0].file} gives {problem} for {files[file]}. Fix that row."
            )
    yield rows


def _reader(base: Location, folder: Location, files: Sequence[str], spec: DataSpec) -> Tables:
    prefix = "" if folder == base else f"{folder.name}/"
    return Tables(base, [prefix + f for f in files], spec, tables_near(base, folder, spec))


def _spelling(name: str) -> str:
    return str(int(name)) if name.isdecimal() else name.casefold()
