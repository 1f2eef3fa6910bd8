"""Writing a dataset as WebDataset or TFRecord shards."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from headrace.datasets.decode import native
from headrace.datasets.decode.pillow import Rendered, decode, extension_for
from headrace.datasets.loading.batches import even_slices
from headrace.datasets.parallel import in_order, progress
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.formats import shipped_index
from headrace.datasets.sources.formats.shards import ORIGIN_FIELDS, ShardFormat
from headrace.datasets.sources.formats.tars import WEBDATASET
from headrace.datasets.sources.formats.tfrecords import BOX_FEATURES, TARGETS_FEATURE, TFRECORD
from headrace.datasets.sources.metadata import PACK_VERSIONS
from headrace.datasets.sources.splits import UNLABELLED
from headrace.datasets.tools.pack_folder import building
from headrace.datasets.transforms.pipeline import Pipeline, parse_step
from headrace.datasets.transforms.steps import CenterCrop
from headrace.errors import CorruptImage, DatasetError, SettingsError, first_line
from headrace.files import sync, write_text

log = logging.getLogger(__name__)

TILE_WIDTH = 32
"""Pixels between restart markers."""


@dataclass(frozen=True)
class PackOptions:
    format: str = "webdataset"
    shard_size: int = 1000
    steps: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By split."""
    jpeg_quality: int | None = None
    """For images that steps have changed. None stores them losslessly, as PNG."""
    tiles: bool = True
    skip_damaged: bool = False
    workers: int = 1
    renders: bool = False
    """Whether every image is stored as its pixel settings make it, even with no steps."""


class Sample(NamedTuple):
    key: str
    name: str
    origin: dict[str, str]
    extension: str
    data: bytes
    label: int | list[int]
    targets: list[float]
    class_name: str
    boxes: list[list[float]]


def write_pack(sources: Mapping[str, Source], target: Path, options: PackOptions) -> dict[str, Any]:
    """Write each split, and return the metadata. `target` appears only once it is whole."""
    pipelines = {split: _pipeline(options.steps.get(split, ())) for split in sources}
    first = next(iter(sources.values()))
    metadata: dict[str, Any] = {
        "format_version": PACK_VERSIONS[first.label_kind],
        "format": "img",
    }
    if metadata["format_version"] >= 3:
        metadata["task"] = first.task
    pixels = first.pixels.non_default_pixels
    if pixels and (first.applied_pixels or any(each.transforms for each in pipelines.values())):
        options, metadata["applied_pixels"] = replace(options, renders=True), pixels
    elif pixels:
        metadata["pixels"] = pixels
    try:
        with building(target) as folder:
            for split, source in sources.items():
                lengths = _pack_split(source, split, pipelines[split], folder, options)
                applied = [*source.applied_steps, *map(repr, pipelines[split].transforms)]
                metadata[f"{split}_length"] = sum(lengths)
                metadata[f"{split}_shard_lengths"] = lengths
                metadata[f"{split}_transform_pipeline"] = applied
                if split != UNLABELLED:
                    metadata["classes"] = source.classes
            shards = (
                file for file in sorted(folder.iterdir()) if file.name.startswith(tuple(sources))
            )
            metadata["files"] = [file.name for file in shards]
            write_text(folder / "metadata.json", json.dumps(metadata, indent=1) + "\n")
    except OSError as error:
        raise DatasetError(
            f"Cannot write {target}: {first_line(error)}. Choose a writable folder with room."
        ) from None
    return metadata


def _pipeline(texts: Sequence[str]) -> Pipeline:
    for text in texts:
        if parse_step(text) is None:
            raise SettingsError(
                f"'{text}' is not a step that can be applied ahead of time. "
                "Use Resize(256), Resize(256, bicubic) or CenterCrop(224), with any size."
            )
    return Pipeline([parse_step(text) for text in texts])


def _pack_split(
    source: Source, split: str, pipeline: Pipeline, folder: Path, options: PackOptions
) -> list[int]:
    parts = even_slices(len(source), options.shard_size)
    write, pattern, kind = WRITERS[options.format]
    lengths, shards = [], []
    with ThreadPoolExecutor(options.workers) as pool:
        samples = in_order(
            pool,
            lambda i: _prepare(source, i, pipeline, options, split != UNLABELLED),
            range(len(source)),
            4 * options.workers,
        )
        shown = progress(samples, len(source), f"Packing {split}", "image")
        for number, part in enumerate(parts):
            path = folder / pattern.format(split=split, number=number, total=len(parts))
            taken = (next(shown) for _ in range(part.start, part.stop))
            lengths.append(write(path, filter(None, taken)))
            sync(path)
            shards.append(path)
    shipped_index.write(folder, split, shards, kind.scan)
    return lengths


