"""Whether two images show one picture.

Thumbnails, many pairs at once, say which may. They cannot tell neighbouring slices of a scan apart,
so `are_one_picture` has the last word.
"""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image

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
MOST_SHIFT = 0.2
"""Of the side."""

DETAIL_SIDE = 128
# Neighbouring MRI slices agree by less than this, and all but the harshest copies by more.
DETAIL_AGREEMENT = 0.9
LEAST_LOCAL_AGREEMENT = 0.5
"""So that one object that came or went, on the same background, makes another picture."""
SHADING_ERROR = 1.5
"""In levels. Saving again leaves up to 1.2, and solar cells cut from one block differ by more."""
CLIPPED = 250


def look_like_copies(scan: Scan, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The same picture, at most resized or saved again."""
    a = scan.luma[first].astype(np.float32)
    error = a - scan.luma[second]
    allowed = np.minimum(COPY_MEAN_ERROR, COPY_RELATIVE_ERROR * a.std(axis=(1, 2)))
    # Converting between formats can round every level the same way.
    close = (error.std(axis=(1, 2)) < allowed) & (np.abs(error.mean(axis=(1, 2))) <= 1.5)
    colours = _worst(scan.chroma[first].astype(np.int16) - scan.chroma[second])
    return close & (_worst(error) <= COPY_WORST_ERROR) & (colours <= COPY_CHROMA_ERROR)


def look_like_edits(scan: Scan, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The same picture, though trimmed, mirrored, brightened, made grey or heavily compressed.

    Only detail all over a picture can prove that: two plain drawings also match once aligned.
    """
    a, b = scan.luma[first].astype(np.float32), scan.luma[second].astype(np.float32)
    colours = scan.chroma[second]
    mirrored = _are_mirrored(a, b)
    b[mirrored], colours[mirrored] = b[mirrored, :, ::-1], colours[mirrored, :, ::-1]
    b, inside = _warped(b, _alignment(a, b))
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


def are_one_picture(first: Image.Image, second: Image.Image) -> bool:
    """Of two square RGB images, at the smaller one's size."""
    side = min(first.width, second.width)
    a, b = _levels(first, side), _levels(second, side)
    if _agree(a, b, np.ones((1, side, side))):
        return True
    small_a, small_b = _levels(first, SIDE)[:1], _levels(second, SIDE)[:1]
    if _are_mirrored(small_a, small_b):
        b, small_b = b[:, :, ::-1].copy(), small_b[:, :, ::-1]
    rough = _alignment(small_a, small_b) * np.array([side / SIDE, 1] * 2, np.float32)
    return _agree(a, *_warped(b, _alignment(a[:1], b[:1], rough)))


def _levels(image: Image.Image, side: int) -> np.ndarray:
    """Two planes: the luma, and 1 where a channel is clipped."""
    image = image.resize((side, side), Image.Resampling.BILINEAR)
    clipped = np.any([np.asarray(band) >= CLIPPED for band in image.split()], axis=0)
    return np.array([np.asarray(image.convert("L")), clipped], np.float32)


def _agree(a: np.ndarray, b: np.ndarray, inside: np.ndarray) -> bool:
    inside = _blur(inside[0].astype(np.float32), 1.5) > 0.95
    unclipped = _blur(a[1] + b[1], 2) < 0.05
    return _same_detail(a[0], b[0], inside) and _same_shading(a[0], b[0], inside & unclipped)


def _same_detail(a: np.ndarray, b: np.ndarray, inside: np.ndarray) -> bool:
    """As in SSIM's structure term, contrast does not count, nor does detail that is mere noise."""
    grain = max(len(a) / DETAIL_SIDE, 0.5)
    fine_a, fine_b = ((_blur(each, grain) - _blur(each, 2.5 * grain)) * inside for each in (a, b))
    strength_a, strength_b = (np.sqrt(_blur(f * f, 3) + NOISE**2) for f in (fine_a, fine_b))
    local = (_blur(fine_a * fine_b, 3) + NOISE**2) / (strength_a * strength_b)
    even_a, even_b = fine_a / strength_a, fine_b / strength_b
    overall = 1 - np.mean((even_a - even_b) ** 2) / (np.mean(even_a**2 + even_b**2) + 0.02)
    return bool(overall >= DETAIL_AGREEMENT and local.min() >= LEAST_LOCAL_AGREEMENT)


def _same_shading(a: np.ndarray, b: np.ndarray, inside: np.ndarray) -> bool:
    """Whether one tone curve turns `a` into `b`. Two shots of like objects are lit differently."""
    x, y = _blur(a, 2)[inside], _blur(b, 2)[inside]
    powers = np.vander(x / 255, 4)
    errors = y - powers @ np.linalg.lstsq(powers, y, rcond=None)[0]
    return bool(errors @ errors <= len(y) * SHADING_ERROR**2)


def _are_mirrored(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    outline, other = _outline(a), _outline(b)
    return _dot(outline, other[:, :, ::-1]) > _dot(outline, other)


def _alignment(a: np.ndarray, b: np.ndarray, warp: np.ndarray | None = None) -> np.ndarray:
    """The warp that lays `b` on `a` (Lucas-Kanade), starting from `warp`."""
    target, side = _outline(a), a.shape[1]
    down, across = np.gradient(target, axis=(1, 2))
    centred = _centred(side)
    slopes = np.stack([down, down * centred[:, None], across, across * centred], axis=1)
    slopes = slopes.reshape(len(a), 4, side * side)
    solver = np.linalg.solve(
        slopes @ slopes.transpose(0, 2, 1) + 1e-6 * np.eye(4, dtype=np.float32), slopes
    )
    warp = np.zeros((len(a), 4), np.float32) if warp is None else warp
    limits = np.float32(MOST_SHIFT * side) / np.array([2, side, 2, side], np.float32)
    for _ in range(ALIGNMENT_STEPS):
        moved, inside = _warped(b, warp)
        error = (target - _outline(moved)) * inside
        warp = np.clip(warp + (solver @ error.reshape(-1, side * side, 1))[..., 0], -limits, limits)
    return warp


def _warped(images: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The images and their masks. `warp` is a shift and a stretch down, then across."""
    centred = _centred(images.shape[1])
    places = warp[:, 0::2, None] + (1 + warp[:, 1::2, None]) * centred
    edge = centred[-1]
    weights = np.maximum(1 - np.abs(np.clip(places, -edge, edge)[..., None] - centred), 0)
    within = (np.abs(places) < edge - 0.5) & (np.abs(centred) < edge - 0.5)
    moved = weights[:, 0] @ images @ weights[:, 1].transpose(0, 2, 1)
    return moved, within[:, 0, :, None] & within[:, 1, None, :]


def _centred(side: int) -> np.ndarray:
    return np.arange(side, dtype=np.float32) - (side - 1) / 2


def _outline(images: np.ndarray) -> np.ndarray:
    return _unit(_blur(images, 1) - _blur(images, 3))


def _detail(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fine detail, and its strength around each pixel."""
    fine = _blur(images, 0.5) - _blur(images, 1.5)
    return fine, np.sqrt(_blur(fine * fine, 1.5))


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    weights = _gaussian(sigma, images.shape[-1])
    return weights @ images @ weights.T


@functools.lru_cache(maxsize=64)
def _gaussian(sigma: float, side: int) -> np.ndarray:
    steps = (_centred(side)[:, None] - _centred(side)) / sigma
    weights = np.exp(-(steps**2) / 2) * (np.abs(steps) < 4)  # denormal numbers are slow
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _unit(images: np.ndarray) -> np.ndarray:
    return images / (np.sqrt(_dot(images, images)) + 1e-3)[:, None, None]


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("nij,nij->n", a, b)


def _worst(errors: np.ndarray) -> np.ndarray:
    return np.abs(errors).max(axis=tuple(range(1, errors.ndim)))
