"""Whether two thumbnails show one picture. Each function takes many pairs at once."""

from __future__ import annotations

import functools

import numpy as np

from headrace.datasets.sources.duplicates.scan import SIDE, Scan

# In levels of 255. Saving a photo again, or resizing it, stays well within these.
COPY_MEAN_ERROR, COPY_WORST_ERROR, COPY_CHROMA_ERROR = 1.0, 8, 4
COPY_RELATIVE_ERROR = 0.1
"""Of the thumbnail's own standard deviation, so that faint images are not all copies."""

NOISE = 2.0
"""Detail that is fainter than this many levels counts for little."""
TEXTURED_SHARE = 0.8
EDIT_CORRELATION = 0.85
EDIT_WORST_ERROR = 0.8
EDIT_CHROMA_ERROR = 16
ALIGNMENT_STEPS = 5
MOST_SHIFT = 0.2 * SIDE

_CENTRED = np.arange(SIDE, dtype=np.float32) - (SIDE - 1) / 2


def are_copies(scan: Scan, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The same picture, at most resized or saved again."""
    a = scan.luma[first].astype(np.float32)
    error = a - scan.luma[second]
    allowed = np.minimum(COPY_MEAN_ERROR, COPY_RELATIVE_ERROR * a.std(axis=(1, 2)))
    # Converting between formats can round every level the same way.
    close = (error.std(axis=(1, 2)) < allowed) & (np.abs(error.mean(axis=(1, 2))) <= 1.5)
    colours = _worst(scan.chroma[first].astype(np.int16) - scan.chroma[second])
    return close & (_worst(error) <= COPY_WORST_ERROR) & (colours <= COPY_CHROMA_ERROR)


def are_edits(scan: Scan, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The same picture, though trimmed, mirrored, brightened, made grey or heavily compressed.

    Only detail all over a picture can prove that: two plain drawings also match once aligned.
    """
    a, b = scan.luma[first].astype(np.float32), scan.luma[second].astype(np.float32)
    colours = scan.chroma[second]
    outline, other = _outline(a), _outline(b)
    mirrored = _dot(outline, other[:, :, ::-1]) > _dot(outline, other)
    b[mirrored], colours[mirrored] = b[mirrored, :, ::-1], colours[mirrored, :, ::-1]
    b, inside = _aligned(a, b)
    (fine_a, strength_a), (fine_b, strength_b) = _detail(a), _detail(b)
    textured = (np.minimum(strength_a, strength_b) > NOISE).mean(axis=(1, 2))
    # Each part of the picture has an equal say, or one strong edge would decide.
    even_a, even_b = fine_a / np.hypot(strength_a, NOISE), fine_b / np.hypot(strength_b, NOISE)
    correlation = _dot(_unit(even_a * inside), _unit(even_b * inside))
    worst = _worst(_blur(_unit(fine_a * inside) - _unit(fine_b * inside), 1)) * SIDE
    tint = np.abs(
        (scan.chroma[first].astype(np.int16) - colours).reshape(-1, 2, 4, 2, 4, 2).mean(axis=(2, 4))
    )
    tint = _worst(tint) * ~(scan.is_grey(first) | scan.is_grey(second))
    return (
        (textured >= TEXTURED_SHARE)
        & (correlation >= EDIT_CORRELATION)
        & (worst <= EDIT_WORST_ERROR)
        & (tint <= EDIT_CHROMA_ERROR)
    )


def _aligned(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`b`, shifted and stretched along each axis to lie on `a` (Lucas-Kanade), and its mask."""
    target = _outline(a)
    down, across = np.gradient(target, axis=(1, 2))
    slopes = np.stack([down, down * _CENTRED[:, None], across, across * _CENTRED], axis=1)
    slopes = slopes.reshape(len(a), 4, SIDE * SIDE)
    solver = np.linalg.solve(
        slopes @ slopes.transpose(0, 2, 1) + 1e-6 * np.eye(4, dtype=np.float32), slopes
    )
    warp = np.zeros((len(a), 4), np.float32)
    limits = np.float32(MOST_SHIFT) / np.array([2, SIDE, 2, SIDE], np.float32)
    for _ in range(ALIGNMENT_STEPS):
        moved, inside = _warped(b, warp)
        error = (target - _outline(moved)) * inside
        warp = np.clip(warp + (solver @ error.reshape(-1, SIDE * SIDE, 1))[..., 0], -limits, limits)
    return _warped(b, warp)


def _warped(images: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`warp` is a shift and a stretch down, then across."""
    places = warp[:, 0::2, None] + (1 + warp[:, 1::2, None]) * _CENTRED
    edge = _CENTRED[-1]
    weights = np.maximum(1 - np.abs(np.clip(places, -edge, edge)[..., None] - _CENTRED), 0)
    within = (np.abs(places) < edge - 0.5) & (np.abs(_CENTRED) < edge - 0.5)
    moved = weights[:, 0] @ images @ weights[:, 1].transpose(0, 2, 1)
    return moved, within[:, 0, :, None] & within[:, 1, None, :]


def _outline(images: np.ndarray) -> np.ndarray:
    return _unit(_blur(images, 1) - _blur(images, 3))


def _detail(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fine detail, and its strength around each pixel."""
    fine = _blur(images, 0.5) - _blur(images, 1.5)
    return fine, np.sqrt(_blur(fine * fine, 1.5))


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    return _gaussian(sigma) @ images @ _gaussian(sigma).T


@functools.lru_cache(maxsize=None)
def _gaussian(sigma: float) -> np.ndarray:
    steps = (_CENTRED[:, None] - _CENTRED) / sigma
    weights = np.exp(-(steps**2) / 2) * (np.abs(steps) < 4)  # denormal numbers are slow
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _unit(images: np.ndarray) -> np.ndarray:
    return images / (np.sqrt(_dot(images, images)) + 1e-3)[:, None, None]


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("nij,nij->n", a, b)


def _worst(errors: np.ndarray) -> np.ndarray:
    return np.abs(errors).max(axis=tuple(range(1, errors.ndim)))
