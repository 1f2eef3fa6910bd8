"""Each image's nearest neighbours, in time that grows as n log n.

Images are sorted by a locality-sensitive hash of their coarse shape, and compared only within
blocks of that order. Several hashes make it unlikely that two copies never share a block.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

NEIGHBOURS = 6
FREQUENCIES = 10
"""Of the discrete cosine transform, along each side."""
BLOCK = 128
HASHES, HASH_BITS = 12, 24
ROWS_AT_ONCE = 16 * BLOCK
FAR = 2.0


class Neighbours(NamedTuple):
    """Arrays of (images, NEIGHBOURS), nearest first."""

    others: np.ndarray
    distances: np.ndarray
    """One less the correlation, of the image or its mirror image; FAR where there is none."""


def nearest_neighbours(luma: np.ndarray, rows: np.ndarray) -> Neighbours:
    """Among the thumbnails `luma[rows]`. `others` are positions in `rows`."""
    even, odd = _descriptors(luma, rows)
    shape = len(rows), NEIGHBOURS
    found = Neighbours(np.zeros(shape, np.int64), np.full(shape, FAR, np.float32))
    if len(rows) <= HASHES * BLOCK:  # one block of them all is less work
        _compare(np.arange(len(rows))[None], even, odd, found)
        return found
    # What all the images have in common would put them all on one side of each plane.
    centred = even - even.mean(axis=0)
    planes = np.random.RandomState(0).normal(size=(HASHES, even.shape[1], HASH_BITS))
    for each in planes.astype(np.float32):
        codes = np.packbits(centred @ each > 0, axis=1)
        order = np.lexsort(codes.T)
        whole = len(order) // BLOCK * BLOCK
        for start in range(0, whole, ROWS_AT_ONCE):
            _compare(
                order[:whole][start : start + ROWS_AT_ONCE].reshape(-1, BLOCK), even, odd, found
            )
        _compare(order[None, -BLOCK:], even, odd, found)
    return found


def _descriptors(luma: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors of low frequencies, in two parts: mirroring changes the second one's sign."""
    side, frequencies = luma.shape[1], np.arange(FREQUENCIES)
    basis = np.cos(np.pi * np.outer(frequencies, np.arange(side) + 0.5) / side).astype(np.float32)
    # A photo's amplitudes fall with frequency. Unweighted, any two skies would be neighbours.
    weights = np.hypot(*np.meshgrid(frequencies, frequencies)).astype(np.float32)
    spectra = np.empty((len(rows), FREQUENCIES, FREQUENCIES), np.float32)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        spectrum = basis @ luma[rows[part]].astype(np.float32) @ basis.T * weights
        spectra[part] = spectrum / (np.linalg.norm(spectrum, axis=(1, 2), keepdims=True) + 1)
    even, odd = (spectra[:, :, parity::2].reshape(-1, FREQUENCIES**2 // 2) for parity in (0, 1))
    return np.ascontiguousarray(even), np.ascontiguousarray(odd)


def _compare(blocks: np.ndarray, even: np.ndarray, odd: np.ndarray, found: Neighbours) -> None:
    """Every pair within each row of `blocks`. Those nearer than what was found take its place."""
    size, images = blocks.shape[1], blocks.ravel()
    left, right = even[blocks], odd[blocks]
    similarity = left @ left.transpose(0, 2, 1)
    similarity += np.abs(right @ right.transpose(0, 2, 1))
    similarity[:, np.arange(size), np.arange(size)] = 1 - FAR
    similarity = similarity.reshape(len(images), size)
    live = np.arange(len(images))
    for _ in range(min(NEIGHBOURS, size)):
        best = similarity.argmax(axis=1)
        distances = 1 - similarity[np.arange(len(live)), best]
        similarity[np.arange(len(live)), best] = 1 - FAR
        nearer = distances < found.distances[images[live], -1]
        live, best, distances = live[nearer], best[nearer], distances[nearer]
        similarity = similarity[nearer]
        _insert(images[live], blocks[live // size, best], distances, found)


def _insert(
    images: np.ndarray, others: np.ndarray, distances: np.ndarray, found: Neighbours
) -> None:
    known = (found.others[images] == others[:, None]) & (found.distances[images] < FAR)
    new = ~known.any(axis=1)
    images = images[new]
    found.others[images, -1], found.distances[images, -1] = others[new], distances[new]
    order = np.argsort(found.distances[images], axis=1, kind="stable")
    for array in found:
        array[images] = np.take_along_axis(array[images], order, axis=1)
