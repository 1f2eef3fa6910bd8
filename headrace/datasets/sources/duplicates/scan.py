"""One pass over a dataset, which decodes every image and keeps about 1 kB of each."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from headrace.config.launch import cores_per_process
from headrace.datasets.decode.pillow import decode, decode_thumbnail
from headrace.datasets.decode.seek_store import find_seek_points
from headrace.datasets.parallel import in_order, progress
from headrace.datasets.sources.base import Source, stored_bytes
from headrace.errors import CorruptImage

SIDE, COLOUR_SIDE = 32, 8
CHUNK = 32
BLANK_RANGE = 6
"""No channel of a blank image spans more levels than this."""
GREY_CHROMA = 3


class Scan:
    """Arrays with a row for each image of each split in turn."""

    def __init__(self, sources: Mapping[str, Source], keep_thumbnails: bool = True) -> None:
        self.sources = dict(sources)
        self._names = list(sources)
        self._starts = np.cumsum([0, *map(len, sources.values())])
        count = int(self._starts[-1])
        self.splits = np.repeat(np.arange(len(sources)), np.diff(self._starts))
        """Each row's split, by its number in `sources`."""
        self.corrupt: dict[int, CorruptImage] = {}
        self.sizes = np.zeros((count, 2), np.int32)
        """Upright width and height; zeros for a corrupt image."""
        kept = count * keep_thumbnails
        self.digests = np.zeros(kept, np.uint64)
        self.luma = np.zeros((kept, SIDE, SIDE), np.uint8)
        self.chroma = np.zeros((kept, COLOUR_SIDE, COLOUR_SIDE, 2), np.int8)
        self.blank = np.zeros(kept, bool)

    @property
    def decoded(self) -> np.ndarray:
        return self.sizes[:, 0] > 0

    def is_grey(self, rows: Any) -> np.ndarray:
        return np.abs(self.chroma[rows]).max(axis=(-3, -2, -1)) <= GREY_CHROMA

    def rows_of(self, split: str) -> np.ndarray:
        number = self._names.index(split)
        return np.arange(self._starts[number], self._starts[number + 1])

    def split_of(self, row: int) -> str:
        return self._names[self.splits[row]]

    def sample(self, row: int) -> tuple[Source, int]:
        return self.sources[self.split_of(row)], int(row - self._starts[self.splits[row]])

    def name(self, row: int) -> str:
        source, index = self.sample(row)
        return source.name(index)

    def label_of(self, row: int) -> tuple[Any, ...]:
        """Classes are by name, since the splits need not number them alike."""
        source, index = self.sample(row)
        label = source.labels[index]
        if source.label_kind == "numbers":
            return tuple(label.tolist())
        numbers = np.flatnonzero(label) if source.multi_label else [label]
        return tuple(sorted(source.classes[number] for number in numbers))


def scan_images(
    sources: Mapping[str, Source],
    workers: int | None = None,
    keep_thumbnails: bool = True,
    seek_points: bool = False,
) -> Scan:
    scan = Scan(sources, keep_thumbnails)
    for split, source in sources.items():
        threads = (workers or cores_per_process()) if source.thread_safe else 1
        rows = scan.rows_of(split)
        chunks = [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]
        with ThreadPoolExecutor(threads) as pool:
            done = in_order(
                pool, functools.partial(_scan_chunk, scan, seek_points), chunks, 2 * threads
            )
            each_row = (row for chunk in done for row in chunk)
            for _ in progress(each_row, len(rows), f"Checking {split}", "image"):
                pass
    return scan


def _scan_chunk(scan: Scan, seek_points: bool, rows: np.ndarray) -> range:
    source, first = scan.sample(rows[0])
    stored = source.read(np.arange(first, first + len(rows)))
    pixels = []
    for row, each in zip(rows.tolist(), stored):
        try:
            thumbnail, scan.sizes[row] = decode_thumbnail(each, source.pixels, SIDE)
            pixels.append(thumbnail.tobytes())
        except CorruptImage as error:
            scan.corrupt[row] = CorruptImage(str(error))  # without the frames, and their pixels
            pixels.append(bytes(3 * SIDE * SIDE))
    if seek_points:
        sound = [each for row, each in zip(rows, stored) if row not in scan.corrupt]
        find_seek_points(sound, source.cache_size)
    if len(scan.luma):
        thumbnails = np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, SIDE, SIDE, 3)
        scan.luma[rows], scan.chroma[rows] = _luma_and_chroma(thumbnails)
        digests = (hashlib.sha256(stored_bytes(each)).digest()[:8] for each in stored)
        scan.digests[rows] = np.frombuffer(b"".join(digests), np.uint64)
        flat = np.ptp(scan.luma[rows], axis=(1, 2)) <= BLANK_RANGE
        for place in np.flatnonzero(flat & (scan.sizes[rows, 0] > 0)):
            # A thumbnail averages away a thin line or a small mark.
            extrema = np.array(decode(stored[place], source.pixels).getextrema())
            scan.blank[rows[place]] = np.ptp(extrema, axis=1).max() <= BLANK_RANGE
    return range(len(rows))


def _luma_and_chroma(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In whole numbers, so that every machine gets the same."""
    red, green, blue = np.moveaxis(thumbnails, 3, 0).astype(np.int16, order="C")
    luma = (38 * red + 75 * green + 15 * blue + 64) >> 7
    cell = SIDE // COLOUR_SIDE
    differences = np.stack([red - luma, blue - luma])
    cells = differences.reshape(2, -1, COLOUR_SIDE, cell, COLOUR_SIDE, cell)
    chroma = np.einsum("cnyixj->cnyx", cells) // (2 * cell * cell)
    return luma, np.moveaxis(chroma, 0, 3)
