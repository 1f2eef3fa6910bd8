"""Reading single rows of Parquet files.

Local images that are stored uncompressed are read where they lie. Any other row group can only be
decoded whole. So it is decoded once, into the disk cache, from where its images are read.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import itertools
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from headrace.datasets.parallel import in_processes, indexing_workers, progress
from headrace.datasets.sources.base import Source, unreadable_shard
from headrace.datasets.sources.files import as_stored
from headrace.datasets.sources.formats.parquet_schema import (
    contents_of,
    images_in,
    open_parquet,
    read_images,
)
from headrace.datasets.sources.index import Build, Index, Rows, cached_index
from headrace.errors import CorruptImage
from headrace.hashing import derive
from headrace.storage import LOCAL, FileChanged, Location, Span
from headrace.storage.disk_cache import DiskCache

log = logging.getLogger(__name__)

MEMORY_BYTES = 1 << 30
"""For row groups that the disk cache has no room for."""
ENCODED = (0, 0)
"""In the index, the offset and the size of a row that cannot be read in place."""
PAGE_HEADER_BYTES = 32 << 10
"""The most that may lie between two images for them to be read in place."""


class RowGroup(NamedTuple):
    file: Location
    version: int
    number: int
    rows: int
    plain_start: int | None
    """Where its images begin in the file, if they may be read in place."""

    @property
    def name(self) -> str:
        return f"{derive(ascii(str(self.file)), self.version, self.number):016x}"


def plain_chunks(table: Any, column: str) -> dict[int, int]:
    """By row group, the offset of the images that are uncompressed and have no dictionary."""
    paths, about = (column, f"{column}.bytes"), table.metadata
    leaves = [number for number, leaf in enumerate(table.schema) if leaf.path in paths]
    if len(leaves) != 1:  # another column has a dot in its name
        return {}
    chunks = (about.row_group(group).column(leaves[0]) for group in range(about.num_row_groups))
    return {
        group: chunk.data_page_offset
        for group, chunk in enumerate(chunks)
        if chunk.compression == "UNCOMPRESSED" and not chunk.has_dictionary_page
    }


def index_of(root: Location, split: str, groups: Sequence[RowGroup], column: str) -> Index | None:
    """Where each row's image lies in its file, unless none can be read in place."""
    if not any(group.plain_start for group in groups):
        return None
    files = [list(own) for _, own in itertools.groupby(groups, lambda group: group.file)]

    def scan(build: Build) -> Iterator[Rows]:
        found = in_processes(functools.partial(_scan, column), files, indexing_workers())
        yield from progress(found, len(files), f"Indexing {split}", "file")

    inputs = [column, [(own[0].file.key, own[0].version) for own in files]]
    return cached_index(root, inputs, scan, f"parquet {split}")


def _scan(column: str, groups: Sequence[RowGroup]) -> Rows:
    from pyarrow import ArrowException

    places, path = [], groups[0].file
    # With a buffer, pyarrow holds a page at a time. A row group may be larger than the memory.
    with open_parquet(path, buffer_size=1 << 16) as table, path.open() as file:
        for group in groups:
            found = []
            if group.plain_start:
                with contextlib.suppress(ArrowException, OSError):  # reading it reports the fault
                    found = _find(_each_image(table, group, column), file, group.plain_start)
            places += found if len(found) == group.rows else [ENCODED] * group.rows
    return Rows(offsets=[offset for offset, _ in places], sizes=[size for _, size in places])


def _each_image(table: Any, group: RowGroup, column: str) -> Iterator[bytes | None]:
    for batch in table.iter_batches(16, [group.number], [column], use_threads=False):
        yield from images_in(batch.column(0)).to_pylist()


def _find(images: Iterable[bytes | None], file: IO[bytes], at: int) -> list[tuple[int, int]]:
    """Each one's offset and size, up to the first that is not stored as it is, after its length.

    pyarrow does not tell where a value was. Any place that holds the same bytes will do.
    """
    places = []
    for image in images:
        size = len(image or b"")
        if image:
            window = os.pread(file.fileno(), PAGE_HEADER_BYTES + size, at)
            # Searching for a whole image is slow, and a page's statistics may begin as it does.
            head = size.to_bytes(4, "little") + image[:16]
            gap = window.find(head)
            while gap >= 0 and not window.startswith(image, gap + 4):
                gap = window.find(head, gap + 1)
            if gap < 0:
                break
            at += gap + 4
        places.append((at, size))
        at += size
    return places


