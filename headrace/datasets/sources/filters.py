"""Leaving files and classes out of a dataset: `include` and `exclude_classes`."""

from __future__ import annotations

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from headrace.datasets.sources.base import Source
from headrace.errors import DatasetError, some_of, suggest


def matcher(globs: Sequence[str]) -> Callable[[str], object]:
    """Whether a relative path is kept. A glob may match any ending of it, in any letter case."""
    patterns = []
    for glob in (part.strip() for each in globs for part in {each, *each.split(",")}):
        glob = re.sub(r"^(\./|\*\*/|/)+", "", glob).replace("/**/", "/*")
        below = "" if "/" in glob else "(?=[^/]*$)"
        patterns.append(below + fnmatch.translate(f"{glob}*" if glob.endswith("/") else glob))
    return re.compile(f"(?:.*/)?(?:{'|'.join(patterns)})", re.I | re.S).match if globs else bool


def nothing_included(path: object, globs: Sequence[str]) -> DatasetError:
    return DatasetError(
        f"No image of {path} matches include {some_of(globs)}. Check it, and quote it in a shell."
    )


def included(source: Source, globs: Sequence[str]) -> Source:
    keeps = matcher(globs)
    kept = [bool(keeps(source.id(index))) for index in range(len(source))]
    if not any(kept):
        raise nothing_included(source.path, globs)
    return source.subset(kept)


def is_among(name: str, given: Sequence[str]) -> bool:
    """One of `given` may be several names, typed with commas."""
    return name in {
        unicodedata.normalize("NFC", p.strip()) for each in given for p in (each, *each.split(","))
    }


def without_classes(source: Source, names: Sequence[str], must_exist: bool) -> Source:
    """A multi-label image stays, and loses those labels."""
    for name in names if must_exist else ():
        known = [is_among(each, [name]) for each in source.classes]
        if name not in source.classes and sum(known) < len(name.split(",")):
            hint = suggest(name, source.classes) or f" It has {some_of(source.classes)}."
            raise DatasetError(f"exclude_classes names '{name}', which {source.path} lacks.{hint}")
    view = with_only_classes(source, [not is_among(name, names) for name in source.classes])
    if not len(view) or not view.classes:
        raise DatasetError(
            f"exclude_classes leaves nothing of a split of {source.path}. Name fewer."
        )
    return view


def with_only_classes(source: Source, stays: Sequence[bool]) -> Source:
    kept = np.array(stays)
    view = source.subset(range(len(source)) if source.multi_label else kept[source.labels])
    view.classes = [name for name, is_kept in zip(source.classes, kept) if is_kept]
    renumbered = (np.cumsum(kept) - 1).astype(np.int32)
    view.labels = view.labels[:, kept] if source.multi_label else renumbered[view.labels]
    return view
