"""WebDataset: tar files in which the members that share a key form a sample."""

from __future__ import annotations

import contextlib
import io
import json
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, Dict

from headrace.config.sections.data import DataSpec
from headrace.datasets.decode.pillow import EXTENSIONS, decode_tensor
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
from headrace.datasets.sources.splits import is_clutter
from headrace.datasets.sources.tables.boxes import checked_box
from headrace.errors import CorruptImage, DatasetError, first_line
from headrace.storage import Location, unpacking
from headrace.storage.tars import FAULTS, SmallReads, TarStorage, members_of

LABEL_MEMBERS = ("cls", "cls2", "class", "label")
LABEL_KEYS = ("label", "cls", "class", "class_id", "target")
TENSORS = ("pth", "npy")
PEEKED_BYTES = 1 << 20
SHARD_NAME = re.compile(r"(?i)((train|val\w*|test|shard|data)[-_.]?\d+|(?<![a-z\d])000\d+)\.t")
PICKLES = ("pyd", "pkl", "pickle")

Members = Dict[str, tarfile.TarInfo]


def find(root: Location, spec: DataSpec) -> Splits:
    return find_shards(WEBDATASET, root, spec)


def is_webdataset(shard: Location) -> bool:
    """And not an archive of folders. Unless its name tells, its members do: the first few if they
    can, since to list them all it may have to be unpacked."""
    if SHARD_NAME.search(shard.name):
        return True
    start = shard.read_start(PEEKED_BYTES)
    unpacker, peeked = unpacking.unpacker_for(start), {}
    with contextlib.suppress(*FAULTS, OSError, EOFError, zlib.error, lzma.LZMAError):
        stream = io.BytesIO(next(unpacker(io.BytesIO(start)), b"") if unpacker else start)
        for member in members_of(SmallReads(stream)):
            stream.seek(member.offset_data)
            peeked[member.name] = stream.read(member.size)
    if _has_label_members(peeked, peeked.__getitem__):
        return True
    inside = TarStorage(shard)
    top, names = Location(inside, "/"), inside.names()
    return not names or _has_label_members(names, lambda name: (top / name).read_start(1 << 20))


def _has_label_members(names: Collection[str], read: Callable[[str], bytes]) -> bool:
    def key(name: str) -> str:
        return re.sub(r"\.[^/]*$", "", name)

    kinds = {name: name.rpartition(".")[2].lower() for name in names}
    images = {key(name) for name in names if kinds[name] in (*EXTENSIONS, *TENSORS, *PICKLES)}
    beside = [name for name in names if kinds[name] not in EXTENSIONS and key(name) in images]
    if any(kinds[name] in LABEL_MEMBERS for name in beside):
        return True
    with contextlib.suppress(ValueError, TypeError, RecursionError, StopIteration):
        note = json.loads(read(next(name for name in beside if kinds[name] == "json")))
        return not {*LABEL_KEYS, "labels"}.isdisjoint(note)
    return False


def _scan(stream: IO[bytes], shard: Location) -> Rows:
    rows, file = Rows(), SmallReads(stream)
    try:
        for key, members in _samples(list(members_of(file)), shard):
            _add_sample(rows, file, members, f"Sample {key} of {shard}")
    except FAULTS as error:
        raise corrupt_shard(shard, first_line(error)) from None
    return rows


def _samples(members: list[tarfile.TarInfo], shard: Location) -> list[tuple[str, Members]]:
    """In the order of their first members, which need not be next to the others."""
    samples: list[tuple[str, Members]] = []
    latest: dict[str, Members] = {}
    files: dict[str, tarfile.TarInfo] = {}
    for member in members:
        files[member.name] = member
        *folders, file_name = (part for part in f"_/{member.name}".split("/") if part != ".")
        stem, _, extension = file_name.partition(".")
        if member.isdir() or not extension or any(map(is_clutter, [*folders, file_name])):
            continue
        if member.islnk() and member.linkname in files:  # tar stores a repeated file once
            original = files[member.linkname]
            member.offset_data, member.size = original.offset_data, original.size
        elif not member.isreg() or member.issparse():
            raise DatasetError(
                f"{member.name} in {shard} is a link or a special file. Write the shard again "
                "with the files themselves (tar --dereference)."
            )
        key, extension = "/".join([*folders[1:], stem]), extension.lower()
        if key not in latest or extension in latest[key]:
            samples.append((key, {}))
            latest[key] = samples[-1][1]
        latest[key][extension] = member
    return samples