def _prepare(
    source: Source, index: int, pipeline: Pipeline, options: PackOptions, is_labelled: bool
) -> Sample | None:
    stored = source.read(np.array([index]))[0]
    try:
        image = decode(stored, source.pixels)
    except CorruptImage as error:
        if options.skip_damaged:
            log.warning(f"Leaving out {source.name(index)}: {error}.")
            return None
        raise CorruptImage(
            f"Cannot pack {source.name(index)}: {error}. Replace it, or pass --skip-damaged."
        ) from None
    boxes = source.boxes(index)
    for step in pipeline.transforms:
        before, image = image.size, step(image)
        if isinstance(step, CenterCrop):
            boxes = _boxes_after_crop(boxes, before, step.frame)
    if pipeline.transforms or (options.renders and not isinstance(stored, Rendered)):
        stored = np.asarray(image)  # without the original's EXIF or colour profile
    is_array = isinstance(stored, np.ndarray)
    data = _encode(stored, options.jpeg_quality) if is_array else bytes(stored)
    if options.tiles and native.kernel():
        data = native.kernel().tile(data, TILE_WIDTH) or data
    origin = dict(zip(ORIGIN_FIELDS, (source.id(index), source.key(index))))
    name = os.path.basename(source.name(index))
    row: Any = source.labels[index] if is_labelled else np.zeros(0)
    label = np.flatnonzero(row).tolist() if row.ndim else int(row)
    title = "" if row.ndim else source.classes[row]
    targets: list[float] = []
    if source.label_kind == "numbers":
        # An older release scans the shards first. With an empty list, it gets to the version.
        label, targets = [], row.tolist()
    key = f"{index:09d}"
    return Sample(
        key, name, origin, extension_for(data), data, label, targets, title, boxes.tolist()
    )


def _boxes_after_crop(
    boxes: np.ndarray, size: tuple[int, int], frame: tuple[int, int]
) -> np.ndarray:
    corners = ((boxes.reshape(-1, 2, 2) - 0.5) * size / frame + 0.5).clip(0, 1)
    return corners[(corners[:, 1] > corners[:, 0]).all(axis=1)].reshape(-1, 4)


def _encode(pixels: np.ndarray, quality: int | None) -> bytes:
    buffer, image = io.BytesIO(), Image.fromarray(pixels)
    if quality is None:
        image.save(buffer, "PNG")
    else:
        image.save(buffer, "JPEG", quality=quality, subsampling=0)
    return buffer.getvalue()


def _write_tar(path: Path, samples: Iterable[Sample]) -> int:
    import webdataset

    count = 0
    with open(path, "wb") as file, webdataset.TarWriter(file, mtime=0) as writer:
        for count, s in enumerate(samples, 1):  # noqa: B007
            note = {"filename": s.name, "bbox": s.boxes[0] if s.boxes else None, "boxes": s.boxes}
            note.update(s.origin)
            if s.targets:
                note["targets"] = s.targets
            is_list = isinstance(s.label, list)
            members = (
                {"json": {**note, "labels": s.label}} if is_list else {"cls": s.label, "json": note}
            )
            writer.write({"__key__": s.key, s.extension: s.data, **members})
    return count


def _write_tfrecord(path: Path, samples: Iterable[Sample]) -> int:
    from tfrecord import TFRecordWriter

    count = 0
    with contextlib.closing(TFRecordWriter(str(path))) as writer:
        for count, s in enumerate(samples, 1):  # noqa: B007
            features: dict[str, Any] = {
                "image/encoded": (s.data, "byte"),
                "image/filename": (os.fsencode(s.name), "byte"),
                **{key: (os.fsencode(text), "byte") for key, text in s.origin.items()},
            }
            if s.targets:
                features[TARGETS_FEATURE] = np.array(s.targets, "<f8").tobytes(), "byte"
            if isinstance(s.label, list):
                features["labels"] = s.label, "int"
            else:
                features["image/class/label"] = s.label + 1, "int"
                features["image/class/synset"] = os.fsencode(s.class_name), "byte"
            corners = {
                k: ([box[i] for box in s.boxes], "float") for i, k in enumerate(BOX_FEATURES)
            }
            writer.write({**features, **corners})
    return count


WRITERS: dict[str, tuple[Callable[[Path, Iterable[Sample]], int], str, ShardFormat]] = {
    "webdataset": (_write_tar, "{split}-{number:06d}.tar", WEBDATASET),
    "tfrecord": (_write_tfrecord, "{split}-{number:05d}-of-{total:05d}", TFRECORD),
}
