"""TIFFs that Pillow refuses or misreads: many bands, signed or float colour, and deep planes."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import TiffImagePlugin as Tags

from headrace.datasets.decode.levels import Levels, chosen_bands
from headrace.errors import CorruptImage
from headrace.extras import import_extra

MAX_BYTES = 1 << 31
GREY, RGB = (0, 1), 2
UNSIGNED, FLOAT = 1, 3
ALPHA = (1, 2)
BY_PLANE = 2
_STACK = re.compile(r'\{"shape": \[(\d{1,9}), (\d{1,9}), (\d{1,9})\]')
"""How tifffile marks a 3-D array that it has spread over grey pages."""


def first_tags(data: Any) -> Any:
    """The first page's tags, or None for anything but a TIFF."""
    if bytes(data[:4]) not in Tags.PREFIXES:
        return None
    file = io.BytesIO(data)
    is_big = data[2] == 43
    tags = Tags.ImageFileDirectory_v2(file.read(16 if is_big else 8))
    file.seek(tags.next or 0)
    tags.load(file)
    return tags


def is_beyond_pillow(tags: Any, bands: Sequence[int]) -> bool:
    kind, samples = tags.get(Tags.PHOTOMETRIC_INTERPRETATION), tags.get(Tags.SAMPLESPERPIXEL, 1)
    bits, number = tags.get(Tags.BITSPERSAMPLE, (1,))[0], tags.get(Tags.SAMPLEFORMAT, (1,))[0]
    if kind == RGB:
        is_plain = bits == 8 or (bits == 16 and tags.get(Tags.PLANAR_CONFIGURATION) != BY_PLANE)
        most = 3 if bands else 6 if bits == 8 else 4
        return not is_plain or number != UNSIGNED or samples > most
    if kind not in GREY:
        return False
    if samples > 1:
        return not (bits == 8 and samples == 2 and _has_alpha(tags))
    is_odd = bits == 64 or (number == FLOAT and bits != 32)
    return is_odd or _band_count(tags) > 1 or (max(bands, default=1) > 1 and bool(tags.next))


def read_levels(data: Any, tags: Any, bands: Sequence[int]) -> Levels:
    """The chosen bands. They may be a page's samples, or the pages of a stack."""
    is_colour = tags[Tags.PHOTOMETRIC_INTERPRETATION] == RGB
    has_alpha = not bands and _has_alpha(tags)
    if not bands:
        bands = [1 + band for band in chosen_bands(3 if is_colour else _band_count(tags), ())]
    tifffile = import_extra("tifffile", "tiff", "Reading this kind of TIFF")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        if math.prod(series.shape) * series.dtype.itemsize > MAX_BYTES:
            raise CorruptImage(f"it claims {series.shape} samples, over {MAX_BYTES:,} bytes")
        values, axes = series.asarray(maxworkers=1), series.axes
    if axes == "QYX" and values.shape[2] < values.shape[0]:
        axes = "YXQ"
    values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
    values = values.reshape(*values.shape[:2], -1)
    alpha = None
    if has_alpha:
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        alpha = (values[..., len(bands)] * (255 / opaque)).round().clip(0, 255).astype(np.uint8)
    return Levels(values[..., chosen_bands(values.shape[2], bands)], alpha)


def _has_alpha(tags: Any) -> bool:
    extra = tags.get(Tags.EXTRASAMPLES, ())
    return len(extra) == 1 and extra[0] in ALPHA


def _band_count(tags: Any) -> int:
    samples = tags.get(Tags.SAMPLESPERPIXEL, 1)
    stack = _STACK.match(str(tags.get(Tags.IMAGEDESCRIPTION)))
    if samples == 1 and stack:
        return min(int(stack[1]), int(stack[3]))
    return samples - _has_alpha(tags)