def _of_kind(members: Members, kinds: Any) -> list[tarfile.TarInfo]:
    """`a.jpg` outranks `a.mask.png`."""
    plain = [member for extension, member in members.items() if extension in kinds]
    return plain or [m for extension, m in members.items() if extension.split(".")[-1] in kinds]


def _add_sample(rows: Rows, file: SmallReads, members: Members, place: str) -> None:
    images = (
        _of_kind(members, EXTENSIONS)
        or _of_kind(members, TENSORS[:1])
        or _of_kind(members, TENSORS)
    )
    notes = [_json(file, member, place) for member in _of_kind(members, ("json",))]
    note = notes[0] if notes and isinstance(notes[0], dict) else {}
    labels: list[Any] = [_text(file, member) for member in _of_kind(members, LABEL_MEMBERS)]
    labels += [note[key] for key in LABEL_KEYS if note.get(key) is not None]
    if not labels and isinstance(note.get("labels"), list):
        labels = [note["labels"]]
    if labels == [[]] and isinstance(note.get("targets"), list):
        rows.targets += [float(str(value)) for value in note["targets"]]
        labels = [0]
    pickled = _of_kind(members, PICKLES)
    if not (images or labels or pickled):
        return  # such as a README
    if len(images) != 1 or not labels:
        problem = "no label" if len(images) == 1 else f"{len(images) or 'no'} images"
        never = " Pickled members are never opened." if pickled else ""
        raise DatasetError(
            f"{place} has {problem} (its members end in {', '.join(members)}). Each sample needs "
            f'one image, and a .cls member or a "label" in its .json.{never}'
        )
    is_list = labels[0] is note.get("labels")
    numbers = [_label(each, place) for each in (labels[0] if is_list else labels[:1])]
    for number in numbers or [0]:
        check_record(images[0].size, number, place)
    origin = [str(note[key]) for key in ORIGIN_FIELDS if key in note]
    rows.names.append(ID_MARK.join([images[0].name, *origin]))
    rows.labels.append(numbers if is_list else numbers[0])
    rows.offsets.append(images[0].offset_data)
    rows.sizes.append(images[0].size)
    rows.boxes.append(list(_boxes(note.get("boxes") or note.get("bbox"), place)))


def _text(file: SmallReads, member: tarfile.TarInfo) -> str:
    file.seek(member.offset_data)
    return file.read(member.size).decode("utf-8-sig", errors="replace")


def _json(file: SmallReads, member: tarfile.TarInfo, place: str) -> Any:
    try:
        return json.loads(_text(file, member))
    except ValueError as error:
        raise DatasetError(f"{place} has bad JSON ({error}). Write the shard again.") from None


def _label(value: Any, place: str) -> int:
    try:
        if float(value).is_integer():
            return int(float(value))
    except (TypeError, ValueError):
        pass
    raise DatasetError(
        f"{place} has the label {str(value)[:40]!r}. Write the shard with class numbers from 0."
    )


def _boxes(value: Any, place: str) -> Iterator[list[float]]:
    if value:
        several = isinstance(value, list) and isinstance(value[0], list)
        for box in value if several else [value]:
            yield from checked_box(box, place)


def _extract(data: memoryview, name: str, shard: Location) -> Any:
    if name[-4:].lower() != ".pth":
        return data
    try:
        return decode_tensor(data)
    except CorruptImage as error:
        return error


def _is_plain(start: bytes) -> bool:
    return start[257:262] == b"ustar"


WEBDATASET = ShardFormat("webdataset", r"\.tar|\.tgz|\.tbz2|\.txz", _is_plain, _scan, _extract)
