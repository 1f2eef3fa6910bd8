"""What WebDataset and TFRecord share: finding shards, indexing them, and reading at an offset."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.config.launch import cores_per_process, detect_launch
from headrace.datasets import native
from headrace.datasets.decoding import MAX_RECORD_BYTES
from headrace.datasets.parallel import in_processes, progress
from headrace.datasets.sources import unpacking
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.index import Build, Index, Rows, cached_index
from headrace.datasets.sources.metadata import MAX_CLASSES, Metadata, read_metadata
from headrace.datasets.sources.splits import SPLIT_WORDS, split_in, visible
from headrace.errors import DatasetError, some_of

log = logging.getLogger(__name__)

COMPRESSED = r"(?:\.(?:gz|gzip|bz2|xz|zz|zlib|z))?"


@dataclass(frozen=True)
class ShardFormat:
    name: str
    pattern: str
    """Matches the end of a shard's name, in lower case."""
    is_plain: Callable[[bytes], bool]
    """Whether a file that starts with these bytes is an uncompressed shard."""
    scan: Callable[[Path, Path], Rows]
    """The samples of a shard, given the file to read and the file to name in messages."""
    extract: Callable[[memoryview, str, Path], Any]
    """The image in one sample's bytes, given its name and its shard."""


def damaged_shard(shard: Path, problem: str) -> DatasetError:
    return DatasetError(f"{shard} is damaged: {problem}. Copy or download it again.")


def check_record(size: int, label: int, place: str) -> None:
    if size > MAX_RECORD_BYTES:
        raise DatasetError(
            f"{place} takes {size:,} bytes, over the limit of {MAX_RECORD_BYTES:,}. Remove it."
        )
    if not 0 <= label < MAX_CLASSES:
        raise DatasetError(f"{place} has the label {label}. Number the classes from 0.")


class ShardSource(Source):
    def __init__(self, kind: ShardFormat, root: Path, shards: list[Path], index: Index) -> None:
        self.format, self.path = kind.name, str(root)
        self._extract, self._shards, self._index = kind.extract, shards, index
        self._files = [os.fsencode(file) for file in index.facts["files"]]
        self._ends = np.cumsum(index.facts["counts"])
        self.label_shift = 0

    @functools.cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return self._index.labels + self.label_shift if self.label_shift else self._index.labels

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "labels"}

    def name(self, index: int) -> str:
        shard = self._shards[np.searchsorted(self._ends, index, "right")]
        return f"{shard}/{os.fsdecode(self._index.name(index))}"

    def boxes(self, index: int) -> np.ndarray:
        return self._index.boxes(index)

    def read(self, indices: np.ndarray) -> list[Any]:
        shards = np.searchsorted(self._ends, indices, "right").tolist()
        offsets, sizes = self._index.offsets[indices].tolist(), self._index.sizes[indices].tolist()
        found = native.read_spans(list(zip((self._files[s] for s in shards), offsets, sizes)))
        images = []
        for index, shard, size, data in zip(indices.tolist(), shards, sizes, found):
            if isinstance(data, int) or len(data) != size:
                problem = os.strerror(data) if isinstance(data, int) else "it has become shorter"
                raise DatasetError(
                    f"Cannot read {self._shards[shard]}: {problem}. Restore it, and start again."
                )
            name = os.fsdecode(self._index.name(index))
            images.append(self._extract(data, name, self._shards[shard]))
        return images


def find_shards(kind: ShardFormat, root: Path) -> Splits:
    by_split = _list_shards(kind, root)
    unnamed = by_split.pop(None, [])
    if unnamed and "train" in by_split:
        names = some_of(shard.name for shard in unnamed)
        log.warning(f"These shards of {root} name no split, and are left out: {names}.")
    elif unnamed:
        by_split["train"] = unnamed
    splits = {str(split): shards for split, shards in by_split.items()}
    return {split: functools.partial(_open, kind, root, splits, split) for split in splits}


def _list_shards(kind: ShardFormat, root: Path) -> dict[str | None, list[Path]]:
    """Shards lie in `root`, or in folders named for their splits."""
    pattern = re.compile(f"(?:{kind.pattern}){COMPRESSED}$")
    entries = visible(root) if root.is_dir() else []
    folders = [e for e in entries if e.is_dir()]
    places = {root: entries}
    places.update({Path(e.path): visible(e.path) for e in folders if e.name.lower() in SPLIT_WORDS})
    found: dict[str | None, list[Path]] = {}
    if root.is_file() and pattern.search(root.name.lower()):
        found[split_in(root.name)] = [root]
    for place, listing in places.items():
        names = {e.name for e in listing if pattern.search(e.name.lower()) and not e.is_dir()}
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


