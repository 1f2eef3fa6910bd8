"""What WebDataset and TFRecord share: finding shards, indexing them, and reading at an offset."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode.pillow import RenderedFile
from headrace.datasets.parallel import in_order, in_processes, indexing_workers, progress
from headrace.datasets.sources.base import Source, Splits, unreadable_shard
from headrace.datasets.sources.files import ID_MARK
from headrace.datasets.sources.formats import shard_files, shipped_index
from headrace.datasets.sources.index import REMOTE_THREADS, Build, Index, Rows, cached_index
from headrace.datasets.sources.metadata import MAX_CLASSES, Metadata, read_metadata
from headrace.datasets.sources.numbers import target_names
from headrace.datasets.sources.splits import UNLABELLED
from headrace.errors import DatasetError, some_of
from headrace.storage import LOCAL, FileChanged, Location, Prefetch, Span, unpacking
from headrace.storage.base import MAX_RECORD_BYTES

log = logging.getLogger(__name__)

ORIGIN_FIELDS = ("headrace/id", "headrace/key")
"""Where a pack keeps a sample's `Source.id` and `Source.key`. An index has them after its name."""


@dataclass(frozen=True)
class ShardFormat:
    name: str
    pattern: str
    """Matches the end of a shard's name, in lower case."""
    is_plain: Callable[[bytes], bool]
    """Whether a file that starts with these bytes is an uncompressed shard."""
    scan: Callable[[IO[bytes], Location], Rows]
    """The samples of a shard, given its plain bytes and the file to name in messages."""
    extract: Callable[[memoryview, str, Location], Any]
    """The image in one sample's bytes, given its name and its shard."""


def corrupt_shard(shard: Location, problem: str) -> DatasetError:
    return DatasetError(f"{shard} is corrupt: {problem}. Copy or download it again.")


def check_record(size: int, label: int, place: str) -> None:
    if size > MAX_RECORD_BYTES:
        raise DatasetError(
            f"{place} takes {size:,} bytes, over the limit of {MAX_RECORD_BYTES:,}. Remove it."
        )
    if not 0 <= label < MAX_CLASSES:
        raise DatasetError(f"{place} has the label {label}. Number the classes from 0.")


class ShardSource(Source):
    def __init__(
        self, kind: ShardFormat, root: Location, shards: list[Location], index: Index
    ) -> None:
        self.format, self.path = kind.name, str(root)
        self._extract, self._shards, self._index = kind.extract, shards, index
        self._storage = LOCAL if index.facts["unpacked"] else root.storage
        self.is_remote = self._storage.is_remote
        self._files = index.facts["files"]
        self._ends = np.cumsum(index.facts["counts"])
        self.label_shift = 0
        self._repeated: dict[int, set[str]] = {}

    @functools.cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        if len(self._index.targets):
            return self._index.targets.reshape(len(self._index), -1)
        if self._index.multi_label:
            return self._index.label_rows(len(self.classes), self.label_shift)
        return self._index.labels + self.label_shift if self.label_shift else self._index.labels

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "labels"}

    def name(self, index: int) -> str:
        """A TFRecord pack keeps files' names, which repeat, as cat/1.jpg and dog/1.jpg do."""
        shard, (own, *origin) = int(self._ends.searchsorted(index, "right")), self._names(index)
        own = origin[-1] if origin and own in self._repeated_in(shard) else own
        return f"{self._shards[shard]}/{own}"

    def _repeated_in(self, shard: int) -> set[str]:
        if shard not in self._repeated:
            rows = range(self._ends[shard - 1] if shard else 0, self._ends[shard])
            counts = collections.Counter(self._names(row)[0] for row in rows)
            self._repeated[shard] = {name for name, count in counts.items() if count > 1}
        return self._repeated[shard]

    def id(self, index: int) -> str:
        origin = self._names(index)[1:]
        return origin[0] if origin else super().id(index)

    def key(self, index: int) -> str:
        origin = self._names(index)[1:]
        return origin[-1] if origin else super().id(index)

    def _names(self, index: int) -> list[str]:
        return self._index.name(index).split(ID_MARK)

    def boxes(self, index: int) -> np.ndarray:
        return self._index.boxes(index)

    def prefetch(self, upcoming: Iterable[np.ndarray]) -> Prefetch:
        return self._storage.prefetch(map(self._spans, upcoming))

    def download(self) -> Prefetch:
        examples = self._spans(np.linspace(0, len(self) - 1, 64).astype(int))
        return self._storage.download([key for key, _ in self._files], examples)

    def read(self, indices: np.ndarray) -> list[Any]:
        shards = [self._shards[number] for number in self._shard_numbers(indices)]
        spans, images = self._spans(indices), []
        found = self._storage.read(spans)
        for index, shard, span, data in zip(indices.tolist(), shards, spans, found):
            if isinstance(data, OSError):
                raise unreadable_shard(shard, data)
            if len(data) != span.size:
                raise FileChanged.at(shard)
            image = self._extract(data, self._names(index)[0], shard)
            images.append(RenderedFile(image) if self.applied_pixels else image)
        return images

    def _shard_numbers(self, indices: np.ndarray) -> list[int]:
        return np.searchsorted(self._ends, indices, "right").tolist()

    def _spans(self, indices: np.ndarray) -> list[Span]:
        files = [self._files[number] for number in self._shard_numbers(indices)]
        offsets, sizes = self._index.offsets[indices].tolist(), self._index.sizes[indices].tolist()
        return [Span(key, at, size, v) for (key, v), at, size in zip(files, offsets, sizes)]


