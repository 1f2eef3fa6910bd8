"""The operations that policies choose among, as rows of numbers for kernel/policy.c."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from headrace.datasets.decode import native

IDENTITY, WARP, BRIGHTNESS, COLOUR, CONTRAST, SHARPNESS = range(6)
KEEP_BITS, INVERT_FROM, AUTOCONTRAST, EQUALIZE, ERASE = range(6, 11)
WIDTH = 7
"""A code, and up to six amounts."""
ENHANCEMENTS = {
    "Brightness": BRIGHTNESS,
    "Color": COLOUR,
    "Contrast": CONTRAST,
    "Sharpness": SHARPNESS,
}


def as_row(name: str, magnitude: float, height: int, width: int) -> list[float]:
    """By torchvision's name for it, and in its units."""
    row: Sequence[float]
    if name in ENHANCEMENTS:
        row = ENHANCEMENTS[name], 1 + magnitude
    elif name == "Posterize":
        row = KEEP_BITS, 256 - 2 ** (8 - int(magnitude))
    elif name in ("Solarize", "Invert"):
        row = INVERT_FROM, magnitude
    elif name in ("Identity", "AutoContrast", "Equalize"):
        row = [{"Identity": IDENTITY, "AutoContrast": AUTOCONTRAST, "Equalize": EQUALIZE}[name]]
    else:
        row = WARP, *_matrix(name, magnitude, height, width)
    return [*row, *[0] * (WIDTH - len(row))]


def _matrix(name: str, magnitude: float, height: int, width: int) -> Sequence[float]:
    """From an output pixel to the input. Shears are about the corner, and turns the centre."""
    if name != "Rotate":
        return {
            "ShearX": (1, magnitude, 0, 0, 1, 0),
            "ShearY": (1, 0, 0, magnitude, 1, 0),
            "TranslateX": (1, 0, -int(magnitude), 0, 1, 0),
            "TranslateY": (1, 0, 0, 0, 1, -int(magnitude)),
        }[name]
    angle, x, y = -math.radians(magnitude % 360), width / 2, height / 2
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    return cos, sin, cos * -x + sin * -y + x, -sin, cos, sin * x + cos * -y + y


def run(images: np.ndarray, operations: np.ndarray) -> None:
    """Change NHWC bytes in place, by (samples, count, WIDTH) operations."""
    if native.kernel():
        operations = np.ascontiguousarray(operations, np.float64)
        native.kernel().augment(images, operations, operations.shape[1], native.use_simd())
        return
    for pixels, rows in zip(images, operations.tolist()):
        for code, *amounts in rows:
            pixels[...] = np.asarray(_with_pillow(Image.fromarray(pixels), int(code), amounts))


def _with_pillow(image: Image.Image, code: int, amounts: list[float]) -> Image.Image:
    enhancers = {code: getattr(ImageEnhance, name) for name, code in ENHANCEMENTS.items()}
    if code in enhancers:
        return enhancers[code](image).enhance(amounts[0])
    if code == WARP:
        return image.transform(image.size, Image.Transform.AFFINE, amounts)
    if code == KEEP_BITS:
        return image.point(lambda level: level & int(amounts[0]))
    if code == INVERT_FROM:
        return ImageOps.solarize(image, math.ceil(amounts[0]))
    if code == ERASE:
        left, top, right, bottom, colour, _ = map(int, amounts)
        image.paste(tuple(colour.to_bytes(3, "big")), (left, top, right, bottom))
    if code in (AUTOCONTRAST, EQUALIZE):
        return ImageOps.autocontrast(image) if code == AUTOCONTRAST else ImageOps.equalize(image)
    return image
