"""TFRecord files of `tf.train.Example`, in ImageNet's style or in TFDS's.

A record is its length, the length's checksum, its data, and the data's checksum. Both are checked
when a file is indexed, and the data's again on every read.
"""

from __future__ import annotations

import os
import struct
from typing import IO, Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.base import Splits
from headrace.datasets.sources.files import ID_MARK
from headrace.datasets.sources.formats.shards import (
    ORIGIN_FIELDS,
    ShardFormat,
    check_record,
    corrupt_shard,
    find_shards,
)
from headrace.datasets.sources.index import Rows
from headrace.datasets.sources.tables.boxes import checked_box
from headrace.errors import DatasetError, some_of
from headrace.storage import Location

IMAGE_FEATURES = ("image/encoded", "image", "image_raw")
LABEL_FEATURES = {"image/class/label": 1, "label": 0, "class": 0}
"""With the number from which each counts."""
TARGETS_FEATURE = "targets/float64"
"""Little-endian bytes, since an Example's own floats have 32 bits."""
CLASS_NAME_FEATURES = ("image/class/synset", "image/class/text")
FILE_NAME_FEATURES = ("image/filename", "file_name")
BOX_FEATURES = [f"image/object/bbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax")]
HEADER, FOOTER = 12, 4


def find(root: Location, spec: DataSpec) -> Splits:
    splits = find_shards(TFRECORD, root, spec)
    if splits:
        _example_type()  # imported once here, and not in each indexing process
    return splits


def _example_type() -> Any:
    from tfrecord import example_pb2

    return example_pb2.Example


def _is_sound(block: Any) -> bool:
    """Whether the last four bytes are the masked CRC-32C of the others."""
    import crc32c

    crc = crc32c.crc32c(block[:-FOOTER])
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return struct.pack("<I", masked) == block[-FOOTER:]


def _features(record: memoryview, shard: Location, name: str) -> Any:
    from google.protobuf.message import DecodeError

    if not _is_sound(record):
        raise corrupt_shard(shard, f"{name} fails its checksum")
    try:
        return _example_type().FromString(bytes(record[:-FOOTER])).features.feature
    except (DecodeError, UnicodeDecodeError):
        raise corrupt_shard(shard, f"{name} is not a tf.train.Example") from None


def _first(features: Any, names: Any) -> bytes | None:
    lists = (features[name].bytes_list.value for name in names if name in features)
    return next((values[0] for values in lists if values), None)


def _scan(file: IO[bytes], shard: Location) -> Rows:
    rows, length = Rows(), file.seek(0, os.SEEK_END)
    file.seek(0)
    while header := file.read(HEADER):
        name = f"record {len(rows.labels)}"
        if len(header) == HEADER and not _is_sound(header):
            raise corrupt_shard(shard, f"the length of {name} fails its checksum")
        offset, size = file.tell(), int.from_bytes(header[:8], "little") + FOOTER
        check_record(size if len(header) == HEADER else 0, 0, f"In {shard}, {name}")
        if len(header) < HEADER or offset + size > length:
            raise corrupt_shard(shard, f"it was cut short in {name}")
        _add_sample(rows, _features(memoryview(file.read(size)), shard, name), name, shard)
        rows.offsets.append(offset)
        rows.sizes.append(size)
    return rows


def _add_sample(rows: Rows, features: Any, name: str, shard: Location) -> None:
    place, present = f"In {shard}, {name}", sorted(features)
    keys = [key for key in LABEL_FEATURES if key in present and features[key].int64_list.value]
    targets = None if keys else _first(features, [TARGETS_FEATURE])
    if _first(features, IMAGE_FEATURES) is None or not (keys or "labels" in present):
        raise DatasetError(
            f"{place} lacks an image or a label; it has {some_of(present, 8) or 'nothing'}. Name "
            "them image/encoded and image/class/label, or image and label."
        )
    stored = features[keys[0]].int64_list.value[:1] if keys else features["labels"].int64_list.value
    for number in stored:
        check_record(0, number, place)
    label: Any = stored[0] - LABEL_FEATURES[keys[0]] if keys else list(stored)
    if targets:
        rows.targets += struct.unpack_from(f"<{len(targets) // 8}d", targets)
        label = 0
    corners = [
        list(features[key].float_list.value) if key in present else [] for key in BOX_FEATURES
    ]
    if len({len(values) for values in corners}) > 1:
        raise DatasetError(f"{place} has box lists of unequal lengths. Write the file again.")
    class_name = _first(features, CLASS_NAME_FEATURES)
    if class_name and keys:
        rows.class_names.add((label, class_name.decode(errors="replace")))
    name = (_first(features, FILE_NAME_FEATURES) or b"").decode(errors="replace") or name
    origin = filter(None, (_first(features, [key]) for key in ORIGIN_FIELDS))
    rows.names.append(ID_MARK.join([name, *map(os.fsdecode, origin)]))
    rows.labels.append(label)
    rows.boxes.append([box for values in zip(*corners) for box in checked_box(values, place)])


def _extract(record: memoryview, name: str, shard: Location) -> Any:
    return memoryview(_first(_features(record, shard, name), IMAGE_FEATURES) or b"")


def _is_plain(start: bytes) -> bool:
    return len(start) >= HEADER and _is_sound(start[:HEADER])


TFRECORD = ShardFormat("tfrecord", r"\d+-of-\d+|\.tfrec(?:ords?)?", _is_plain, _scan, _extract)
