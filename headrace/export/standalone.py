"""Classify images with the export in this folder: python predict.py [--min-precision P] IMAGE...

It prints a line of JSON for each image, and needs only ONNX Runtime, NumPy and Pillow. All that it
knows of the model comes from the ONNX file's metadata. From Python: `Model().predict(paths)`.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
from PIL import Image, ImageColor

# Named one by one because Pillow hands some other formats to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
MOST_PIXELS, MOST_RESIZED_PIXELS = 300_000_000, 80_000_000
ORIENTATION, BITS, SAMPLES, PLANAR = 0x112, 0x102, 0x115, 0x11C
UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
"""For each EXIF orientation, the `Image.Transpose` that undoes it."""


class Model:
    def __init__(self, file: str | Path | None = None) -> None:
        """By default int8.onnx, which is there only if the export chose it, or else model.onnx."""
        int8 = Path(__file__).with_name("int8.onnx")
        file = file or (int8 if int8.exists() else int8.with_name("model.onnx"))
        self.session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.classes, self.steps, self.calibration, self.threshold = (
            json.loads(metadata[key])
            for key in ("classes", "preprocessing", "calibration", "threshold")
        )
        self.activation = metadata["activation"]

    def predict(self, paths: list[str], min_precision: float | None = None) -> list[dict[str, Any]]:
        least = self.least_confidence(min_precision)
        return [self.answer(path, least) for path in paths]

    def least_confidence(self, min_precision: float | None) -> float:
        if min_precision is None:
            return -math.inf
        levels = self.calibration["levels"]
        if not levels or not 0 < min_precision < 1:
            raise ValueError("min_precision needs a calibrated classifier, and is between 0 and 1.")
        cuts = [level["confidence"] for level in levels if level["precision"] >= min_precision]
        if not cuts:
            shown = math.floor(100 * max(level["precision"] for level in levels))
            print(f"No answer is ok: the held-out images show only {shown}%.", file=sys.stderr)
        return min(cuts, default=math.inf)

    def answer(self, path: str, least: float = -math.inf) -> dict[str, Any]:
        try:
            pixels = resize(decode(Path(path).read_bytes(), self.steps), self.steps)
        except Exception as error:  # the parsers raise many types on bad data
            nothing = dict.fromkeys(("label", "confidence", "probabilities"))
            return {**nothing, "status": "unreadable", "error": str(error)}
        values, *rest = self.session.run(None, {"images": pixels.transpose(2, 0, 1)[None]})
        novelty, unknown_above = (
            float(rest[0][0]) if rest else None,
            self.calibration["unknown_above"],
        )
        answer = self.read(values[0].astype(np.float64))
        status = "ok" if answer.get("confidence", 1) >= least else "uncertain"
        is_unknown = unknown_above is not None and novelty > unknown_above
        return {**answer, "status": "unknown" if is_unknown else status, "novelty": novelty}

    def read(self, values: np.ndarray) -> dict[str, Any]:
        """The temperature is already in the logits."""
        if self.activation == "none":
            return {"values": dict(zip(self.classes, values.tolist()))}
        rivals = np.logaddexp(values, 0) if self.activation == "sigmoid" else None
        probabilities = np.exp(values - (np.logaddexp.reduce(values) if rivals is None else rivals))
        present = [self.classes[i] for i in np.flatnonzero(probabilities >= self.threshold)]
        return {
            "label": self.classes[probabilities.argmax()],
            "confidence": float(probabilities.max()),
            "probabilities": dict(zip(self.classes, probabilities.tolist())),
            **({} if rivals is None else {"labels": present}),
        }


def decode(data: bytes, steps: dict[str, Any]) -> Image.Image:
    """Upright 8-bit RGB, under `bands`, `pixel_range`, `background` and `exif_rotation`."""
    values, alpha, orientation = read_bands(data, steps)
    count, bands = values.shape[2], [band - 1 for band in steps["bands"]]
    if max(bands, default=0) >= count or not (bands or count in (1, 3)):
        raise ValueError(f"it has {count} bands, which do not suit the model's {steps['bands']}")
    values = to_bytes(values[..., bands] if bands else values, steps["pixel_range"])
    image = Image.fromarray(values if values.shape[2] == 3 else values[..., 0]).convert("RGB")
    if alpha is not None and not bands and steps["background"] != "none":
        image.putalpha(Image.fromarray(alpha))
        ground = Image.new("RGBA", image.size, ImageColor.getrgb(steps["background"])[:3])
        image = Image.alpha_composite(ground, image).convert("RGB")
    if steps["exif_rotation"] and orientation in UPRIGHT:
        image = image.transpose(Image.Transpose(UPRIGHT[orientation]))
    return image


def read_bands(data: bytes, steps: dict[str, Any]) -> tuple[np.ndarray, Any, int]:
    """The stored levels as (height, width, bands), any alpha, and the EXIF orientation."""
    try:
        image: Any = open_image(data)
    except Image.UnidentifiedImageError:
        if data[:2] not in (b"II", b"MM"):
            raise ValueError("it is not an image in a format that Pillow reads") from None
        return read_tiff(data, steps)
    if image.format == "TIFF" and is_beyond_pillow(image, steps["bands"]):
        return read_tiff(data, steps)
    is_deep_colour = image.mode[:3] == "RGB" and ";16" in str(getattr(image, "tile", ""))
    image.load()
    orientation, key = 1, image.info.get("transparency")
    with contextlib.suppress(Exception):  # broken metadata is no reason to lose the picture
        orientation = int(image.getexif().get(ORIENTATION, 1))
    wants_depth = is_deep_colour and (steps["pixel_range"] != "dtype" or steps["bands"])
    if image.mode[0] in "IF" or (wants_depth and image.format in ("PNG", "TIFF")):
        values = np.atleast_3d(np.asarray(image))
        alpha = values[..., 3] if image.mode == "RGBA" else None
        if wants_depth:
            values = values.astype(np.uint16) << 8 | low_bytes(data)
        if key is not None:
            alpha = (values != key).any(axis=2) * np.uint8(255)
        return values if steps["bands"] else values[..., :3], alpha, orientation
    if steps["bands"]:
        mode = {"P": "RGBA", "PA": "RGBA", "1": "L"}.get(image.mode, image.mode)
        return np.atleast_3d(np.asarray(image.convert(mode))), None, orientation
    if key is None and image.mode not in ("RGBA", "RGBa", "LA", "PA"):
        return np.asarray(image.convert("RGB")), None, orientation
    values = np.asarray(image.convert("RGBA"))
    return values[..., :3], values[..., 3], orientation


def open_image(data: bytes) -> Image.Image:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it refuses twice this
    return Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])


def low_bytes(data: bytes) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    image: Any = open_image(data)
    is_grey = image.tile[0].args == "LA;16B"
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for number, tile in enumerate(image.tile):
        mode, *rest = [tile.args] if isinstance(tile.args, str) else tile.args
        mode = "RGBA" if is_grey else mode[:-1] + other[mode[-1]]
        image.tile[number] = tile._replace(args=(mode, *rest) if rest else mode)
    return np.asarray(image)[..., [1, 1, 1, 3]] if is_grey else np.asarray(image)


def is_beyond_pillow(image: Any, bands: list[int]) -> bool:
    """Whether it would drop a TIFF's bands or pages, or misread its planes."""
    tags = image.tag_v2
    has_planes = tags.get(PLANAR) == 2 and tags.get(BITS, (1,))[0] > 8 and image.mode[0] == "R"
    is_stack = image.n_frames > 1 and len(image.getbands()) == 1 and is_array(tags, bands)
    return has_planes or is_stack or (bool(bands) and tags.get(SAMPLES, 1) > 3)


