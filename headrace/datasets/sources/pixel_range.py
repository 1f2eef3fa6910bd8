"""One `pixel_range` for a whole dataset, from a sample of its images.

The sample is evenly spaced, so the same dataset always gets the same range.
"""

from __future__ import annotations

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from headrace.config.sections.pixels import PixelSpec, pixels_text
from headrace.datasets.decode.levels import UnsupportedImage
from headrace.datasets.decode.pillow import HEIC_EXTENSIONS, deep_levels, has_window
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.files import FileSource
from headrace.errors import CorruptImage, DatasetError, MissingExtra
from headrace.extras import import_extra

log = logging.getLogger(__name__)

Spec = TypeVar("Spec", bound=PixelSpec)

FIRST_PROBES = 8
MOST_PROBES = 128
PROBED_LEVELS = 200_000_000
"""Fewer images are probed where they are large."""
KEPT_LEVELS = 1 << 15
"""Of each image."""
THREADS = 4
STRAY_SHARE = 1 / 8
"""Unusual images that are rarer than this do not decide anything for their dataset."""
OUTLIER_SHARE = 1e-4
USUAL_RANGES = {
    "integer": [(0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)],
    "float": [(0, 1), (-1, 1), (0, 255)],
}


def with_own_pixels(source: Source, spec: Spec) -> Spec:
    """`spec`, with the source's pixel settings wherever it has none."""
    applied, given = source.applied_pixels, spec.non_default_pixels
    others = {name: value for name, value in given.items() if value != applied.get(name)}
    if applied and others:
        raise DatasetError(
            f"The images of {source.path} have already had {pixels_text(applied)}, so they cannot "
            f"take {pixels_text(others)}. Change that setting, or use the original images."
        )
    if source.applied_steps and "background" in others:
        log.warning(
            f"{source.path} was packed with steps, which left no transparency for background to "
            "fill. If the originals have any, give background to `headrace pack`."
        )
    return replace(spec, **{**source.stated_pixels, **applied, **given})


