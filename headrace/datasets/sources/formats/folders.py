"""Images in a folder per class, with ImageNet's boxes and Kaggle's flat validation folder."""

from __future__ import annotations

import errno
import functools
import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from headrace.datasets.decode import native
from headrace.datasets.decode.pillow import MAX_RECORD_BYTES
from headrace.datasets.parallel import progress
from headrace.datasets.sources import tables
from headrace.datasets.sources.base import Source, Splits
from headrace.datasets.sources.index import Build, Index, Rows, cached_index
from headrace.datasets.sources.splits import SPLIT_WORDS, visible
from headrace.datasets.sources.tree import (
    is_image,
    require_live_links,
    split_folders,
    subfolders,
    walk,
)
from headrace.errors import CorruptImage, DatasetError, first_line, some_of

log = logging.getLogger(__name__)

BOX_FILE = "imagenet_2012_bounding_boxes.csv"
SOLUTION_FILE = "loc_val_solution.csv"
KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")
UNREAD_NOTE = "Files of other kinds are left out; convert or rename any that are images"
LISTING_THREADS = 8


def read_files(paths: Sequence[bytes]) -> list[Any]:
    found = native.read_spans([(path, 0, -1) for path in paths])
    return [_unreadable(each) if isinstance(each, int) else each for each in found]


class FolderSource(Source):
    format = "folder"

    def __init__(self, root: Path, folder: Path, index: Index) -> None:
        self.path, self._folder, self._index = str(root), os.fsencode(folder) + b"/", index
        self.class_folders = folder
        self.classes, self.notes = index.facts["classes"], tuple(index.facts["notes"])

    @property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return self._index.labels

    def name(self, index: int) -> str:
        return os.fsdecode(self._folder + self._index.name(index))

    def boxes(self, index: int) -> np.ndarray:
        return self._index.boxes(index)

    def read(self, indices: np.ndarray) -> list[Any]:
        return read_files([self._folder + self._index.name(i) for i in indices.tolist()])


class FileList(Source):
    """Unlabelled images: the files given, and those at any depth in the folders given."""

    format = "files"

    def __init__(self, paths: Sequence[str]) -> None:
        self._files: list[str] = []
        unread: list[str] = []
        for path in paths:
            if not os.path.exists(path):
                raise DatasetError(f"{path} does not exist. Check the path.")
            try:
                self._files += walk(path, unread, Build(Path())) if os.path.isdir(path) else [path]
            except OSError as error:
                raise DatasetError(
                    f"Cannot open {error.filename}: {first_line(error)}. Check its permissions."
                ) from None
        if unread:
            log.warning(f"{UNREAD_NOTE}: {some_of(unread, 3)}.")
        if not self._files:
            raise DatasetError(f"There are no images in {some_of(paths)}. Give files or folders.")
        self.path, self.classes = some_of(paths), [""]
        self.labels = np.zeros(len(self._files), np.int32)

    def name(self, index: int) -> str:
        return self._files[index]

    def id(self, index: int) -> str:
        return self._files[index]

    def read(self, indices: np.ndarray) -> list[Any]:
        return read_files([os.fsencode(self._files[i]) for i in indices.tolist()])


def find(root: Path) -> Splits:
    base = root / KAGGLE_IMAGES if (root / KAGGLE_IMAGES).is_dir() else root
    if not base.is_dir():
        return {}
    require_live_links(base)
    if not subfolders(base):
        return {}
    folders, others = split_folders(base)
    return {
        split: functools.partial(_open, root, base, folders, others, split) for split in folders
    }


def _open(
    root: Path, base: Path, folders: dict[str, Path], others: list[str], split: str
) -> Source:
    folder = folders[split]
    training = folders.get("train", folder)
    for each in {folder, training}:
        require_live_links(each)
    classes = sorted(map(_class_name, subfolders(training)))
    box_file = _find_file(BOX_FILE, [root, base])
    solution = _find_file(SOLUTION_FILE, [base, *list(base.parents)[:3]])

    def scan(build: Build) -> Iterator[Rows]:
        build.facts.update(classes=classes, notes=[])
        for path in filter(None, (folder, box_file, solution)):
            build.watch(path)
        boxes = tables.read_boxes(box_file) if box_file else {}
        flat = split != "train" and not subfolders(folder)
        boxed = 0
        for rows in (
            _scan_flat(folder, classes, solution) if flat else _scan(folder, classes, split, build)
        ):
            rows.boxes = [_boxes_of(f"{folder.name}/{name}", boxes) for name in rows.names]
            boxed += sum(map(bool, rows.boxes))
            yield rows
        if box_file and split == "train" and not boxed:
            build.facts["notes"].append(f"{box_file} names none of the images in {folder}.")

    index = cached_index(str(folder), [split, classes, str(box_file), str(solution)], scan)
    source = FolderSource(root, folder, index)
    if not len(source):
        raise DatasetError(
            f"{folder} holds no class folders with images in them. Put each class's images in a "
            f"folder of its own, as in {folder / 'cats' / '1.jpg'}."
        )
    if others and split == min(folders):
        source.notes += (f"These folders of {base} are left out: {some_of(others)}.",)
    for note in source.notes:
        log.warning(note)
    return source