def is_array(tags: Any, bands: list[int]) -> bool:
    return max(bands, default=1) > 1 or str(tags.get(0x10E)).startswith('{"shape"')


def read_tiff(data: bytes, steps: dict[str, Any]) -> tuple[np.ndarray, Any, int]:
    try:
        import tifffile
    except ImportError:
        raise ValueError("this kind of TIFF needs `pip install tifffile imagecodecs`") from None
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series, page = file.series[0], file.pages.first
        if math.prod(series.shape) * series.dtype.itemsize > 1 << 31:
            raise ValueError(f"it claims {series.shape} samples, which is too many")
        values, axes = series.asarray(), series.axes
        orientation, extra = page.tags.valueof(ORIENTATION, 1), tuple(page.extrasamples)
    axes = "YXQ" if axes == "QYX" and values.shape[2] < values.shape[0] else axes
    values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
    values, alpha, bands = values.reshape(*values.shape[:2], -1), None, steps["bands"]
    if not bands and extra in ((1,), (2,)):
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        alpha = (values[..., -1] * (255 / opaque)).round().clip(0, 255).astype(np.uint8)
        values = values[..., :-1]
    if values.dtype == np.uint8 and isinstance(steps["pixel_range"], list):
        values = values.astype(np.float32)  # these are measurements, and any range applies
    return values[..., :3] if page.photometric == 2 and not bands else values, alpha, orientation