def find_shards(kind: ShardFormat, root: Location, spec: DataSpec) -> Splits:
    by_split = shard_files.list_shards(kind.pattern, root)
    unnamed = by_split.pop(None, [])
    unlabelled = [shard for shard in unnamed if shard.name.startswith(f"{UNLABELLED}-")]
    if unlabelled and root.is_dir() and read_metadata(root, UNLABELLED).lengths:
        by_split[UNLABELLED], unnamed = unlabelled, [s for s in unnamed if s not in unlabelled]
    if unnamed and "train" in by_split:
        names = some_of(shard.name for shard in unnamed)
        log.warning(f"These shards of {root} name no split, and are left out: {names}.")
    elif unnamed:
        by_split["train"] = unnamed
    splits = {str(split): shards for split, shards in by_split.items()}
    return {split: functools.partial(_open, kind, root, splits, split, spec) for split in splits}


def _open(
    kind: ShardFormat, root: Location, splits: dict[str, list[Location]], split: str, spec: DataSpec
) -> Source:
    metadata = read_metadata(root, split) if root.is_dir() else Metadata()
    shards, index = splits[split], _index(kind, root, splits[split], split)
    metadata.check_counts(split, shards, index.facts["counts"])
    if not len(index):
        raise DatasetError(f"The {split} shards of {root} hold no samples. Write them again.")

    # Without a list of classes, one split alone may not show them all.
    others = [s for s in splits if s != split and (s != "test" or "validation" not in splits)]
    indexes = [index, *(_index(kind, root, splits[s], s) for s in others if not metadata.classes)]
    labels = [each.labels for each in indexes if len(each.labels)] or [np.zeros(1, np.int32)]
    source = ShardSource(kind, root, shards, index)
    source.stated_pixels, source.applied_pixels = metadata.pixels, metadata.applied_pixels
    source.applied_steps = metadata.applied_steps
    if split == UNLABELLED:
        source.classes = [""]
        return source
    source.stated_task = metadata.task
    if root.is_dir() and not metadata.lengths:
        source.notes = tuple(shard_files.doubts(kind.pattern, shards))
    if min(each.min() for each in labels) < 0:
        source.label_shift = 1
        source.notes += (f"{root} has a label 0, so its labels are read as counted from 0, not 1.",)
    for note in source.notes:
        log.warning(note)
    if len(index.targets) or source.stated_task == "regression":
        source.task = "regression"
        source.classes = metadata.classes or target_names(max(len(index.targets) // len(index), 1))
        if (
            len(index.targets) != len(index) * len(source.classes)
            or not np.isfinite(index.targets).all()
        ):
            raise DatasetError(
                f"Each {split} sample of {root} must have a finite number for each of "
                f"{some_of(source.classes)}. Pack it again."
            )
        return source
    count = int(max(each.max() for each in labels)) + source.label_shift + 1
    if metadata.classes and count > len(metadata.classes):
        sample = source.name(index.sample_with_highest_label())
        raise DatasetError(
            f"{metadata.classes_file} lists {len(metadata.classes)} classes, but "
            f"{sample} has the label {count - 1}. Fix that list."
        )
    names = {} if metadata.classes else _class_names(indexes)
    found = (names.get(str(i - source.label_shift), str(i)) for i in range(count))
    if spec.label_kind == "numbers" and not (metadata.classes or names):
        raise DatasetError(
            f"The shards of {root} number their classes, and hold no targets for {spec.task}. "
            f"Pack the images and their table with --task {spec.task}."
        )
    source.classes = metadata.classes or list(found)
    return source


def _class_names(indexes: Sequence[Index]) -> dict[str, str]:
    """By label, as the records themselves give them."""
    stated: dict[str, dict[str, str]] = {}
    for index in indexes:
        for label, names in index.facts["class_names"].items():
            stated.setdefault(label, {}).update(names)
    for names in stated.values():
        if len(names) > 1:
            both = " and ".join(f"'{name}' in {shard}" for name, shard in [*names.items()][:2])
            raise DatasetError(
                f"One label is called {both}. Write the shards again with one numbering. If the "
                "labels are right, list their names in a label.labels.txt beside the shards."
            )
    return {label: next(iter(names)) for label, names in stated.items()}


def _index(kind: ShardFormat, root: Location, shards: list[Location], split: str) -> Index:
    shard_files.check_numbering(shards)

    def scan(build: Build) -> Iterator[Rows]:
        jobs = _plan_scans(kind, shards, build)
        build.facts.update(counts=[], class_names={})
        known = shipped_index.read(root, split) if root.storage.is_remote else {}
        scans = _in_parallel(functools.partial(_scan, kind, known), jobs, root.storage.is_remote)
        for rows, shard in zip(progress(scans, len(shards), f"Indexing {split}", "shard"), shards):
            build.facts["counts"].append(len(rows.labels))
            for label, name in sorted(rows.class_names):
                names = build.facts["class_names"].setdefault(str(label), {})
                if len(names) < 2:  # enough to show a contradiction
                    names.setdefault(name, str(shard))
            yield rows
        files = [job.file for job in jobs]
        for job in jobs:
            if job.copy:
                build.watch(job.file)
        build.facts["unpacked"] = any(job.copy for job in jobs)
        build.facts["files"] = [(file.key, build.stamps[str(file)][2]) for file in files]

    return cached_index(root, [shard.name for shard in shards], scan, f"{kind.name} {split}")


class _Scan(NamedTuple):
    shard: Location
    is_compressed: bool
    copy: Path | None
    """Where it is unpacked to, if it cannot be read in place."""

    @property
    def file(self) -> Location:
        return Location(LOCAL, str(self.copy)) if self.copy else self.shard


def _plan_scans(kind: ShardFormat, shards: list[Location], build: Build) -> list[_Scan]:
    def is_compressed(shard: Location) -> bool:
        build.watch(shard)
        start = shard.read_start(shipped_index.START_BYTES)
        return not kind.is_plain(start) and unpacking.unpacker_for(start) is not None

    with ThreadPoolExecutor(REMOTE_THREADS if shards[0].storage.is_remote else 1) as pool:
        compressed = list(pool.map(is_compressed, shards))
    copied = [c or not s.storage.has_ranges(s.key) for s, c in zip(shards, compressed)]
    if any(copied) and not shards[0].local:  # a source reads from one storage
        copied = [True] * len(shards)
    folder = build.home / "unpacked"
    copies = [unpacking.unpacked_path(s, folder) if c else None for s, c in zip(shards, copied)]
    unpacking.prepare(folder, [(shard, copy) for shard, copy in zip(shards, copies) if copy])
    return [*map(_Scan, shards, compressed, copies)]


def _in_parallel(
    scan: Callable[[_Scan], Rows], jobs: list[_Scan], is_remote: bool
) -> Iterator[Rows]:
    if is_remote:
        with ThreadPoolExecutor(REMOTE_THREADS) as pool:
            yield from in_order(pool, scan, jobs, REMOTE_THREADS)
    else:
        yield from in_processes(scan, jobs, indexing_workers())


def _scan(kind: ShardFormat, known: dict[str, Rows], job: _Scan) -> Rows:
    rows = known.get(shipped_index.identity(job.shard)) if known and not job.copy else None
    if rows:
        return rows
    if job.copy:
        unpacker = unpacking.unpacker_for(job.shard.read_start(8)) if job.is_compressed else None
        unpacking.unpack(job.shard, job.copy, unpacker)
    with job.file.open() as file:
        return kind.scan(file, job.shard)