def _scan(folder: Path, classes: list[str], split: str, build: Build) -> Iterator[Rows]:
    labels = {name: label for label, name in enumerate(classes)}
    names = sorted(subfolders(folder), key=_class_name)
    left_out = [e.path for e in visible(folder) if not e.is_dir() and is_image(e.name)]
    unread: list[str] = []
    empty, divided = [], []
    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        listings = pool.map(lambda name: walk(str(folder / name), unread, build), names)
        for name, files in zip(names, progress(listings, len(names), f"Indexing {split}", "class")):
            if not files:
                empty.append(name)
            elif _class_name(name) not in labels:
                raise DatasetError(
                    f"{folder / name} is a class that the training split does not have. "
                    "Rename it, remove it, or add training images for it."
                )
            else:
                relative = [file[len(str(folder)) + 1 :] for file in files]
                if _has_splits(relative):
                    divided.append(str(folder / name))
                yield Rows(relative, [labels[_class_name(name)]] * len(files))
    notes = {
        "Images outside any class folder are left out": left_out,
        UNREAD_NOTE: sorted(unread),
        f"These classes of {folder} have no images": empty if split == "train" else [],
        "Each of these is read as one class, though it holds splits of its own": divided,
    }
    build.facts["notes"] += [
        f"{note}: {some_of(items, 3)}." for note, items in notes.items() if items
    ]


def _has_splits(files: Sequence[str]) -> bool:
    """Whether one class's files lie in both a train/ and a val/ or test/."""
    found = {SPLIT_WORDS.get(file.split("/", 2)[1].lower()) for file in files} - {None}
    return "train" in found and len(found) > 1


def _scan_flat(folder: Path, classes: list[str], solution: Path | None) -> Iterator[Rows]:
    names = [entry.name for entry in visible(folder) if is_image(entry.name)]
    if names and solution is None:
        raise DatasetError(
            f"{folder} holds images but no class folders, so their labels are unknown. Sort them "
            "into a folder per class, or put LOC_val_solution.csv beside it."
        )
    answers = tables.read_solution(solution) if solution else {}
    labels = {name.casefold(): label for label, name in enumerate(classes)}
    found = {name: answers.get(tables.file_key(name), "") for name in names}
    for name, answer in found.items():
        if answer.casefold() not in labels:
            problem = f"the unknown class {answer}" if answer else "no class"
            raise DatasetError(f"{solution} gives {problem} for {name}. Fix that row.")
    yield Rows(names, [labels[answer.casefold()] for answer in found.values()])


def _boxes_of(relative_path: str, boxes: dict[str, list[list[float]]]) -> list[list[float]]:
    """The table may name an image by any ending of its path."""
    parts = tables.file_key(relative_path).split("/") if boxes else []
    endings = ("/".join(parts[i:]) for i in range(len(parts)))
    return next((boxes[ending] for ending in endings if ending in boxes), [])


def _find_file(name: str, folders: Sequence[Path]) -> Path | None:
    readable = (folder for folder in folders if os.access(folder, os.R_OK))
    found = (folder / n for folder in readable for n in os.listdir(folder) if n.lower() == name)
    return next(found, None)


def _class_name(folder_name: str) -> str:
    return unicodedata.normalize("NFC", folder_name)  # macOS may spell accents the other way


def _unreadable(code: int) -> CorruptImage:
    if code == errno.EFBIG:
        return CorruptImage(f"it is over the limit of {MAX_RECORD_BYTES:,} bytes")
    if code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # the machine's fault, not the image's
        raise DatasetError(f"Cannot read images: {os.strerror(code)}. Use fewer workers.")
    return CorruptImage(f"it cannot be read ({os.strerror(code)})")