def to_bytes(values: np.ndarray, pixel_range: Any) -> np.ndarray:
    """A range that 8-bit levels cannot span, or that is one of floats, leaves a photo as it is."""
    is_stated = isinstance(pixel_range, list)
    low, high = pixel_range if is_stated else (-1, 256)
    if values.dtype == np.uint8 and (low < 0 or high > 255 or high < min(values.max(), 16)):
        return np.ascontiguousarray(values)
    with np.errstate(over="ignore"):
        if not is_stated:
            levels = np.nan_to_num(values.astype(np.float32))
            levels *= 1 / 257 if values.dtype.kind != "f" else 255 if levels.max() <= 1 else 1
        else:
            kind = np.float64 if values.dtype == np.uint8 else np.result_type(values, np.float32)
            levels = np.nan_to_num(np.subtract(values, low, dtype=kind) * (255 / (high - low)))
    return np.ascontiguousarray(levels.round().clip(0, 255).astype(np.uint8))


def resize(image: Image.Image, steps: dict[str, Any]) -> np.ndarray:
    """Cover, squash to or fit in `resize`; then take the central `crop`, padding if need be."""
    frame, crop = (np.broadcast_to(steps[key], 2)[::-1] for key in ("resize", "crop"))
    size, mode = np.array(image.size), steps.get("resize_mode")
    new = frame if mode == "squash" else np.maximum(size * frame[::-1] // size[::-1], frame)
    if mode == "pad":
        new = np.rint(size / size[::-1] * frame[::-1]).clip(1, frame).astype(int)
    corner = np.where(new < crop, -((crop - new) // 2), np.rint((new - crop) / 2)).astype(int)
    method = Image.Resampling[steps["interpolation"].upper()]
    if new.prod() > MOST_RESIZED_PIXELS:  # a sliver would swell to gigabytes
        kept = np.concatenate([corner, corner + crop]) * np.tile(size / new, 2)
        return np.asarray(image.resize(crop.tolist(), method, tuple(kept.tolist())))
    # Pillow's versions differ in which side they resize first, and so in their rounding.
    down_first = size[1] - new[1] > max(0, 2 * (size[0] - new[0]))
    for stage in ((size[0], new[1]) if down_first else (new[0], size[1]), new):
        image = image.resize((int(stage[0]), int(stage[1])), method)
    canvas = Image.new("RGB", crop.tolist(), tuple(steps.get("fill", (0, 0, 0))))
    canvas.paste(image, (-corner).tolist())
    return np.asarray(canvas)


def main() -> int:
    parser = argparse.ArgumentParser(description="Print a line of JSON for each image.")
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    precision = "call an answer uncertain unless such answers are right this often"
    parser.add_argument("--min-precision", type=float, metavar="P", help=precision)
    arguments, model, failed = parser.parse_args(), Model(), False
    try:
        least = model.least_confidence(arguments.min_precision)
    except ValueError as error:
        parser.error(str(error))
    for path in arguments.images:
        answer = model.answer(path, least)
        print(json.dumps({"file": path, **answer}), flush=True)
        failed |= answer["status"] == "unreadable"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
