"""A pipeline made ready for one dataset: stripped, and fused into calls on whole chunks."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.sections.pixels import PixelSpec
from headrace.datasets.decode import native
from headrace.datasets.decode.levels import packed_background
from headrace.datasets.decode.pillow import MAX_PIXELS, Rendered, check_pixels, decode
from headrace.datasets.order import SampleRng
from headrace.datasets.transforms import colour, geometry, steps
from headrace.datasets.transforms.pipeline import (
    MultiCropPipeline,
    Pipeline,
    is_plain,
    match_preprocess,
    mismatch,
)
from headrace.errors import CorruptImage, DatasetError, SettingsError

log = logging.getLogger(__name__)

_KINDS = (steps.Geometric, colour.Photometric, steps.Conversion)
"""In the order that the kernel runs them."""
_OURS = (*_KINDS, Pipeline, MultiCropPipeline)
DECODED_BYTES = 16 << 20
_BLACK = np.zeros((1, 1, 3), np.uint8)


@dataclass(frozen=True)
class View:
    """One output of a plan."""

    height: int
    width: int
    interpolation: str
    geometric: tuple[steps.Geometric, ...]
    photometric: tuple[colour.Photometric, ...]
    conversion: tuple[steps.Conversion, ...]
    stripped: tuple[steps.Step, ...]

    @property
    def size(self) -> int:
        return max(self.height, self.width)

    @property
    def table(self) -> np.ndarray | None:
        """The converted value of each channel and level; None if bytes stay bytes."""
        return _table(self.conversion)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.table is None else self.table.dtype


@functools.lru_cache(maxsize=32)
def _table(conversion: tuple[steps.Conversion, ...]) -> np.ndarray | None:
    if conversion == (steps.ToByte(),):
        return None
    levels = Image.fromarray(np.arange(256, dtype=np.uint8)[None])
    return Pipeline(list(conversion))(levels).numpy().reshape(3, 256)


def _obstacle(pipeline: Any) -> str | None:
    """Why the kernel cannot run this."""
    for each in (pipeline, *(pipeline.transforms if isinstance(pipeline, Pipeline) else ())):
        if isinstance(each, _OURS) and not is_plain(each, _OURS):
            return f"{_name(each)} has a __call__ of its own"
    if not isinstance(pipeline, Pipeline):
        return f"{_name(pipeline)} is not a headrace.transforms.Pipeline"
    given = [step for step in pipeline.transforms if step != steps.IgnoreBboxIfPresent()]
    for step in given:
        if not isinstance(step, _KINDS):
            return f"the kernel has no step {_name(step)}"
    for before, after in zip(given, given[1:]):
        kinds = [
            [isinstance(step, kind) for kind in _KINDS].index(True) for step in (before, after)
        ]
        if kinds[0] > kinds[1] or (kinds == [0, 0] and before.stages[-1] >= after.stages[0]):
            return f"the kernel cannot run {after!r} after {before!r}"
    sized = [step for step in (*pipeline.stripped, *given) if isinstance(step, steps.Sized)]
    if not sized or not sized[-1].output_size:
        return "no step gives every image the same size"
    if not given or not isinstance(given[-1], steps.Conversion):
        return "it does not end in a conversion, such as ToTensor()"
    return None


def _name(step: Any) -> str:
    if isinstance(step, steps.Step):
        return repr(step)
    return getattr(step, "__name__", type(step).__name__)


def _fuse(pipeline: Pipeline) -> View:
    groups: list[Any] = [tuple(s for s in pipeline.transforms if isinstance(s, k)) for k in _KINDS]
    shaping, colouring, converting = groups
    sized: list[Any] = [s for s in (*pipeline.stripped, *shaping) if isinstance(s, steps.Sized)]
    width, height = sized[-1].output_size
    interpolation = getattr(shaping[0], "interpolation", "bilinear") if shaping else "bilinear"
    stripped = tuple(pipeline.stripped)
    return View(height, width, interpolation, shaping, colouring, converting, stripped)


class Plan:
    """`views` is empty where the transform must be called in Python, one image at a time.

    `obstacle` then says why.
    """

    def __init__(
        self, transform: Any, applied_steps: Sequence[str] = (), reduced_decode: bool = False
    ) -> None:
        if not callable(transform):
            raise SettingsError(
                f"A pipeline must be callable, and {type(transform).__name__} is not. "
                "Use get_preprocessing_pipeline(), or any function of a PIL image."
            )
        self.multi_view = is_plain(transform, MultiCropPipeline)
        self.reduced_decode = reduced_decode
        pipelines = transform.views if self.multi_view else [transform]
        if all(is_plain(pipeline, Pipeline) for pipeline in pipelines):
            pipelines = [match_preprocess(pipeline, applied_steps) for pipeline in pipelines]
            warning = mismatch(pipelines[0], applied_steps)
            if warning:
                _warn_once(warning)
            transform = MultiCropPipeline(pipelines) if self.multi_view else pipelines[0]
        self.transform = transform
        self.obstacle = next(filter(None, map(_obstacle, pipelines)), None)
        self.views = [] if self.obstacle else [_fuse(pipeline) for pipeline in pipelines]
        self.alternates = any(steps.AlternatingFlip() in view.geometric for view in self.views)

    def say_if_not_native(self) -> None:
        if self.obstacle:
            _warn_once(
                f"This pipeline leaves the native path, because {self.obstacle}. It runs in "
                "Python, one image at a time, which is slower."
            )

    @property
    def uses_boxes(self) -> bool:
        pipelines = self.transform.views if self.multi_view else [self.transform]
        lists = [pipeline.transforms for pipeline in pipelines if isinstance(pipeline, Pipeline)]
        return any(getattr(step, "use_boxes", False) for step in itertools.chain(*lists))

    def __str__(self) -> str:
        if not self.views:
            return f"in Python: {self.transform!r}"
        lines = []
        for view, copies in itertools.groupby(self.views):
            if self.multi_view:
                lines.append(f"{len(list(copies))} × view")
            decoding = "Decode(reduced)" if self.reduced_decode else "Decode()"
            parts: dict[str, Sequence[object]] = {
                "stripped": view.stripped,
                "fused": (decoding, *view.geometric),
                "then": (*view.photometric, *view.conversion),
            }
            lines += [f"{k:<9}{', '.join(map(str, v))}" for k, v in parts.items() if v]
        return "\n".join(lines)

    def render(
        self,
        stored: Sequence[Any] | np.ndarray,
        boxes: Sequence[np.ndarray],
        keys: np.ndarray,
        spec: PixelSpec,
        outputs: Sequence[np.ndarray],
    ) -> dict[int, CorruptImage]:
        """Fill one NHWC array per view, and return the rows whose image is corrupt."""
        corrupt: dict[int, CorruptImage] = {}
        start = 0
        while start < len(stored):
            chunk = _Chunk(stored[start:], spec)
            rows = slice(start, start + len(chunk.images))
            self._render(chunk, boxes[rows], SampleRng(keys[rows]), [out[rows] for out in outputs])
            corrupt.update({start + row: error for row, error in chunk.corrupt.items()})
            start = rows.stop
            del chunk  # before the next is decoded
        return corrupt

    def _render(
        self,
        chunk: _Chunk,
        boxes: Sequence[np.ndarray],
        rng: SampleRng,
        outputs: Sequence[np.ndarray],
    ) -> None:
        placements = geometry.whole_images(chunk.sizes)[None].repeat(len(self.views), axis=0)
        for view, placement in zip(self.views, placements):
            _check_stored_size(view, chunk)
            for step in view.geometric:
                step.place(placement, rng, boxes)
        levels = [
            out if out.dtype == np.uint8 else np.empty(out.shape, np.uint8) for out in outputs
        ]
        for row in self._draw(chunk.images, placements, levels, chunk.spec):
            one = slice(row, row + 1)
            chunk.decode_plainly(row)
            if row not in chunk.corrupt and self._draw(
                chunk.images[one], placements[:, one], [each[one] for each in levels], chunk.spec
            ):
                chunk.corrupt[row] = CorruptImage("it does not decode to the size that it states")
            chunk.images[row] = _BLACK
        for view, pixels, placed, out in zip(self.views, levels, placements, outputs):
            for step in view.geometric:
                step.pad(pixels, placed)
            for row in chunk.corrupt:
                pixels[row] = 0
            colour.apply_all(view.photometric, pixels, rng)
            if view.table is not None and native.kernel():
                native.kernel().look_up(pixels, view.table, out)
            elif view.table is not None:
                out[...] = view.table[np.arange(3), pixels]

    def _draw(
        self, images: Any, placements: np.ndarray, levels: list[np.ndarray], spec: PixelSpec
    ) -> list[int]:
        """Crop, resize and flip. Returns the rows that the kernel declined."""
        kernel = native.kernel()
        if kernel:
            filters = bytes(view.interpolation == "bicubic" for view in self.views)
            background = packed_background(spec.background)
            options = spec.exif_rotation, self.reduced_decode, native.use_simd(), background
            placements = np.ascontiguousarray(placements)
            done = kernel.render(images, placements, levels, filters, *options)
            return [row for row, drawn in enumerate(done) if not drawn] if 0 in done else []
        for view, rows, out in zip(self.views, placements, levels):
            for row, image in enumerate(images):
                out[row] = geometry.draw(
                    image, rows[row], (view.width, view.height), view.interpolation
                )
        return []


class _Chunk:
    """Images, each either a file that the kernel expects to take or decoded pixels.

    It takes only as many of `stored` as fit in DECODED_BYTES, and one more.
    """

    def __init__(self, stored: Sequence[Any] | np.ndarray, spec: PixelSpec) -> None:
        self._stored, self.spec = stored, spec
        self.corrupt: dict[int, CorruptImage] = {}
        self.sizes = np.zeros((len(stored), 2), np.int32)
        self.images: Any = stored
        if isinstance(stored, np.ndarray) and spec.keeps_bytes:
            self.sizes[:, 0], self.sizes[:, 1] = stored.shape[2], stored.shape[1]
            return
        self.images = [None if isinstance(each, CorruptImage) else each for each in stored]
        if native.kernel() and (spec.keeps_bytes or all(isinstance(e, Rendered) for e in stored)):
            native.kernel().measure(self.images, spec.exif_rotation, self.sizes)
        pixels = self.sizes.prod(axis=1, dtype=np.int64)
        held = 0
        for row in np.flatnonzero((pixels == 0) | (pixels > MAX_PIXELS)).tolist():
            self.decode_plainly(row)
            held += self.images[row].nbytes
            if held > DECODED_BYTES:
                self.images, self.sizes = self.images[: row + 1], self.sizes[: row + 1]
                break

    def decode_plainly(self, row: int) -> None:
        try:
            check_pixels(*self.sizes[row].tolist())
            self.images[row] = np.asarray(decode(self._stored[row], self.spec))
        except CorruptImage as error:
            self.corrupt[row] = error
            self.images[row] = _BLACK
        self.sizes[row] = self.images[row].shape[1::-1]


def _check_stored_size(view: View, chunk: _Chunk) -> None:
    """Stripping trusts the metadata, and would crop or pad in silence if that were wrong."""
    last: Any = view.stripped[-1] if view.stripped else None
    if last is None:
        return
    sides = (
        chunk.sizes.min(axis=1, keepdims=True) if isinstance(last, steps.Resize) else chunk.sizes
    )
    for row in np.flatnonzero((sides != last.size).any(axis=1)).tolist():
        if row not in chunk.corrupt:
            raise DatasetError(
                f"The dataset's metadata.json says that {last} was applied, but an image is "
                f"{chunk.sizes[row, 0]} × {chunk.sizes[row, 1]}. Correct the steps that it lists."
            )


@functools.lru_cache(maxsize=None)
def _warn_once(message: str) -> None:
    log.warning(message)
