"""Decoding with Pillow: the path for whatever the kernel does not take."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from headrace.config.sections.pixels import BY_DTYPE, PixelSpec
from headrace.datasets.decode import dicom, tiff
from headrace.datasets.decode.levels import Levels, UnsupportedImage, chosen_bands, to_rgb
from headrace.errors import CorruptImage, MissingExtra, first_line
from headrace.extras import import_extra
from headrace.storage.base import MAX_RECORD_BYTES

DEFAULT_PIXELS = PixelSpec()
MAX_PIXELS = 300_000_000
REDUCING_GAP = 3
"""A thumbnail is filtered from at least this many times its size, or it would alias."""

# Named one by one because Pillow hands some other formats to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
HEIC_EXTENSIONS = ("heic", "heif", "hif")
NPY_MAGIC = b"\x93NUMPY"
EXTENSIONS = frozenset((*HEIC_EXTENSIONS, *dicom.EXTENSIONS)) | frozenset(
    "jpg jpeg jpe jfif mpo png webp bmp tif tiff gif ppm pgm pbm pnm avif jp2".split()  # noqa: SIM905
)

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_LOW_BYTES = {
    f"{mode};16{order}": f"{mode};16{other}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB" if sys.byteorder == "little" else "NL")
}
_LOW_BYTES["LA;16B"] = "RGBA"

ORIENTATION = 0x112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


APPLIED = "headrace_pixels"
"""The key, in a decoded image's `info`, of the pixel settings that it has had."""


class Rendered:
    """A stored image that has had its pixel settings. A second time would swap its bands back."""


class RenderedFile(Rendered, bytes):
    pass


class RenderedArray(Rendered, np.ndarray):
    pass


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise CorruptImage(f"it claims {width} × {height} pixels, over the limit of {MAX_PIXELS:,}")


def decode(stored: Any, spec: PixelSpec = DEFAULT_PIXELS) -> Image.Image:
    """An RGB image from what `Source.read` gave: a file's bytes, or an array of pixels."""
    image = decode_thumbnail(stored, spec, None)[0]
    if spec.non_default_pixels:
        image.info[APPLIED] = spec.non_default_pixels
    return image


def to_stored(image: Image.Image) -> Any:
    """The reverse of `decode`: what `Source.read` would give for this image."""
    try:
        image.load()
    except OSError as error:
        return CorruptImage(f"it cannot be decoded ({first_line(error)})")
    if "transparency" in image.info and image.mode in ("P", "L", "RGB"):
        image = image.convert("RGBA")
    if image.mode[0] not in "IF" and image.mode not in ("RGBA", "LA", "PA"):
        pixels = np.asarray(image.convert("RGB"))
        return pixels.view(RenderedArray) if APPLIED in image.info else pixels
    file = io.BytesIO()  # so that pixel_range and background apply as they do to files
    image.save(file, "TIFF", compression="raw")
    return file.getvalue()


def like_its_file(image: Image.Image, spec: PixelSpec) -> Any:
    """As `to_stored`, for an image that the caller opened: it decodes as its file would.

    Pillow drops the low byte of 16-bit colour, and some bands, so those come from the file.
    """
    with contextlib.suppress(AttributeError, OSError, ValueError):  # no file, or a corrupt one
        if spec.bands or spec.stated_range:
            opened: Any = image
            stream: Any = opened.fp or getattr(opened, "_fp", None)
            name = opened.filename
            data = Path(os.fsdecode(name)).read_bytes() if name else stream.getvalue()
            if Image.open(io.BytesIO(data)).tobytes() == image.tobytes():  # it is unedited
                return data
        if spec.exif_rotation and _orientation(image) != 1:
            image = ImageOps.exif_transpose(image)
    return to_stored(image)


def decode_thumbnail(
    stored: Any, spec: PixelSpec, side: int | None
) -> tuple[Image.Image, tuple[int, int]]:
    """The image squashed to `side` × `side`, or whole for None; and its full, upright size."""
    if isinstance(stored, CorruptImage):
        raise stored
    spec = DEFAULT_PIXELS if isinstance(stored, Rendered) else spec
    if isinstance(stored, np.ndarray):
        image = Image.fromarray(stored)
        return _squashed(image if spec.keeps_bytes else to_rgb(image, spec), side), image.size
    draft = None
    with _as_corruption():
        opened = _open(stored, spec)
        if isinstance(opened, Levels):
            image, tags = to_rgb(opened, spec), tiff.first_tags(stored) or {}
            size, orientation = image.size, tags.get(ORIENTATION, 1)
        else:
            size = opened.size
            # Under its type's range, deep colour is the high bytes that Pillow keeps.
            is_deep = _is_deep(opened) and (spec.pixel_range != BY_DTYPE or spec.bands)
            if side and opened.format != "HEIF":
                draft = opened.draft(None, (REDUCING_GAP * side, REDUCING_GAP * side))
            opened.load()
            orientation, size = _orientation(opened), size if draft else opened.size
            image = to_rgb(_levels(opened, stored, spec) if is_deep else opened, spec)
    image = _squashed(image, side, draft[1] if draft else None)
    turn = _UPRIGHT.get(orientation) if spec.exif_rotation else None
    if turn is None:
        return image, size
    image = image.transpose(turn)
    image.info = {}  # or its orientation would turn it again
    return image, (size[1], size[0]) if orientation > 4 else size


def _squashed(image: Image.Image, side: int | None, box: Any = None) -> Image.Image:
    if side is None:
        return image
    return image.resize((side, side), Image.Resampling.BILINEAR, box, REDUCING_GAP)


