"""A file that names the images, or their folders, is used or mentioned."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.tables.class_lists import NAMES_NAME
from headrace.datasets.sources.tables.joining import (
    NOT_LABELS,
    TEMPLATE,
    Tables,
    tables_among,
)
from headrace.datasets.sources.tables.reading import FINDINGS_SUFFIX
from headrace.datasets.sources.unsupported import UNREAD_TABLES, extension_of
from headrace.errors import some_of
from headrace.storage import Location

TEXTS = ("yaml", "yml", "toml", "manifest", "dat", "data", "list", "idx", "ini", "cfg")
"""Not read as tables, and searched for the images' names."""
MOST_TRIED = 100


def notes(
    reader: Tables,
    folder: Location,
    names: Sequence[str],
    used: Collection[Location],
    spec: DataSpec,
) -> list[str]:
    """On those of the files below `folder` that are not `used`. `names` are their paths."""
    own = (FINDINGS_SUFFIX, *filter(None, [(spec.corrections or "").rpartition("/")[2]]))
    names = [name for name in names if not name.endswith(own) and folder / name not in used]
    names = [name for name in names if not (NOT_LABELS.search(name) or TEMPLATE.search(name))]
    tried = [*tables_among(names, spec), *(n for n in names if extension_of(n) in TEXTS)]
    naming = [name for name in tried[:MOST_TRIED] if _says_something(reader, folder / name)]
    found = [f"{file.name} is not used. {error}" for file, error in reader.unread.items()]
    if naming := [name for name in naming if folder / name not in reader.unread]:
        found.append(
            f"These files name images or their folders, and are not used: {some_of(naming)}."
        )
    if unread := [name for name in names if extension_of(name) in UNREAD_TABLES]:
        kinds = some_of(dict.fromkeys(UNREAD_TABLES[extension_of(name)] for name in unread))
        found.append(
            f"If {some_of(unread, 3)} holds labels or splits, save them as CSV: {kinds} files "
            "are not read."
        )
    return found + _note_on_sidecars(reader, names)


def _says_something(reader: Tables, file: Location) -> bool:
    """A list of all the folders does not, nor one that numbers them as classes."""
    if reader.mentions(file):
        return True
    for each in reader.without_settings().join_by_folder([file]):
        others = [c for n, c in enumerate(each.columns.table.columns) if n != each.columns.image]
        folders = {reader.lookup.files[image or 0].rpartition("/")[0] for image in each.found}
        numbers = [{*cells} for cells in others if all(map(str.isdecimal, cells))]
        is_key = NAMES_NAME.search(file.name) and list(map(len, numbers)) == [len(folders)]
        return len(each.found) < len(reader.lookup.files) or len(others) > bool(is_key)
    return False


def _note_on_sidecars(reader: Tables, names: Sequence[str]) -> list[str]:
    """As Pascal VOC, YOLO and LabelMe write their shapes."""
    kinds = collections.Counter(
        extension_of(name)
        for name in names
        if extension_of(name) in ("txt", "xml", "json")
        and reader.lookup.candidates(name.rpartition("/")[2].rpartition(".")[0])
    )
    return [
        f"{count:,} .{kind} files are each named after an image. Labels in a file for each image "
        "are not read."
        for kind, count in kinds.items()
        if 2 * count > len(reader.lookup.files)
    ]
