"""Images of one size in an array, paired with their labels by the arrays' names and lengths."""

from __future__ import annotations

import functools
import io
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources import tree
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.formats.array_files import ARRAY_FILE, Array, Mapped, arrays_in
from headrace.datasets.sources.formats.pixel_tables import image_shape, read_pixel_table
from headrace.datasets.sources.numbers import target_names
from headrace.datasets.sources.splits import UNLABELLED, split_in, split_named, visible
from headrace.datasets.sources.tables.columns import SPLIT_TITLES, Columns
from headrace.datasets.sources.tables.labels import read_labels, read_targets, usual_spellings
from headrace.datasets.sources.tables.table import NUMBER
from headrace.errors import DatasetError, some_of
from headrace.storage import Location, is_url, locate

log = logging.getLogger(__name__)

MOST_FILES = 64
"""More are an array for each image."""
STRAY_IMAGES = 10
"""Fewer, beside the arrays, are illustrations."""
MOST_BANDS = 16
FOR_TABLES: Sequence[str] = ("split_column", "label_separator", "uncertain")
LABELS = re.compile(r"(?i)label|target|class|(?<![a-z])(y|lbls?|ans)(?![a-z])|y(train|val|test)")
CLASS_NAMES = re.compile(r"(?i)classes|names|categories")
NOT_LABELS = re.compile(r"(?i)(?<![a-z])(ids?|index|indices|files?|filenames|paths?)(?![a-z])")
NOT_IMAGES = re.compile(r"(?i)mask|seg|feature|embedding|weight|kernel")


@dataclass
class Part:
    """Images, and what their file says of them."""

    name: str
    split: str
    images: Mapped
    labels: np.ndarray | None
    """A number or a name for each image, or a row of flags or of targets."""
    titles: Sequence[str] = ()
    """Of such a row's columns, or of the classes that the numbers stand for."""
    rows: np.ndarray | None = None
    """Those of `images` that it has, if not all."""
    notes: Sequence[str] = ()


class ArraySource(Source):
    format = "array"

    def __init__(self, root: Location, name: str, images: Mapped) -> None:
        self.path, self._name, self._images = str(root), name, images

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        """NHWC."""
        values = self._images.open()
        if values.ndim == 2:
            return values.reshape(len(values), *image_shape(values.shape[1]) or ())
        is_planar = values.ndim == 4 and values.shape[1] < values.shape[3] > 4
        return values.transpose(0, 2, 3, 1) if is_planar else values.reshape(*values.shape[:3], -1)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_pixels"}

    def name(self, index: int) -> str:
        return f"{self.path}, image {index} of {self._name}"

    def read(self, indices: np.ndarray) -> list[Any]:
        """Any but 8-bit grey or colour is given as a .npy file, so that pixel settings apply."""
        stacked = self.stacked(indices)
        return list(map(_as_file, self._pixels[indices]) if stacked is None else stacked)

    def stacked(self, indices: np.ndarray) -> np.ndarray | None:
        pixels = self._pixels
        if pixels.dtype != np.uint8 or pixels.shape[3] not in (1, 3):
            return None
        chosen = pixels[indices]
        if pixels.shape[3] == 3:
            return np.ascontiguousarray(chosen)
        colour = np.empty((chosen.size, 3), np.uint8)
        colour[:, 0] = colour[:, 1] = colour[:, 2] = chosen.reshape(-1)  # thrice as fast as repeat
        return colour.reshape(*chosen.shape[:3], 3)


def _as_file(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(pixels))
    return file.getvalue()


def find(root: Location, spec: DataSpec) -> Splits:
    if spec.data_version < 3 or (root.is_dir() and spec.data != "array" and _has_images(root)):
        return {}
    files = dict(_files(root, "", 2)) if root.is_dir() else {root.name: root}
    if len(files) > MOST_FILES:
        return {}
    parts, unread = list(_array_parts(root, files, spec)), FOR_TABLES
    if not parts:
        tables = [name for name in files if name.lower().endswith((".csv", ".tsv"))]
        tables = [name for name in tables if (spec.image_column or "") in name] or tables
        parts = [part for name in tables for part in _table_parts(files[name], name, spec)]
        unread = ("labels",)
    for name in (name for name in unread if parts and getattr(spec, name)):
        raise DatasetError(f"{name} does not apply to the arrays of {root}. Remove that setting.")
    by_split: dict[str, Part] = {}
    for part in parts:
        if (other := by_split.setdefault(part.split, part)) is not part:
            raise DatasetError(
                f"{root} has two sets of {part.split} images: {other.name} and {part.name}. Give "
                "one file as the path, or give a word of one's name as image_column."
            )
    return {split: functools.partial(_open, root, by_split, split, spec) for split in by_split}


