"""DICOM, as a viewer shows it: rescaled, through its window, and with MONOCHROME1 inverted."""

from __future__ import annotations

import io
import zlib
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.sections.pixels import PixelSpec
from headrace.datasets.decode.levels import Levels, UnsupportedImage, chosen_bands
from headrace.errors import CorruptImage
from headrace.extras import import_extra
from headrace.storage.base import MAX_RECORD_BYTES

EXTENSIONS = ("dcm", "dicom", "ima")
DEFLATED = b"1.2.840.10008.1.2.1.99"
GREY = ("MONOCHROME1", "MONOCHROME2")


def is_dicom(data: Any) -> bool:
    return not isinstance(data, (np.ndarray, CorruptImage)) and data[128:132] == b"DICM"


class Dicom:
    """The first frame of a file."""

    def __init__(self, data: Any) -> None:
        self._pixels = import_extra("pydicom.pixels", "dicom", "Reading DICOM")
        _check_deflated(data)
        self._file = import_extra("pydicom", "dicom", "Reading DICOM").dcmread(io.BytesIO(data))
        if "Rows" not in self._file:
            raise CorruptImage("it is a DICOM file with no image, such as a report")
        self.size = int(self._file.Columns), int(self._file.Rows)
        self._is_grey = self._file.PhotometricInterpretation in GREY
        self._is_inverted = self._file.PhotometricInterpretation == GREY[0]

    @property
    def has_window(self) -> bool:
        return bool(self._number("WindowWidth", 0) > 0 or self._file.get("VOILUTSequence"))

    @property
    def is_deep(self) -> bool:
        """Whether its levels are other than those of an ordinary 8-bit image."""
        rescaling = self._number("RescaleSlope", 1), self._number("RescaleIntercept", 0)
        is_plain = self._file.BitsAllocated == 8 and not self._file.get("PixelRepresentation")
        return self._is_grey and not (is_plain and rescaling == (1, 0))

    def levels(self, bands: Any) -> Levels:
        """In the modality's units, such as Hounsfield's. Higher is brighter."""
        stored = self._stored()
        if self._is_inverted and stored.dtype.kind == "f":
            stored = -stored
        elif self._is_inverted:
            top = -1 if self._file.PixelRepresentation else 2**self._file.BitsStored - 1
            stored = top - stored.astype(np.int64)
        return Levels(self._rescaled(stored)[..., None][..., chosen_bands(1, bands)])

    def shown(self, spec: PixelSpec) -> Image.Image | Levels:
        """A `pixel_range` takes the place of the file's window. With neither, its own lowest and
        highest levels are black and white."""
        if not self._is_grey:
            return self._in_colour()
        if self.is_deep and spec.stated_range:
            return self.levels(spec.bands)
        if not (self.is_deep or self.has_window):
            return Image.fromarray(self.levels(()).values[..., 0].astype(np.uint8))
        shares = self._windowed(self._rescaled(self._stored())).clip(0, 1)
        shares = 1 - shares if self._is_inverted else shares
        return Image.fromarray((255 * shares).round().astype(np.uint8))

    def _stored(self) -> np.ndarray:
        try:
            return self._pixels.pixel_array(self._file, index=0)
        except (RuntimeError, NotImplementedError) as error:
            syntax = self._file.file_meta.TransferSyntaxUID
            if isinstance(error, RuntimeError) and "missing dependencies" not in str(error):
                raise
            raise UnsupportedImage(
                f"pydicom needs a plug-in for its compression, {syntax.name}: try "
                "`pip install python-gdcm`"
            ) from None

    def _in_colour(self) -> Image.Image:
        values, bits = self._stored(), self._file.BitsStored
        if self._file.PhotometricInterpretation == "PALETTE COLOR":
            values = self._pixels.apply_color_lut(values, self._file)[..., :3]
            bits = 16 if values.dtype.itemsize > 1 else 8
        return Image.fromarray((values >> max(bits - 8, 0)).astype(np.uint8))

    def _rescaled(self, stored: np.ndarray) -> np.ndarray:
        if self._file.get("ModalityLUTSequence"):
            return self._pixels.apply_modality_lut(stored, self._file).astype(np.float32)
        slope, intercept = self._number("RescaleSlope", 1), self._number("RescaleIntercept", 0)
        return stored.astype(np.float32) * slope + intercept

    def _windowed(self, values: np.ndarray) -> np.ndarray:
        """From 0 to 1, by the first window: PS3.3, section C.11.2."""
        centre, width = self._number("WindowCenter", 0), self._number("WindowWidth", 0)
        function = self._first("VOILUTFunction")
        if self._file.get("VOILUTSequence"):
            bits = self._file.VOILUTSequence[0].LUTDescriptor[2]
            return self._pixels.apply_voi(values.astype(np.int64), self._file) / (2**bits - 1)
        if width <= 0:
            return (values - values.min()) / (np.ptp(values) or 1)
        if function == "SIGMOID":
            return 0.5 + np.tanh(2 * (values - centre) / width) / 2
        if function == "LINEAR_EXACT" or width <= 1:
            return (values - centre) / width + 0.5
        return (values - (centre - 0.5)) / (width - 1) + 0.5

    def _number(self, keyword: str, default: float) -> float:
        value = self._first(keyword)
        return default if value is None else float(value)

    def _first(self, keyword: str) -> Any:
        """A file of several frames keeps these in its functional groups."""
        groups = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
        frames = (frame for name in groups for frame in self._file.get(name, [])[:1])
        inner = (each for frame in frames for each in frame.iterall())
        own = [self._file[keyword]] if keyword in self._file else inner
        found = next((each for each in own if each.keyword == keyword and each.VM), None)
        return None if found is None else found.value[0] if found.VM > 1 else found.value


def _check_deflated(data: Any) -> None:
    """pydicom would inflate it whole."""
    start = 144 + int.from_bytes(data[140:144], "little")
    if DEFLATED in bytes(data[:2048]):
        stream, size, packed = zlib.decompressobj(-zlib.MAX_WBITS), 0, data[start:]
        while piece := stream.decompress(packed, 1 << 24):
            size, packed = size + len(piece), stream.unconsumed_tail
            if size > min((64 << 20) + 200 * len(data), MAX_RECORD_BYTES):
                raise CorruptImage("it unpacks to over 200 times its size")
