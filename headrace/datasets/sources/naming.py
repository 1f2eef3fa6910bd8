"""A file's class, from its path: `class_depth` and `label_pattern`."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Collection

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.splits import is_generic


def normalised(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS may spell accents the other way


def class_of(path: str, spec: DataSpec) -> str | None:
    """For a path inside a split. Under `leaf` it is the whole folder: see `leaf_names`."""
    *folders, name = normalised(path).split("/")
    if spec.label_pattern:
        found = re.search(spec.label_pattern, name) or (
            "/" in spec.label_pattern and re.search(spec.label_pattern, path)
        )
        return found[1] if found else None
    if isinstance(spec.class_depth, int):
        return folders[spec.class_depth - 1] if len(folders) >= spec.class_depth else None
    while len(folders) > 1 and is_generic(folders[-1]):
        folders.pop()
    return "/".join(folders) or None


def leaf_names(folders: Collection[str]) -> dict[str, str]:
    """Each folder's own name, unless two share one, as church/indoor and library/indoor do."""
    short = {folder: folder.rpartition("/")[2] for folder in folders}
    return short if len({*short.values()}) == len(short) else {folder: folder for folder in folders}


def same_leaves(folders: Collection[str], known: Collection[str]) -> dict[str, str]:
    """For another split's folders, the `known` ones that they stand for: by an ending
    that one folder alone has on each side, as gala is of fruit/gala and fruit/apple/gala."""

    def by_ending(paths: Collection[str]) -> dict[str, str]:
        owners = collections.defaultdict(list)
        for path in paths:
            for depth in range(path.count("/") + 1):
                owners[path.split("/", depth)[-1]].append(path)
        return {ending: found[0] for ending, found in owners.items() if len(found) == 1}

    own, theirs = by_ending(folders), by_ending(known)
    return {own[e]: theirs[e] for e in own if e in theirs and own[e] not in known}


def pattern_for(names: Collection[str]) -> str | None:
    """A label_pattern to suggest: one that sorts all these files into classes of several."""
    for pattern in (r"^([^.\d]+)\.\d", r"^(.+?)[-_ ]*\d+\.", r"^([^_]+)_"):
        classes = {found and found[1] for found in map(re.compile(pattern).match, names)}
        if None not in classes and 1 < len(classes) <= len(names) / 2:
            return pattern
    return None