def _has_images(root: Location) -> bool:
    if sum(tree.is_image(entry.name) for entry in visible(root)) >= STRAY_IMAGES:
        return True
    return any(tree.first_image(root / name) for name in tree.subfolders(root))


def _files(folder: Location, prefix: str, depth: int) -> Iterator[tuple[str, Location]]:
    """Of a file that has been unpacked beside itself, only the plain one."""
    entries = visible(folder) if folder.is_readable() else []
    plain = {_unpacked_name(e.name) for e in entries if not e.is_dir() and e.name[-3:] != ".gz"}
    for entry in entries:
        name = entry.name
        if entry.is_dir():
            yield from _files(folder / name, f"{prefix}{name}/", depth - 1) if depth else ()
        elif not (name.endswith(".gz") and _unpacked_name(name[:-3]) in plain) and (
            ARRAY_FILE.search(name) or name.lower().endswith((".csv", ".tsv"))
        ):
            yield prefix + name, folder / name


def _unpacked_name(name: str) -> str:
    return name.replace(".idx", "-idx")


def _split_of(name: str) -> str | None:
    spaced = re.sub(r"(?i)(?<![a-z])[xy](?=train|val|test)", " ", name).replace("t10k", "test")
    return split_in(spaced) or split_in(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))  # testX


def _array_parts(root: Location, files: dict[str, Location], spec: DataSpec) -> Iterator[Part]:
    # Kaggle's MNIST has each file twice.
    distinct = {(_unpacked_name(f.name), _split_of(n), f.size()): n for n, f in files.items()}
    arrays = [a for n in distinct.values() if ARRAY_FILE.search(n) for a in arrays_in(files[n], n)]
    images = [array for array in arrays if _holds_images(array)]
    if spec.image_column:
        images = [array for array in images if spec.image_column.lower() in array.name.lower()]
    else:
        images = [each for each in images if not NOT_IMAGES.search(_own_name(each))] or images
        images = [each for each in images if len(each.shape) > 2] or images
    others = [array for array in arrays if array not in images] + _labels_beside(root, spec, arrays)
    splits = [array for array in others if _holds_splits(array)]
    others = [array for array in others if array not in splits]
    labels = [_labels_for(array, others, spec) for array in images]
    is_unlabelled = root.is_file() and len(arrays) == len(images) == 1 and not any(labels)
    is_read = any(labels) or is_unlabelled
    if arrays and not is_read and (root.is_file() or not tree.first_image(root)):
        pickled = " Python objects are never unpickled." * any(a.dtype.hasobject for a in arrays)
        raise DatasetError(
            f"{root} has {some_of(arrays, 6)}. It needs an array of images, as N × height × width "
            f"(× channels), and one of N labels.{pickled}"
        )
    lists = [a for a in others if a.dtype.kind in "SUO" and len(a.shape) == 1 and a not in labels]
    lists = [array for array in lists if CLASS_NAMES.search(_own_name(array))]
    names = _texts(lists[0].values()).tolist() if lists and any(labels) else []
    for array, own in zip(images, labels) if is_read else ():
        _require_pictures(array)
        split, mapped = _split_of(array.name) or "train", array.mapped()
        assert isinstance(mapped, Mapped)
        values = _as_labels(own.values()) if own else None
        given = [each for each in splits if each.shape == array.shape[:1]]
        if values is None or not given or len(images) > 1:
            yield Part(array.name, split if own else UNLABELLED, mapped, values, names)
            continue
        places = np.array([split_named(text) for text in _texts(given[0].values())])
        for split in dict.fromkeys(places.tolist()):
            rows = np.flatnonzero(places == split)
            yield Part(array.name, split, mapped, values[rows], names, rows)


def _holds_splits(array: Array) -> bool:
    is_text = array.dtype.kind in "SUO" and len(array.shape) == 1
    is_titled = _own_name(array).lower().rstrip("s") in SPLIT_TITLES
    return is_text and is_titled and all(map(split_named, {*_texts(array.values())}))