def resolve_pixels(source: Source, spec: Spec) -> Spec:
    """`spec`, with a `pixel_range` if it has none and the images are of over 8 bits.

    A dataset that needs `bands` or an extra gets one error here, in place of one for each image.
    """
    sizes = _first_look(source, spec)
    if not sizes or (spec.pixel_range and all(sizes)):
        return spec
    count = min(max(PROBED_LEVELS // max(*sizes, 1), FIRST_PROBES), MOST_PROBES)
    indices = _evenly(len(source), count).tolist()

    windows: list[bool] = []

    def probe(index: int) -> Any:
        stored = source.read(np.array([index]))[0]
        found = _probe(stored, spec)
        windows.append(has_window(stored))
        return _thinned(found) if isinstance(found, np.ndarray) else found

    with ThreadPoolExecutor(THREADS if source.thread_safe else 1) as pool:
        probes = dict(zip(indices, pool.map(probe, indices)))
    _require_supported(source, probes)
    deep = [levels for levels in probes.values() if isinstance(levels, np.ndarray)]
    if spec.pixel_range or any(windows) or len(deep) < STRAY_SHARE * len(probes):
        return spec
    return replace(spec, pixel_range=_range_of(np.concatenate(deep), source.path))


def has_unusual_pixels(source: Source, spec: PixelSpec) -> bool:
    return bool(_first_look(source, spec))


def without_heic(source: Source, is_wanted: bool) -> Source:
    """Unless they are wanted, and can be read."""
    endings = tuple(f".{extension}" for extension in HEIC_EXTENSIONS)
    if not isinstance(source, FileSource) or not source.may_hold(endings):
        return source
    reason = "The setting heic is off."
    try:
        if is_wanted and import_extra("pillow_heif", "heic", "Reading HEIC"):
            return source
    except MissingExtra as error:
        reason = str(error)
    kept = [not source.name(index).lower().endswith(endings) for index in range(len(source))]
    if not any(kept):
        raise MissingExtra(f"{source.path} holds only HEIC files. {reason}")
    if not all(kept):
        source.notes += (
            f"{kept.count(False):,} HEIC files of {source.path} are left out. {reason}",
        )
        log.warning(source.notes[-1])
    return source.subset(kept)


def _first_look(source: Source, spec: PixelSpec) -> list[int]:
    """The number of levels in each deep image of a few, and 0 for each that is unsupported."""
    blocks = source.block_starts
    length = len(source) if blocks is None or len(blocks) < 2 else int(blocks[1])
    found = (_probe(stored, spec) for stored in source.read(_evenly(length, FIRST_PROBES)))
    low, high = spec.stated_range or (-math.inf, math.inf)
    sizes, is_clipped = [], True
    for each in (each for each in found if each is not None):
        sizes.append(getattr(each, "size", 0))
        is_clipped &= isinstance(each, np.ndarray) and not ((each >= low) & (each <= high)).any()
    if sizes and is_clipped:
        log.warning(
            f"The levels of {source.path} lie outside pixel_range {low} {high}, so its images "
            "come out blank. Set pixel_range to their own, or to auto."
        )
    return sizes


def _evenly(length: int, most: int) -> np.ndarray:
    count = min(length, most)
    return (2 * np.arange(count) + 1) * length // max(2 * count, 1)


def _probe(stored: Any, spec: PixelSpec) -> np.ndarray | UnsupportedImage | None:
    try:
        levels = deep_levels(stored, spec)
    except UnsupportedImage as error:
        return error
    except CorruptImage:
        return None
    if levels is None or levels.alpha is None:
        return levels and levels.values
    return levels.values[levels.alpha > 0] if levels.alpha.any() else None


def _thinned(values: np.ndarray) -> np.ndarray:
    """Steps of the golden ratio fall in step with no row, column or band."""
    flat = values.reshape(-1)
    if flat.size > KEPT_LEVELS:
        flat = flat[(np.arange(KEPT_LEVELS) * 0.6180339887498949 % 1 * flat.size).astype(np.int64)]
    return flat[np.isfinite(flat)]


def _require_supported(source: Source, probes: dict[int, Any]) -> None:
    refused = [index for index, found in probes.items() if isinstance(found, UnsupportedImage)]
    if len(refused) >= STRAY_SHARE * len(probes):
        error = probes[refused[0]]
        message = f"Cannot use {source.name(refused[0])} and others like it: {error}."
        if isinstance(error.__cause__, MissingExtra):
            raise MissingExtra(message, name=error.__cause__.name)
        raise DatasetError(message)


def _range_of(levels: np.ndarray, path: str) -> tuple[float, float] | None:
    is_whole = levels.dtype.kind != "f" or (levels.max() > 1 and not (levels % 1).any())
    kind = "integer" if is_whole else "float"
    is_unsigned = kind == "integer" and levels.min() >= 0 and float(levels.max()) < 2**16
    if is_unsigned and not (levels.astype(np.int64) % 257).any():  # widened from 8 bits
        return 0, 65535
    levels = _without_fill_values(levels.astype(np.float64))
    if not len(levels) or levels.min() == levels.max():
        return None
    low, high = np.quantile(levels, [OUTLIER_SHARE, 1 - OUTLIER_SHARE]).tolist()
    if low == high:
        low, high = levels.min(), levels.max()
    usual = (each for each in USUAL_RANGES[kind] if _fills(low, high, *each))
    found = next(usual, None) or _rounded(low, high, whole=kind == "integer")
    log.info(
        f"The levels of {path} run from {low:.6g} to {high:.6g}, so pixel_range is "
        f"{found[0]} {found[1]}."
    )
    dark, bright = np.quantile(levels, [0.01, 0.99]).tolist()
    if 0 < bright - dark < (found[1] - found[0]) / 16:
        narrow = _rounded(dark, bright, whole=kind == "integer")
        log.warning(
            f"Most pixels of {path} will look alike under pixel_range {found[0]} {found[1]}, which "
            f"keeps its extreme levels. If those do not matter, set it to {narrow[0]} {narrow[1]}."
        )
    return found


def _without_fill_values(levels: np.ndarray) -> np.ndarray:
    """A lowest or highest level that lies far from all others, such as -9999, means no data."""
    distinct = np.unique(levels)
    if len(distinct) < 32:
        return levels
    span = distinct[-2] - distinct[1]
    low = distinct[int(distinct[1] - distinct[0] > span)]
    high = distinct[-1 - int(distinct[-1] - distinct[-2] > span)]
    return levels[(levels >= low) & (levels <= high)]


def _fills(low: float, high: float, black: float, white: float) -> bool:
    slack = (white - black) * 0.03
    return low >= black - slack and high <= white + slack and high - low >= 0.7 * (white - black)


def _rounded(low: float, high: float, whole: bool) -> tuple[Any, Any]:
    """Outwards, to within a hundredth of the span."""
    digits = 2 - math.floor(math.log10(high - low))
    digits = min(digits, 0) if whole else digits
    step = 10.0**-digits
    ends = (math.floor(low / step) * step, math.ceil(high / step) * step)
    first, last = (round(end, digits) if digits > 0 else round(end) for end in ends)
    return first, last
