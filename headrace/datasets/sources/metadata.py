"""What the files beside a set of shards say about it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.config.sections.pixels import DECODING_SETTINGS
from headrace.config.tasks import TASKS
from headrace.config.values import parse_settings
from headrace.datasets.sources.splits import split_in
from headrace.errors import DatasetError, first_line, some_of
from headrace.files import read_text
from headrace.storage import Location

PACK_VERSIONS = {"class": 1, "flags": 2, "numbers": 3, "grade": 3}
"""By kind of label: the oldest that can hold it, so that as many releases as can will read it."""
PACK_FORMAT_VERSION = max(PACK_VERSIONS.values())
MAX_CLASSES = 10_000_000


@dataclass
class Metadata:
    """For one split. Each value is kept with the file that makes it."""

    classes: list[str] | None = None
    task: str | None = None
    classes_file: Location | None = None
    applied_steps: tuple[str, ...] = ()
    pixels: dict[str, Any] = field(default_factory=dict)
    applied_pixels: dict[str, Any] = field(default_factory=dict)
    lengths: dict[Location, int] = field(default_factory=dict)
    shard_lengths: dict[Location, list[int]] = field(default_factory=dict)

    def check_counts(self, split: str, shards: Sequence[Location], counts: Sequence[int]) -> None:
        cure = "Restore the missing shards, or correct that file."
        for file, length in self.lengths.items():
            if length != sum(counts):
                raise DatasetError(
                    f"{file} says that there are {length} {split} samples, but the shards hold "
                    f"{sum(counts)}. {cure}"
                )
        for file, lengths in self.shard_lengths.items():
            if len(lengths) != len(counts):
                raise DatasetError(
                    f"{file} lists {len(lengths)} {split} shards, but there are {len(counts)}. "
                    f"{cure}"
                )
            wrong = [s.name for s, stated, held in zip(shards, lengths, counts) if stated != held]
            if wrong:
                raise DatasetError(f"{file} gives other lengths than {some_of(wrong)} have. {cure}")


def read_metadata(folder: Location, split: str) -> Metadata:
    metadata = Metadata()
    readers = {
        "label.labels.txt": _read_label_list,
        "features.json": _read_features,
        "dataset_info.json": _read_splits,
        "_info.json": _read_splits,
        "metadata.json": _read_own,
    }
    for name, read in readers.items():
        file = folder / name
        if not file.is_file():
            continue
        text, known = read_text(file, DatasetError), metadata.classes
        try:
            read(metadata, file, json.loads(text) if name.endswith(".json") else text, split)
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise DatasetError(f"{file} cannot be read: {first_line(error)}. Fix it.") from None
        if metadata.classes is not known:
            metadata.classes_file = file
    return metadata


def _read_own(metadata: Metadata, file: Location, content: Any, split: str) -> None:
    """Graphcore's metadata.json, to which `pack` adds a version, classes and shard lengths."""
    if _count(content.get("format_version", 1)) > PACK_FORMAT_VERSION:
        raise DatasetError(
            f"{file} has packed-data format {content['format_version']}, and this Headrace reads "
            f"up to {PACK_FORMAT_VERSION}. Upgrade Headrace."
        )
    metadata.task = content.get("task") if _count(content.get("format_version", 1)) >= 3 else None
    if metadata.task and metadata.task not in TASKS:
        raise DatasetError(f"{file} is for the unknown task {metadata.task}. Upgrade Headrace.")
    if content.get(f"{split}_length") is not None:
        metadata.lengths[file] = _count(content[f"{split}_length"])
    if content.get(f"{split}_shard_lengths"):
        metadata.shard_lengths[file] = [_count(n) for n in content[f"{split}_shard_lengths"]]
    metadata.applied_steps = tuple(_texts(content.get(f"{split}_transform_pipeline") or []))
    metadata.pixels, metadata.applied_pixels = (
        parse_settings({name: stored[name] for name in DECODING_SETTINGS if name in stored})
        for stored in (content.get("pixels") or {}, content.get("applied_pixels") or {})
    )
    if content.get("classes"):
        metadata.classes = _texts(content["classes"])


def _read_splits(metadata: Metadata, file: Location, content: Any, split: str) -> None:
    """timm keeps its splits in a dictionary, and TFDS in a list."""
    splits = content.get("splits", [])
    named = splits.items() if isinstance(splits, dict) else [(s.get("name"), s) for s in splits]
    for name, about in named:
        if split_in(str(name)) == split:
            lengths = about.get("shard_lengths") or about.get("shardLengths")
            if lengths:
                metadata.shard_lengths[file] = [_count(n) for n in lengths]
                metadata.lengths[file] = sum(metadata.shard_lengths[file])
            if about.get("num_samples") is not None:
                metadata.lengths[file] = _count(about["num_samples"])


def _read_label_list(metadata: Metadata, file: Location, text: str, split: str) -> None:
    metadata.classes = [line.strip() for line in text.split("\n") if line.strip()] or None


def _read_features(metadata: Metadata, file: Location, content: Any, split: str) -> None:
    label = content.get("featuresDict", {}).get("features", {}).get("label", {})
    count = _count(label.get("classLabel", {}).get("numClasses", 0))
    if 0 < count <= MAX_CLASSES and not metadata.classes:
        metadata.classes = [str(i) for i in range(count)]


def _count(value: Any) -> int:
    if not float(value).is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(float(value))


def _texts(values: Any) -> list[str]:
    if not isinstance(values, list):
        raise ValueError(f"{values!r} is not a list")
    return [str(value) for value in values]