def _own_name(array: Array) -> str:
    """Without its file's, unless that is all that it has."""
    name = re.sub(r"/arr_0$", "", array.name).rpartition("/")[2]
    return ARRAY_FILE.sub("", name)


def _holds_images(array: Array) -> bool:
    shape = array.shape
    if array.dtype.kind not in "uifb" or len(shape) < 2 or not all(shape):
        return False
    if len(shape) == 2:
        return bool(image_shape(shape[1])) and not LABELS.search(_own_name(array))
    return sum(side > 1 for side in shape[1:]) > 1


def _require_pictures(array: Array) -> None:
    sides = array.shape[1:]
    if len(sides) > 3 or (len(sides) == 3 and min(sides[0], sides[2]) > MOST_BANDS):
        raise DatasetError(
            f"{array} holds volumes or videos, which are not supported. Save slices of them, as "
            "N × height × width."
        )


def _labels_beside(root: Location, spec: DataSpec, own: Sequence[Array]) -> list[Array]:
    """From the file that `labels` gives; or for a file of one array, from those beside it."""
    folder = root if root.is_dir() else root.parent
    if spec.labels and own:
        is_own = is_url(spec.labels) or os.path.isfile(spec.labels)
        file = locate(spec.labels, spec) if is_own else folder / spec.labels
        if not (ARRAY_FILE.search(file.name) and file.is_file()):
            raise DatasetError(f"labels is {file}. For an array of images, give an array file.")
        return arrays_in(file, file.name)
    if root.is_dir() or len(own) != 1:
        return []
    beside = (item for item in _files(folder, "", 0) if LABELS.search(item[0]) and item[1] != root)
    return [a for name, file in beside if ARRAY_FILE.search(name) for a in arrays_in(file, name)]


def _labels_for(images: Array, others: Sequence[Array], spec: DataSpec) -> Array | None:
    found = [each for each in others if each.shape[:1] == images.shape[:1]]
    found = [each for each in found if sum(side > 1 for side in each.shape[1:]) < 2]
    found = [each for each in found if _split_of(each.name) in (_split_of(images.name), None)]
    if spec.labels:
        found = [each for each in found if each.file.name == os.path.basename(spec.labels)]
    for word in spec.label_column:
        found = [each for each in found if word.lower() in each.name.lower()]
        whole = re.compile(rf"(?i)(?<![a-z]){re.escape(word)}(?![a-z])").search
        found = [each for each in found if whole(_own_name(each))] or found
    found = [each for each in found if _split_of(each.name) == _split_of(images.name)] or found
    named = [each for each in found if LABELS.search(_own_name(each))]
    found = named or [e for e in found if spec.label_column or not NOT_LABELS.search(_own_name(e))]
    # Of several sets in one folder, as EMNIST has, the one whose name starts as the images' does.
    shared = [_shared_start(images.name, each.name) for each in found]
    found = [each for each, length in zip(found, shared) if length == max(shared)]
    found = list({each.name: each for each in found}.values())
    if len(found) > 1:
        raise DatasetError(
            f"The labels of {images.name} could be {some_of(found)}. Give a word of one's name as "
            "label_column."
        )
    return found[0] if found else None


def _shared_start(name: str, other: str) -> int:
    """In whole words."""
    pairs = zip(*(re.split(r"[\W_]", each) for each in (name, other)))
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _as_labels(values: np.ndarray) -> np.ndarray:
    rows = (_texts(values) if values.dtype.kind in "SUO" else values).reshape(len(values), -1)
    return rows[:, 0] if rows.shape[1] == 1 else rows


def _texts(values: np.ndarray) -> np.ndarray:
    items = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.flat)
    return np.array([str(item) for item in items], object).reshape(values.shape)