class ParquetSource(Source):
    format = "parquet"

    def __init__(
        self,
        root: Location,
        groups: Sequence[RowGroup],
        column: str,
        cache: DiskCache,
        index: Index | None,
    ) -> None:
        self.path, self._groups, self._column, self._cache = str(root), groups, column, cache
        self._index = index
        self._starts = self.block_starts = np.cumsum([0, *(group.rows for group in groups)])[:-1]
        self._forget()

    def _forget(self) -> None:
        self._ends: dict[int, np.ndarray] = {}
        self._held: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._locks, self._process = [threading.Lock() for _ in self._groups], os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ends": None, "_held": None, "_locks": None, "_process": None}

    def name(self, index: int) -> str:
        group = int(self._starts.searchsorted(index, "right")) - 1
        file = self._groups[group].file
        first = next(start for start, each in zip(self._starts, self._groups) if each.file == file)
        return f"{file}, row {index - first}"

    def id(self, index: int) -> str:
        return str(index)

    def read(self, indices: np.ndarray) -> list[Any]:
        if self._process != os.getpid():
            self._forget()
        numbers = self._starts.searchsorted(indices, "right") - 1
        places = list(zip(numbers.tolist(), (indices - self._starts[numbers]).tolist()))
        at_hand = self._in_place(places, indices)
        at_hand.update(self._cached([place for place in places if place not in at_hand]))
        found = [at_hand[place] if place in at_hand else self._image(*place) for place in places]
        return [each or CorruptImage("its row holds no bytes") for each in found]

    def _in_place(
        self, places: Sequence[tuple[int, int]], indices: np.ndarray
    ) -> dict[tuple[int, int], Any]:
        if self._index is None:
            return {}
        offsets, sizes = self._index.offsets[indices].tolist(), self._index.sizes[indices].tolist()
        spans = {}
        for place, offset, size in zip(places, offsets, sizes):
            if (offset, size) != ENCODED:
                group = self._groups[place[0]]
                spans[place] = Span(group.file.key, offset, size, group.version)
        found = LOCAL.read(list(spans.values()))
        for span, each in zip(spans.values(), found):
            if isinstance(each, OSError) and each.errno != errno.EFBIG:
                raise unreadable_shard(span.key, each)
        return dict(zip(spans, as_stored(found)))

    def _cached(self, places: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Any]:
        """By (row group, row). A cached row group is the end of each image, and then the images."""
        parts = {}
        for number, row in places:
            if number in self._ends:
                start, end = self._ends[number][row : row + 2].tolist()
                parts[number, row] = self._groups[number].name, start, end - start
        images = self._cache.read(list(parts.values()))
        return {place: image for place, image in zip(parts, images) if image is not None}

    def _image(self, number: int, row: int) -> Any:
        group = self._groups[number]
        with self._locks[number]:
            images = self._held.get(number)
            if images is None and number not in self._ends:
                (header,) = self._cache.read([(group.name, 0, 8 * group.rows + 8)])
                self._ends.update({} if header is None else {number: np.frombuffer(header, "<i8")})
            if images is None:
                if cached := self._cached([(number, row)]):
                    return cached[number, row]
                images = self._decode(number)
            return memoryview(images[row].as_py() or b"")

    def _decode(self, number: int) -> Any:
        """The row group's images, as an Arrow column."""
        group = self._groups[number]
        with open_parquet(group.file) as table:
            images = read_images(table, group.number, self._column)
        now = group.file.stat()
        if not now or now.version != group.version:
            raise FileChanged.at(group.file)
        sizes, buffers = contents_of(images)
        ends = np.cumsum([8 * len(sizes) + 8, *sizes], dtype="<i8")
        if self._cache.write(group.name, ends.tobytes(), *buffers):
            self._ends[number] = ends
            return images
        self._held[number] = images
        while len(self._held) > 1 and self._held_bytes() > MEMORY_BYTES:
            self._held.popitem(last=False)
            if not self.shuffle_window:
                _warn_of_rereading(self.path)
        return images

    def _held_bytes(self) -> int:
        return sum(images.nbytes for images in list(self._held.values()))


@functools.lru_cache(maxsize=None)
def _warn_of_rereading(path: str) -> None:
    log.warning(
        f"{path} does not fit in the cache, so a full shuffle reads its row groups many times. "
        "Raise cache_size, or set shuffle_window to a few thousand."
    )
