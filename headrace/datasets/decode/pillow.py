"""Decoding with Pillow: the path for whatever the kernel does not take."""

from __future__ import annotations

import io
import zipfile
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.sections.pixels import PixelSpec
from headrace.errors import CorruptImage, first_line

DEFAULT_PIXELS = PixelSpec()
MAX_PIXELS = 300_000_000
MAX_RECORD_BYTES = 1 << 30

# Named one by one because Pillow hands some other formats to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif mpo png webp bmp tif tiff gif ppm pgm pbm pnm avif jp2".split()  # noqa: SIM905
)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}
REDUCING_GAP = 3
"""A thumbnail is filtered from at least this many times its size, or it would alias."""


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise CorruptImage(f"it claims {width} × {height} pixels, over the limit of {MAX_PIXELS:,}")


def decode(stored: Any, spec: PixelSpec = DEFAULT_PIXELS) -> Image.Image:
    """An RGB image from what `Source.read` gave: a file's bytes, or an array of pixels."""
    return decode_thumbnail(stored, spec, None)[0]


def decode_thumbnail(
    stored: Any, spec: PixelSpec, side: int | None
) -> tuple[Image.Image, tuple[int, int]]:
    """The image squashed to `side` × `side`, or whole for None; and its full, upright size."""
    if isinstance(stored, CorruptImage):
        raise stored
    if isinstance(stored, np.ndarray):
        image = Image.fromarray(stored)
        return _squashed(image, side), image.size
    try:
        image = open_image(stored)
        size = image.size
        draft = image.draft(None, (REDUCING_GAP * side,) * 2) if side else None
        image.load()
        size = size if draft else image.size
        turn = _UPRIGHT.get(_orientation(image)) if spec.exif_rotation else None
        image = _squashed(to_rgb(image), side, draft[1] if draft else None)
    except CorruptImage:
        raise
    except Exception as error:  # Pillow's parsers raise many types on bad data
        raise CorruptImage(f"it cannot be decoded ({first_line(error)})") from None
    if turn is None:
        return image, size
    return image.transpose(turn), (size[1], size[0]) if turn in _SIDEWAYS else size


def _squashed(image: Image.Image, side: int | None, box: Any = None) -> Image.Image:
    if side is None:
        return image
    return image.resize((side, side), Image.Resampling.BILINEAR, box, REDUCING_GAP)


def open_image(data: Any) -> Image.Image:
    """As `Image.open`, but under our pixel limit. Pillow's is global, and below 200 megapixels."""
    prefix = bytes(data[:16])
    if not prefix:
        raise CorruptImage("the file is empty")
    Image.init()
    for name in FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(prefix) is True:
            image = factory(io.BytesIO(data), "")
            check_pixels(*image.size)
            return image
    raise CorruptImage(f"it is not an image in a known format (it starts with {prefix!r})")


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparency is dropped, as torchvision drops it. Deep grey is scaled, not clipped."""
    if image.mode == "RGB":
        return image
    if image.mode[0] in "IF":
        levels = np.nan_to_num(np.asarray(image, np.float32))
        scale = 1 / 257 if image.mode != "F" else 255 if levels.max() <= 1 else 1
        image = Image.fromarray((levels * scale).round().clip(0, 255).astype(np.uint8))
    elif "transparency" in image.info and image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def decode_tensor(data: Any) -> np.ndarray:
    """HWC pixels from a saved uint8 CHW tensor."""
    import torch

    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_RECORD_BYTES:
                    raise CorruptImage(f"it unpacks to over {MAX_RECORD_BYTES:,} bytes")
        tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except CorruptImage:
        raise
    except Exception:
        raise CorruptImage(
            "it is not a plain saved tensor, and nothing else is unpickled"
        ) from None
    is_bytes = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.uint8
    if not is_bytes or tensor.ndim != 3 or len(tensor) not in (1, 3) or not tensor.numel():
        raise CorruptImage("it is not a uint8 tensor of 1 or 3 channels by height by width")
    check_pixels(tensor.shape[2], tensor.shape[1])
    return np.ascontiguousarray(tensor.expand(3, -1, -1).permute(1, 2, 0).numpy())


def _orientation(image: Image.Image) -> Any:
    try:
        return int(image.getexif().get(0x112, 1))
    except Exception:  # broken metadata is no reason to lose the picture
        return 1
