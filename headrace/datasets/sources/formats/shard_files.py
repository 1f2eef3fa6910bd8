"""Finding shard files, and telling from their names whether any are missing or there twice."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from headrace.datasets.sources.splits import SPLIT_WORDS, split_in, visible
from headrace.errors import DatasetError, some_of
from headrace.storage import Location

COMPRESSED = r"(?:\.(?:gz|gzip|bz2|xz|zz|zlib|z))?"
UNREAD = r"\.(?:zst|zstd|lz4|lz|br|7z|zip|part|partial|crdownload|incomplete|tmp)"
"""Endings of a shard that is packed in a way that we do not read, or is still being copied."""
DUPLICATES_FOLDER = "distributed"


def list_shards(ending: str, root: Location) -> dict[str | None, list[Location]]:
    """Shards lie in `root`, or in folders named for their splits."""
    pattern = _readable(ending)
    entries = visible(root) if root.is_dir() else []
    folders = [e for e in entries if e.is_dir()]
    places = {root: entries}
    places.update(
        {root / e.name: visible(root / e.name) for e in folders if e.name.lower() in SPLIT_WORDS}
    )
    found: dict[str | None, list[Location]] = {}
    if root.is_file() and pattern.search(root.name):
        found[split_in(root.name)] = [root]
    for place, listing in places.items():
        names = {e.name for e in listing if pattern.search(e.name) and not e.is_dir()}
        for name in sorted(names):
            plain = re.sub(f"(?i){COMPRESSED}$", "", name).replace(".tgz", ".tar")
            if plain == name or plain not in names:  # else it has been unpacked beside itself
                split = split_in(name if place == root else place.name)
                found.setdefault(split, []).append(place / name)
    shards = [shard for each in found.values() for shard in each]
    # Beside image folders, tar files without numbers are the downloads that those came from.
    numbered = any(re.search(r"[-_.]\d+\.[a-z]|-of-\d|tfrec", s.name.lower()) for s in shards)
    has_classes = any(e.is_dir() for place in places for e in places[place] if place != root)
    beside_classes = has_classes or (len(folders) > len(places) and not numbered)
    return {} if beside_classes and not numbered else found


def check_numbering(shards: Sequence[Location]) -> None:
    """Names such as train-00003-of-01024 say how many shards there should be."""
    groups: dict[tuple[str, int], set[int]] = {}
    for shard in shards:
        match = re.search(r"(.*?)(\d+)-of-(\d{1,6})\b", shard.name)
        if match:
            groups.setdefault((match[1], int(match[3])), set()).add(int(match[2]))
    for (prefix, one), (same, other) in itertools.combinations(groups, 2):
        if prefix == same:
            raise DatasetError(
                f"{shards[0].parent} has a set of {one} and a set of {other} shards named "
                f"{prefix}…, so samples may be there twice. Remove one set, or rename it."
            )
    for (prefix, total), numbers in groups.items():
        first = int(total in numbers and 0 not in numbers)
        missing = sorted(set(range(first, total + first)) - numbers)
        if len(numbers) < total:
            raise DatasetError(
                f"{shards[0].parent} has {len(numbers)} of the {total} shards named {prefix}…; "
                f"it lacks number {some_of(missing)}. Copy or download them again."
            )


def doubts(ending: str, shards: Sequence[Location]) -> Iterator[str]:
    """What the names of one split's shards suggest, where no metadata can confirm it."""
    series: dict[str, set[int]] = {}
    for shard in shards:
        match = re.fullmatch(r"(.*?)(\d+)(?:-of-\d+)?(\.[a-z].*)?", shard.name)
        name, numbers = (f"{match[1]}…", [int(match[2])]) if match else (shard.name, [])
        series.setdefault(name, set()).update(numbers)
    if len(series) > 1:
        yield f"One split is made of several series of shards, in full: {some_of(series)}."
    for name, found in series.items():
        gaps = (n for n in range(1, max(found, default=0)) if n not in found)
        gap = next(gaps, None) if len(found) > 1 else None
        if gap is not None:
            yield f"The shards named {name} in {shards[0].parent} skip number {gap}. Is it missing?"
    unread = list(_left_out(ending, shards[0].parent))
    if unread:
        yield f"These shards are left out; unpack them beside the others: {some_of(unread, 3)}."


def _readable(ending: str) -> re.Pattern[str]:
    return re.compile(f"(?i)(?:{ending}){COMPRESSED}$")


def _left_out(ending: str, folder: Location) -> Iterator[Location]:
    """Shards that `list_shards` passes over: one folder deeper, or with an ending of UNREAD."""
    readable = _readable(ending)
    unread = re.compile(f"(?i)(.*(?:{ending}){COMPRESSED}){UNREAD}")
    for entry in visible(folder):
        packed = unread.fullmatch(entry.name)
        if packed and not (folder / packed[1]).exists():
            yield folder / entry.name
        known = entry.name.lower() in (*SPLIT_WORDS, DUPLICATES_FOLDER)
        inner = folder / entry.name
        if entry.is_dir() and not known and inner.is_readable():
            yield from (inner / e.name for e in visible(inner) if readable.search(e.name))
