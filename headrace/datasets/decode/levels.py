"""From an image's own levels, bands and transparency to 8-bit RGB."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from headrace.config.sections.pixels import BY_DTYPE, IGNORED, PixelSpec
from headrace.errors import CorruptImage

log = logging.getLogger(__name__)

AS_TORCHVISION = PixelSpec(pixel_range=BY_DTYPE, background=IGNORED)
NEARLY_BLACK = 16


class UnsupportedImage(CorruptImage):
    """The file is sound, but needs a setting or an extra. A few of these count as corrupt."""


class Levels(NamedTuple):
    """An image that no 8-bit mode of Pillow holds."""

    values: np.ndarray
    """Height by width by bands, of any type."""
    alpha: np.ndarray | None = None
    """Height by width, uint8."""


def chosen_bands(count: int, bands: Sequence[int]) -> list[int]:
    """The indices of the bands to show, of an image that has `count`."""
    if bands and max(bands) > count:
        raise UnsupportedImage(f"`bands` asks for band {max(bands)}, and it has only {count}")
    if not bands and count not in (1, 3):
        example = "4 3 2" if count > 3 else "1"
        raise UnsupportedImage(
            f"it has {count} bands; choose one, or three for red, green and blue, with `bands` "
            f"(such as --bands {example})"
        )
    return [band - 1 for band in bands] or list(range(count))


def to_rgb(image: Image.Image | Levels, spec: PixelSpec = AS_TORCHVISION) -> Image.Image:
    if isinstance(image, Image.Image) and image.mode[0] in "IF":
        image = Levels(np.atleast_3d(np.asarray(image)))
    if isinstance(image, Levels):
        colour, alpha = _as_image(_scaled(image.values, spec)), image.alpha
        return colour if alpha is None else _flattened(colour, Image.fromarray(alpha), spec)
    if spec.bands:
        image = image.convert("RGBA") if image.mode in ("P", "PA") else image
        values = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
        image = _as_image(values[..., chosen_bands(values.shape[2], spec.bands)])
    is_transparent = "transparency" in image.info or image.mode in ("LA", "PA", "RGBa")
    if is_transparent and (image.mode == "P" or spec.background != IGNORED):
        image = image.convert("RGBA")
    colour = image if image.mode == "RGB" else image.convert("RGB")
    if spec.scales_bytes and not _is_already_scaled(colour, spec):
        colour = colour.point(_scaled(np.arange(256), spec).tolist() * 3)
    return _flattened(colour, image.getchannel("A"), spec) if image.mode == "RGBA" else colour


def _is_already_scaled(image: Image.Image, spec: PixelSpec) -> bool:
    """An ordinary photo, given to a model whose range is that of floats, such as 0 to 1."""
    _, high = spec.stated_range or (0, 255)
    return high < NEARLY_BLACK and np.max(image.getextrema()) > high


def _as_image(values: np.ndarray) -> Image.Image:
    if values.shape[2] == 3:
        return Image.fromarray(np.ascontiguousarray(values))
    return Image.fromarray(np.ascontiguousarray(values[..., 0])).convert("RGB")


@functools.lru_cache(maxsize=None)
def packed_background(background: str) -> int:
    """As the kernel takes it: 0xRRGGBB, or -1 for none."""
    if background == IGNORED:
        return -1
    return int.from_bytes(bytes(min(x, 255) for x in ImageColor.getrgb(background)[:3]), "big")


def _flattened(colour: Image.Image, alpha: Image.Image, spec: PixelSpec) -> Image.Image:
    if spec.background == IGNORED or alpha.getextrema()[0] == 255:
        return colour
    ground = Image.new("RGBA", colour.size, ImageColor.getrgb(spec.background)[:3])
    colour.putalpha(alpha)
    return Image.alpha_composite(ground, colour).convert("RGB")


def _scaled(values: np.ndarray, spec: PixelSpec) -> np.ndarray:
    with np.errstate(over="ignore"):  # a float's fill value is its largest number
        if spec.stated_range:
            low, high = spec.stated_range
            levels = np.subtract(values, low, dtype=np.result_type(values.dtype, np.float32))
            levels *= 255 / (high - low)
            np.nan_to_num(levels, copy=False)
        elif values.dtype == np.uint8:
            return values
        else:
            levels = np.nan_to_num(values.astype(np.float32), copy=False)
            levels *= 1 / 257 if values.dtype.kind != "f" else 255 if levels.max() <= 1 else 1
            if spec.pixel_range is None and levels.min() < levels.max() <= NEARLY_BLACK:
                _warn_of_darkness()
    return levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)


@functools.lru_cache(maxsize=None)
def _warn_of_darkness() -> None:
    log.warning(
        "An image of over 8 bits uses so little of its type's range that it comes out nearly "
        "black. Set pixel_range to the levels that should become 0 and 255, such as 0 4095."
    )