def deep_levels(stored: Any, spec: PixelSpec) -> Levels | None:
    """The unscaled bands of an image of over 8 bits. Any other is None, and is seldom decoded."""
    if isinstance(stored, (CorruptImage, Rendered, np.ndarray)):
        return None
    with _as_corruption():
        if dicom.is_dicom(stored) and (scan := _open_dicom(stored)).is_deep:
            return scan.levels(spec.bands)
        opened = _open(stored, spec)
        if isinstance(opened, Levels):
            return None if opened.values.dtype == np.uint8 else opened
        if _is_deep(opened):
            return _levels(opened, stored, spec)
        if spec.bands:
            to_rgb(opened, spec)  # refuses a band that the image lacks
        return None


def has_window(stored: Any) -> bool:
    """Whether the file itself says which of its levels are black and white."""
    with contextlib.suppress(CorruptImage), _as_corruption():
        return dicom.is_dicom(stored) and _open_dicom(stored).has_window
    return False


def extension_for(data: bytes) -> str:
    """Of a file that decodes."""
    if dicom.is_dicom(data) or data.startswith(NPY_MAGIC):
        return "dcm" if dicom.is_dicom(data) else "npy"
    kind = "tiff" if tiff.first_tags(data) else (open_image(data).format or "").lower()
    return {"jpeg": "jpg", "mpo": "jpg", "jpeg2000": "jp2"}.get(kind, kind)


def open_image(data: Any) -> Image.Image:
    """As `Image.open`, but under our pixel limit. Pillow's is global, and below 200 megapixels."""
    prefix = bytes(data[:16])
    if not prefix:
        raise CorruptImage("the file is empty")
    image = _plugin_for(prefix, bytes(data[8:64]))(io.BytesIO(data), "")
    check_pixels(*image.size)
    return image


def _plugin_for(prefix: bytes, brands: bytes) -> Any:
    if prefix[4:8] == b"ftyp" and brands[:4] in _HEIF_BRANDS and b"avif" not in brands:
        return import_extra("pillow_heif", "heic", "Reading HEIC").HeifImageFile
    Image.init()
    for name in FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(prefix) is True:
            return factory
    raise CorruptImage(f"it is not an image in a known format (it starts with {prefix!r})")


@contextlib.contextmanager
def _as_corruption() -> Iterator[None]:
    try:
        yield
    except (CorruptImage, MemoryError):
        raise
    except MissingExtra as error:
        reason = str(error)
        raise UnsupportedImage(reason[0].lower() + reason[1:].rstrip(".")) from error
    except Exception as error:  # the parsers raise many types on bad data
        raise CorruptImage(f"it cannot be decoded ({first_line(error)})") from None


def _open(data: Any, spec: PixelSpec) -> Image.Image | Levels:
    if dicom.is_dicom(data):
        return _open_dicom(data).shown(spec)
    if data[:6] == NPY_MAGIC:
        return _open_array(data, spec)
    tags = tiff.first_tags(data)
    if tags and tiff.is_beyond_pillow(tags, spec.bands):
        check_pixels(tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH])
        return tiff.read_levels(data, tags, spec.bands)
    return open_image(data)


def _open_dicom(data: Any) -> dicom.Dicom:
    scan = dicom.Dicom(data)
    check_pixels(*scan.size)
    return scan


def _open_array(data: Any, spec: PixelSpec) -> Image.Image | Levels:
    """One image, as height by width, and by bands if it has several."""
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.kind not in "uifb" or len(shape) not in (2, 3):
        raise CorruptImage(f"it is an array of {dtype} with the shape {shape}, and not one image")
    values = np.frombuffer(data, dtype, offset=file.tell())
    values = np.atleast_3d(values.reshape(shape, order="F" if is_fortran else "C"))
    values = values * np.uint8(255) if dtype.kind == "b" else values
    if values.dtype == np.uint8 and values.shape[2] == 4:
        return Image.fromarray(np.ascontiguousarray(values))
    return Levels(values[..., chosen_bands(values.shape[2], spec.bands)])


def _is_deep(unloaded: Any) -> bool:
    if unloaded.mode[0] in "IF":
        return True
    has_tiles = unloaded.format in ("PNG", "TIFF") and unloaded.tile
    return bool(has_tiles) and _raw_mode(unloaded.tile[0]) in _LOW_BYTES


def _raw_mode(tile: Any) -> str:
    return tile[3] if isinstance(tile[3], str) else tile[3][0]


def _levels(image: Image.Image, data: Any, spec: PixelSpec) -> Levels:
    values, alpha = np.atleast_3d(np.asarray(image)), None
    if image.mode[0] not in "IF":
        alpha = values[..., 3] if image.mode == "RGBA" and not spec.bands else None
        values = values.astype(np.uint16) << 8 | _low_bytes(data)
        values = values if spec.bands else values[..., :3]
    if "transparency" in image.info:
        alpha = (values != image.info["transparency"]).any(axis=2) * np.uint8(255)
    return Levels(values[..., chosen_bands(values.shape[2], spec.bands)], alpha)


def _low_bytes(data: Any) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    image: Any = open_image(data)
    stated = _raw_mode(image.tile[0])
    for number, tile in enumerate(image.tile):
        mode = _LOW_BYTES[stated]
        arguments = mode if isinstance(tile[3], str) else (mode, *tile[3][1:])
        is_named = hasattr(tile, "_replace")  # since Pillow 11
        image.tile[number] = tile._replace(args=arguments) if is_named else (*tile[:3], arguments)
    low = np.asarray(image)
    return low[..., [1, 1, 1, 3]] if stated == "LA;16B" else low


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
        return int(image.getexif().get(ORIENTATION, 1))
    except Exception:  # broken metadata is no reason to lose the picture
        return 1