def _table_parts(file: Location, name: str, spec: DataSpec) -> Iterator[Part]:
    found = read_pixel_table(file, spec)
    if not found:
        return
    images, image, table = found
    own_split = split_in(name) or "train"
    columns = Columns(table, replace(spec, image_column=None), [image], own_split == "test")
    chosen = [] if columns.lacks_stated and own_split == "test" else columns.labels()
    if not chosen:
        yield Part(name, UNLABELLED, images, None)
        return
    labels = read_labels(table, chosen, spec)
    notes, kept = list(filter(None, [columns.note, labels.note])), np.ones(len(table), bool)
    usual = {} if labels.classes else usual_spellings(itertools.chain(*labels.rows), notes)
    labels = labels._replace(rows=[tuple(usual.get(n, n) for n in row) for row in labels.rows])
    if not (table.names or labels.titles) and _may_end_in_labels(images, table.columns[0]):
        notes.append(
            f"{file} has no header, so its first column is the label, though its last looks more "
            "like one. If it is, add a header: pixel0, pixel1 and so on, and then label."
        )
    if labels.titles:
        titles, values = labels.classes, np.array(read_targets(table, labels, range(len(table))))
    elif labels.multi_label or labels.classes:
        titles = labels.classes or sorted({label for row in labels.rows for label in row})
        values = np.array([[title in row for title in titles] for row in labels.rows])
    else:
        titles, values = (), np.array(["".join(row) for row in labels.rows], object)
        kept = values != ""
    kept[list(labels.skipped)] = False
    if not kept.all():
        notes.append(f"{(~kept).sum():,} rows of {file} have no label, and are left out.")
    splits = np.array([each or own_split for each in columns.splits or [None] * len(table)])
    for split in dict.fromkeys(splits[kept].tolist()):
        rows = np.flatnonzero(kept & (splits == split))
        yield Part(name, split, images, values[rows], titles, rows, notes)


def _may_end_in_labels(images: Mapped, firsts: Sequence[str]) -> bool:
    """A corner is mostly of one level, or else has more levels than there are classes."""
    first, counts = len({*firsts}), np.unique(images.open()[:, -1], return_counts=True)[1]
    varies = counts.max() < 0.9 * len(firsts) and all(map(NUMBER.fullmatch, firsts))
    return varies and (first == 1 or first > len(counts))


def _open(root: Location, parts: dict[str, Part], split: str, spec: DataSpec) -> Source:
    part = parts[split]
    source: Source = ArraySource(root, part.name, part.images)
    source.classes, source.labels = [""], np.zeros(part.images.shape[0], np.int32)
    source = source if part.rows is None else source.subset(part.rows)
    source.notes = tuple(part.notes)
    if part.labels is not None:
        every = [each.labels for each in parts.values() if each.labels is not None]
        _label(source, part, every, spec)
    for note in source.notes:
        log.warning(note)
    return source


def _label(source: Source, part: Part, every: Sequence[np.ndarray], spec: DataSpec) -> None:
    """`every` split's labels decide the classes, so that the splits number them alike."""
    labels, titles = part.labels, list(part.titles)
    assert labels is not None
    is_numeric = labels.dtype.kind in "uifb"
    if len({(each.shape[1:], each.dtype.kind == "O") for each in every}) > 1:
        raise DatasetError(f"The splits of {source.path} have labels of different kinds.")
    if is_numeric and not np.isfinite(labels).all():
        raise DatasetError(f"Some labels of {part.name} in {source.path} are not finite numbers.")
    if is_numeric and spec.label_kind == "numbers":
        source.task, source.labels = spec.task, labels.reshape(len(labels), -1).astype(np.float64)
        width = source.labels.shape[1]
        source.classes = titles if len(titles) == width else target_names(width)
    elif labels.ndim == 2:
        values = set(np.unique(np.concatenate(every)).tolist())
        if not (values <= {0, 1} or values == {-1, 1}):
            raise DatasetError(
                f"Each image of {part.name} in {source.path} has {labels.shape[1]} labels, which "
                "are not flags of 0 and 1. To predict numbers, give --task regression."
            )
        is_one_hot = all(((each == 1).sum(axis=1) == 1).all() for each in every)
        source.labels = labels.argmax(1).astype("i4") if is_one_hot else (labels == 1).view("u1")
        width = labels.shape[1]
        source.classes = titles if len(titles) == width else list(map(str, range(width)))
    else:
        distinct = np.unique(np.concatenate(every)).tolist()
        if not is_numeric and all(map(NUMBER.fullmatch, distinct)):
            distinct.sort(key=lambda text: float(text.replace(",", ".")))
        numbers = {value: number for number, value in enumerate(distinct)}
        source.labels = np.array([numbers[value] for value in labels.tolist()], np.int32)
        names = [f"{value:.8g}" if isinstance(value, float) else str(value) for value in distinct]
        is_named = is_numeric and {*names} <= {*map(str, range(len({*titles})))}
        source.classes = [titles[int(name)] for name in names] if is_named else names
