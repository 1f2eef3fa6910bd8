"""Which sample of a dataset, in any format, a user means by a name."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Tuple

from headrace.datasets.sources.base import Source
from headrace.datasets.sources.tree import is_image
from headrace.errors import printable

Parts = Tuple[str, ...]


class Sample(NamedTuple):
    split: str
    name: str


def samples_named(cells: Iterable[str], splits: Mapping[str, Source]) -> dict[str, list[Sample]]:
    """For each cell, the samples that fit it best.

    A cell is a sample's name or id, or any ending of one, in any case and with or without its
    extension; or the path that the sample had before the dataset was moved.
    """
    wanted = collections.defaultdict(list)
    fits: dict[str, dict[Sample, tuple[int, bool, bool]]] = {cell: {} for cell in cells}
    for cell in fits:
        wanted[_parts(cell)[-1]].append((cell, _parts(cell)))
    for split, source in splits.items():
        for index in range(len(source)):
            name, own_id = source.name(index), source.id(index)
            for spelling in map(printable, {name, own_id}):
                for cell, parts in wanted.get(_stem(spelling), ()):
                    own = _parts(spelling)
                    is_below = spelling.startswith(f"{source.path}/")
                    inside = own[len(_parts(source.path)) :] if is_below else own
                    is_whole = spelling == name or len(own) > 1  # and not a bare id
                    was_moved = is_whole and inside and parts[-len(inside) :] == inside
                    if own[-len(parts) :] == parts or was_moved:
                        fit = _common_ending(own, parts), spelling.endswith(cell), inside == parts
                        known = fits[cell].get(Sample(split, name), fit)
                        fits[cell][Sample(split, name)] = max(fit, known)
    best = {cell: max(found.values(), default=None) for cell, found in fits.items()}
    return {cell: [s for s, fit in fits[cell].items() if fit == best[cell]] for cell in fits}


def _stem(path: str) -> str:
    last = unicodedata.normalize("NFC", re.split(r"[/\\]", path)[-1]).casefold()
    return last.rpartition(".")[0] if is_image(last) else last


def _parts(path: str) -> Parts:
    folders = re.split(r"[/\\]", unicodedata.normalize("NFC", path).casefold())[:-1]
    return (*(name for name in folders if name not in ("", ".", "..")), _stem(path))


def _common_ending(first: Parts, second: Parts) -> int:
    pairs = list(zip(reversed(first), reversed(second)))
    return next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))
