"""Preprocessing steps as plain values.

Calling a step runs its plain form on one image, with torch's global random generator. A loader
does not call them: it fuses them (see plan.py).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from headrace.datasets.decode.pillow import to_rgb
from headrace.datasets.order import SampleRng
from headrace.datasets.transforms import geometry
from headrace.datasets.transforms.geometry import CORNER, CROP, FLIP, RESIZED, SIZE

if TYPE_CHECKING:
    import torch


def without_boxes(sample: Any) -> Any:
    return sample[0] if isinstance(sample, (tuple, list)) else sample


def as_image(sample: Any) -> Image.Image:
    """An RGB image from a PIL image or a CHW tensor in 0..255, with or without its boxes."""
    image = without_boxes(sample)
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if not hasattr(image, "permute") or image.ndim != 3 or len(image) not in (1, 3):
        found = f"{type(image).__name__} {tuple(getattr(image, 'shape', ())) or ''}".strip()
        raise TypeError(f"A pipeline takes a PIL image or a CHW tensor in 0..255, not {found}.")
    levels = image.detach().cpu().float().round().clamp(0, 255).byte()
    return Image.fromarray(levels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


class Step:
    """Its text is its identity: it is what a dataset's metadata lists as already applied."""

    def arguments(self) -> Sequence[object]:
        return list(vars(self).values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.arguments()))})"

    def __call__(self, sample: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class IgnoreBboxIfPresent(Step):
    """Take the image from an (image, boxes) pair."""

    def __call__(self, sample: Any) -> Any:
        return without_boxes(sample)


# ---- Geometry ----


class Geometric(Step):
    stage: ClassVar[int]
    """Steps fuse only in this order: a resize (0), a window (1), a flip (2)."""
    random: ClassVar[bool] = False

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        """Change each image's placement to include this step."""
        raise NotImplementedError

    def __call__(self, sample: Any) -> Image.Image:
        image = as_image(sample)
        given = sample[1] if isinstance(sample, (tuple, list)) else None
        wanted = getattr(self, "use_boxes", False) and given is not None
        boxes = np.asarray(given if wanted else (), np.float32).reshape(-1, 4)
        placements = geometry.whole_images(np.array([image.size]))
        self.place(
            placements, SampleRng.from_torch() if self.random else SampleRng(np.empty(0)), [boxes]
        )
        return self._draw(image, placements[0])

    def _draw(self, image: Image.Image, placement: np.ndarray) -> Image.Image:
        side = getattr(self, "size", None)
        size, name = (
            (side, side) if side else image.size,
            getattr(self, "interpolation", "bilinear"),
        )
        return Image.fromarray(geometry.draw(np.asarray(image), placement, size, name))


def _unless_bilinear(interpolation: str) -> list[str]:
    return [] if interpolation == "bilinear" else [interpolation]


@dataclass(frozen=True, repr=False)
class Resize(Geometric):
    """Scale so that the short side is `size`."""

    size: int
    interpolation: str = "bilinear"
    stage = 0

    def arguments(self) -> Sequence[object]:
        return [self.size, *_unless_bilinear(self.interpolation)]

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        sizes = placements[:, SIZE].astype(np.int64)
        scaled = self.size * sizes // sizes.min(axis=1, keepdims=True)
        placements[:, RESIZED] = np.minimum(scaled, 2**31 - 1)

    def _draw(self, image: Image.Image, placement: np.ndarray) -> Image.Image:
        width, height = placement[RESIZED].tolist()
        return image.resize((width, height), geometry.FILTERS[self.interpolation])


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(Geometric):
    size: int
    scale: tuple[float, float] = (0.08, 1.0)
    interpolation: str = "bilinear"
    use_boxes: bool = False
    stage = 0
    random = True
    RATIO: ClassVar[tuple[float, float]] = (3 / 4, 4 / 3)

    def arguments(self) -> Sequence[object]:
        area = f"area {self.scale[0]:g} to {self.scale[1]:g}"
        boxes = ["box-aware"] if self.use_boxes else []
        return [self.size, area, *_unless_bilinear(self.interpolation), *boxes]

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        sizes = placements[:, SIZE].copy()
        crops = geometry.random_crops(sizes, self.scale, self.RATIO, rng)
        if self.use_boxes:
            retries = rng.fork()
            for _ in range(geometry.BOX_TRIES - 1):
                missed = ~geometry.covers_a_box(crops, sizes, boxes)
                if not missed.any():
                    break
                others = geometry.random_crops(sizes, self.scale, self.RATIO, retries)
                crops[missed] = others[missed]
        placements[:, CROP] = crops
        placements[:, RESIZED] = self.size


@dataclass(frozen=True, repr=False)
class CenterCrop(Geometric):
    """The central square, padded with black if the image is smaller."""

    size: int
    stage = 1

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        room = placements[:, RESIZED] - self.size
        placements[:, CORNER] = np.where(room < 0, -(-room // 2), np.rint(room / 2))


@dataclass(frozen=True, repr=False)
class RandomCrop(Geometric):
    """A square from anywhere in the image and a black border of `padding` pixels."""

    size: int
    padding: int = 0
    stage = 1
    random = True

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        room = placements[:, RESIZED] + 2 * self.padding - self.size
        placements[:, CORNER] = np.floor(rng.uniform(2) * (room + 1)) - self.padding


@dataclass(frozen=True, repr=False)
class RandomHorizontalFlip(Geometric):
    stage = 2
    random = True

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        placements[:, FLIP] = rng.uniform() < 0.5


# ---- From bytes to the model's numbers ----


class Conversion(Step):
    """Treats each value by itself, so that a loader can replace these steps with a table."""


@dataclass(frozen=True, repr=False)
class ToByte(Conversion):
    def __call__(self, sample: Any) -> torch.Tensor:
        import torch

        return torch.from_numpy(np.array(as_image(sample))).permute(2, 0, 1).contiguous()


@dataclass(frozen=True, repr=False)
class ToFloat(Conversion):
    """Floats in 0..255."""

    def __call__(self, sample: Any) -> torch.Tensor:
        return ToByte()(sample).float()


@dataclass(frozen=True, repr=False)
class ToTensor(Conversion):
    """Floats in 0..1."""

    def __call__(self, sample: Any) -> torch.Tensor:
        return ToFloat()(sample) / 255


@dataclass(frozen=True, repr=False)
class Normalize(Conversion):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, sample: torch.Tensor) -> torch.Tensor:
        mean, std = (sample.new_tensor(each).view(3, 1, 1) for each in (self.mean, self.std))
        return (sample - mean) / std


@dataclass(frozen=True, repr=False)
class ToHalf(Conversion):
    def __call__(self, sample: torch.Tensor) -> torch.Tensor:
        return sample.half()
