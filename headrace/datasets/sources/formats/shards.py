"""What WebDataset and TFRecord share: finding shards, indexing them, and reading at an offset."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.config.launch import cores_per_process, detect_launch
from headrace.datasets.decode import native
from headrace.datasets.decode.pillow import MAX_RECORD_BYTES
from headrace.datasets.parallel import in_processes, progress
from headrace.datasets.sources import unpacking
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.formats import shard_files
from headrace.datasets.sources.index import Build, Index, Rows, cached_index
from headrace.datasets.sources.metadata import MAX_CLASSES, Metadata, read_metadata
from headrace.errors import DatasetError, some_of

log = logging.getLogger(__name__)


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


def corrupt_shard(shard: Path, problem: str) -> DatasetError:
    return DatasetError(f"{shard} is corrupt: {problem}. Copy or download it again.")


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
    by_split = shard_files.list_shards(kind.pattern, root)
    unnamed = by_split.pop(None, [])
    if unnamed and "train" in by_split:
        names = some_of(shard.name for shard in unnamed)
        log.warning(f"These shards of {root} name no split, and are left out: {names}.")
    elif unnamed:
        by_split["train"] = unnamed
    splits = {str(split): shards for split, shards in by_split.items()}
    return {split: functools.partial(_open, kind, root, splits, split) for split in splits}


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
    if root.is_dir() and not metadata.lengths:
        source.notes = tuple(shard_files.doubts(kind.pattern, shards))
    if min(each.min() for each in labels) < 0:
        source.label_shift = 1
        source.notes += (f"{root} has a label 0, so its labels are read as counted from 0, not 1.",)
    for note in source.notes:
        log.warning(note)
    count = int(max(each.max() for each in labels)) + source.label_shift + 1
    if metadata.classes and count > len(metadata.classes):
        raise DatasetError(
            f"{metadata.classes_file} lists {len(metadata.classes)} classes, but "
            f"{source.name(int(source.labels.argmax()))} has the label {count - 1}. Fix that list."
        )
    names = {} if metadata.classes else _class_names(indexes)
    found = (names.get(str(i - source.label_shift), str(i)) for i in range(count))
    source.classes, source.applied_steps = metadata.classes or list(found), metadata.applied_steps
    return source


def _class_names(indexes: Sequence[Index]) -> dict[str, str]:
    """By label, as the records themselves give them."""
    claims: dict[str, dict[str, str]] = {}
    for index in indexes:
        for label, names in index.facts["class_names"].items():
            claims.setdefault(label, {}).update(names)
    for names in claims.values():
        if len(names) > 1:
            both = " and ".join(f"'{name}' in {shard}" for name, shard in [*names.items()][:2])
            raise DatasetError(
                f"One label is called {both}. Write the shards again with one numbering. If the "
                "labels are right, list their names in a label.labels.txt beside the shards."
            )
    return {label: next(iter(names)) for label, names in claims.items()}


def _index(kind: ShardFormat, shards: list[Path], split: str) -> Index:
    shard_files.check_numbering(shards)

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
        for rows, shard in zip(progress(scans, len(shards), f"Indexing {split}", "shard"), shards):
            build.facts["counts"].append(len(rows.labels))
            for label, name in sorted(rows.class_names):
                names = build.facts["class_names"].setdefault(str(label), {})
                if len(names) < 2:  # enough to show a contradiction
                    names.setdefault(name, str(shard))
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