def _open(kind: ShardFormat, root: Path, splits: dict[str, list[Path]], split: str) -> Source:
    shards, index = splits[split], _index(kind, splits[split], split)
    metadata = read_metadata(root, split) if root.is_dir() else Metadata()
    metadata.check_counts(split, shards, index.facts["counts"])
    if not len(index.labels):
        raise DatasetError(f"The {split} shards of {root} hold no samples. Write them again.")

    # Without a list of classes, one split alone may not show them all.
    others = [s for s in splits if s != split and (s != "test" or "validation" not in splits)]
    indexes = [index, *(_index(kind, splits[s], s) for s in others if not metadata.classes)]
    labels = [each.labels for each in indexes if len(each.labels)]
    source = ShardSource(kind, root, shards, index)
    if min(each.min() for each in labels) < 0:
        source.label_shift = 1
        source.notes = (f"{root} has a label 0, so its labels are read as counted from 0, not 1.",)
        log.warning(source.notes[0])
    count = int(max(each.max() for each in labels)) + source.label_shift + 1
    if metadata.classes and count > len(metadata.classes):
        raise DatasetError(
            f"{metadata.classes_file} lists {len(metadata.classes)} classes, but "
            f"{source.name(int(source.labels.argmax()))} has the label {count - 1}. Mend that list."
        )
    names = {k: v for each in indexes for k, v in each.facts["class_names"].items()}
    found = (names.get(str(i - source.label_shift), str(i)) for i in range(count))
    source.classes, source.applied_steps = metadata.classes or list(found), metadata.applied_steps
    return source


def _index(kind: ShardFormat, shards: list[Path], split: str) -> Index:
    _check_numbering(shards)

    def scan(build: Build) -> Iterator[Rows]:
        for shard in shards:
            build.watch(shard)
        folder = build.home / "unpacked"
        pairs = [(shard, _readable_copy(kind, shard, folder)) for shard in shards]
        unpacking.prepare(folder, [pair for pair in pairs if pair[0] != pair[1]])
        build.facts.update(files=[str(copy) for _, copy in pairs], counts=[], class_names={})
        # The machine's other ranks wait for this one, so it takes their cores too.
        workers = cores_per_process() * detect_launch().local_size
        scans = in_processes(functools.partial(_scan, kind), pairs, workers)
        for rows in progress(scans, len(shards), f"Indexing {split}", "shard"):
            build.facts["counts"].append(len(rows.labels))
            build.facts["class_names"].update({str(k): v for k, v in rows.class_names.items()})
            yield rows
        for shard, copy in pairs:
            if copy != shard:
                build.watch(copy)

    identity = f"{kind.name} {split} {shards[0].parent}"
    return cached_index(identity, [shard.name for shard in shards], scan)


def _readable_copy(kind: ShardFormat, shard: Path, folder: Path) -> Path:
    with open(shard, "rb", buffering=0) as file:
        start = file.read(512)
    compressed = not kind.is_plain(start) and unpacking.unpacker_for(start)
    return unpacking.unpacked_path(shard, folder) if compressed else shard


def _scan(kind: ShardFormat, pair: tuple[Path, Path]) -> Rows:
    shard, copy = pair
    unpacking.unpack(shard, copy)
    return kind.scan(copy, shard)


def _check_numbering(shards: list[Path]) -> None:
    """Names such as train-00003-of-01024 say how many shards there should be."""
    groups: dict[tuple[str, int], set[int]] = {}
    for shard in shards:
        match = re.search(r"(.*?)(\d+)-of-(\d{1,6})\b", shard.name)
        if match:
            groups.setdefault((match[1], int(match[3])), set()).add(int(match[2]))
    for (prefix, total), numbers in groups.items():
        first = int(total in numbers and 0 not in numbers)
        missing = sorted(set(range(first, total + first)) - numbers)
        if len(numbers) < total:
            raise DatasetError(
                f"{shards[0].parent} has {len(numbers)} of the {total} shards named {prefix}…; "
                f"it lacks number {some_of(missing)}. Copy or download them again."
            )
