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

from headrace.config.sections.preprocessing import ImageSize, height_width
from headrace.datasets.decode.levels import to_rgb
from headrace.datasets.order import SampleRng
from headrace.datasets.transforms import geometry
from headrace.datasets.transforms.arguments import (
    LARGEST_SIZE,
    as_interval,
    as_size,
    require_choice,
    require_numbers,
    require_whole,
)
from headrace.datasets.transforms.geometry import CORNER, CROP, FLIP, RESIZED, SIZE
from headrace.errors import SettingsError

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

    def _set(self, name: str, value: Any) -> None:
        """For `__post_init__`, since steps are frozen."""
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.arguments()))})"

    def __call__(self, sample: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class IgnoreBboxIfPresent(Step):
    """Take the image from an (image, boxes) pair."""

    def __call__(self, sample: Any) -> Any:
        return without_boxes(sample)


@dataclass(frozen=True, repr=False)
class OnArray(Step):
    """Call `function` on an H×W×C array of bytes, in place of a PIL image.

    It may be an albumentations transform, which is then seeded for each sample. Bytes that it
    returns go on as a PIL image, and floats as a C×H×W tensor.
    """

    function: Any

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise SettingsError(f"OnArray takes a function of an array, not {self.function!r}.")

    def arguments(self) -> Sequence[object]:
        return [getattr(self.function, "__name__", type(self.function).__name__)]

    def __call__(self, sample: Any) -> Any:
        import torch

        result = self._run(np.array(as_image(sample)))
        if isinstance(result, (torch.Tensor, Image.Image)):
            return result
        shape = getattr(result, "shape", ())
        if not isinstance(result, np.ndarray) or len(shape) not in (2, 3):
            found = f"{type(result).__name__} {shape or ''}".strip()
            raise SettingsError(f"{self!r} must return an H×W×C array, not {found}.")
        pixels = np.ascontiguousarray(np.atleast_3d(result))
        if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
            return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        tensor = torch.tensor(pixels).permute(2, 0, 1)
        return tensor.float() if tensor.dtype == torch.float64 else tensor

    def _run(self, pixels: np.ndarray) -> Any:
        packages = {kind.__module__.partition(".")[0] for kind in type(self.function).__mro__}
        if "albumentations" not in packages:
            return self.function(pixels)
        # Since 1.4.19 it has generators of its own, which every worker would start alike.
        if hasattr(self.function, "set_random_seed"):
            self.function.set_random_seed(int(SampleRng.from_torch().uniform()[0] * 2**32))
        return self.function(image=pixels)["image"]


# ---- Geometry ----


class Geometric(Step):
    stages: ClassVar[tuple[int, ...]]
    """Steps fuse only in this order, one to a stage: a resize (0), a window (1), a flip (2)."""
    random: ClassVar[bool] = False

    @property
    def output_size(self) -> tuple[int, int] | None:
        """(width, height), unless that depends on the image."""
        return None

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        """Change each image's placement to include this step."""
        raise NotImplementedError

    def pad(self, images: np.ndarray, placements: np.ndarray) -> None:
        """Fill what the placements leave black in these NHWC outputs."""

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
        size, name = self.output_size or image.size, getattr(self, "interpolation", "bilinear")
        pixels = np.array(geometry.draw(np.asarray(image), placement, size, name))
        self.pad(pixels[None], placement[None])
        return Image.fromarray(pixels)


@dataclass(frozen=True, repr=False)
class Sized(Geometric):
    size: ImageSize

    def __post_init__(self) -> None:
        name = type(self).__name__
        self._set("size", as_size(f"{name}'s size", self.size))
        interpolation = getattr(self, "interpolation", "bilinear")
        require_choice(f"{name}'s interpolation", interpolation, geometry.FILTERS)

    def arguments(self) -> Sequence[object]:
        return [each for each in super().arguments() if each != "bilinear"]

    @property
    def frame(self) -> tuple[int, int]:
        """`size` as (width, height), the order of placements and of Pillow."""
        return height_width(self.size)[::-1]

    @property
    def output_size(self) -> tuple[int, int] | None:
        return self.frame


@dataclass(frozen=True, repr=False)
class Resize(Sized):
    """Scale the short side to `size`, or squash the image to (height, width)."""

    interpolation: str = "bilinear"
    stages = (0,)

    @property
    def output_size(self) -> tuple[int, int] | None:
        return None if isinstance(self.size, int) else self.frame

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        placements[:, RESIZED] = self.output_size or geometry.cover(placements[:, SIZE], self.frame)

    def _draw(self, image: Image.Image, placement: np.ndarray) -> Image.Image:
        return geometry.resize(image, placement, self.interpolation)


@dataclass(frozen=True, repr=False)
class ResizeToCover(Resize):
    """Scale, keeping the aspect ratio, until the image just covers (height, width)."""

    @property
    def output_size(self) -> None:
        return None


@dataclass(frozen=True, repr=False)
class Letterbox(Sized):
    """Scale, keeping the aspect ratio, until the image just fits `size`. Pad with black."""

    interpolation: str = "bilinear"
    stages = (0, 1)

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        placements[:, RESIZED] = geometry.fit(placements[:, SIZE], self.frame)
        placements[:, CORNER] = geometry.centre(placements[:, RESIZED], self.frame)


@dataclass(frozen=True, repr=False)
class Border(Sized):
    """timm's: scale to fit `within`, then crop the centre or pad it with `fill`."""

    within: tuple[int, int]
    fill: tuple[int, ...]
    interpolation: str = "bilinear"
    stages = (0, 1)

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        placements[:, RESIZED] = geometry.fit(placements[:, SIZE], self.within[::-1])
        placements[:, CORNER] = geometry.centre(placements[:, RESIZED], self.frame)

    def pad(self, images: np.ndarray, placements: np.ndarray) -> None:
        geometry.fill_margins(images, placements, self.fill)


@dataclass(frozen=True, repr=False)
class JitteredResize(Sized):
    """Squash or letterbox the whole image, with each of its edges moved a little at random.

    An edge moves in by up to `margin` of the image's side, which leaves black, or out of view by
    up to `trim`.
    """

    letterbox: bool = False
    interpolation: str = "bilinear"
    margin: float = 0.06
    trim: float = 0.015
    stages = (0, 1)
    random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_numbers("JitteredResize's margin", self.margin, 1, 0.4)
        require_numbers("JitteredResize's trim", self.trim, 1, 0.4)

    def arguments(self) -> Sequence[object]:
        mode = "letterbox" if self.letterbox else "squash"
        edges = f"margin {self.margin:g}", f"trim {self.trim:g}"
        return [self.size, mode, *_unless_bilinear(self.interpolation), *edges]

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        frame = np.array(self.frame)
        sizes = geometry.fit(placements[:, SIZE], self.frame) if self.letterbox else frame
        shares = (self.margin + self.trim) * rng.uniform(2, 2) - self.margin
        before, after = np.trunc(shares.swapaxes(0, 1) * sizes)
        placements[:, RESIZED] = sizes + before + after
        placements[:, CORNER] = geometry.centre(sizes, self.frame) + before


def _unless_bilinear(interpolation: str) -> list[str]:
    return [] if interpolation == "bilinear" else [interpolation]


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(Sized):
    """A crop of `scale` of the area, whose aspect ratio is 3/4 to 4/3 of the output's."""

    scale: tuple[float, float] = (0.08, 1.0)
    interpolation: str = "bilinear"
    use_boxes: bool = False
    stages = (0,)
    random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("scale", as_interval("RandomResizedCrop's scale", self.scale, 1))

    def arguments(self) -> Sequence[object]:
        area = f"area {self.scale[0]:g} to {self.scale[1]:g}"
        boxes = ["box-aware"] if self.use_boxes else []
        return [self.size, area, *_unless_bilinear(self.interpolation), *boxes]

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        sizes, aspect = placements[:, SIZE].copy(), self.frame[0] / self.frame[1]
        ratio = 3 / 4 * aspect, 4 / 3 * aspect
        crops = geometry.random_crops(sizes, self.scale, ratio, rng)
        if self.use_boxes:
            retries = rng.fork()
            for _ in range(geometry.BOX_TRIES - 1):
                missed = ~geometry.covers_a_box(crops, sizes, boxes)
                if not missed.any():
                    break
                others = geometry.random_crops(sizes, self.scale, ratio, retries)
                crops[missed] = others[missed]
        placements[:, CROP] = crops
        placements[:, RESIZED] = self.frame


@dataclass(frozen=True, repr=False)
class CenterCrop(Sized):
    """The centre, padded with black if the image is smaller."""

    stages = (1,)

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        placements[:, CORNER] = geometry.centre(placements[:, RESIZED], self.frame)


@dataclass(frozen=True, repr=False)
class RandomCrop(Sized):
    """A crop from anywhere in the image and a border of `padding` pixels, black or reflected."""

    padding: int = 0
    padding_mode: str = "constant"
    stages = (1,)
    random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole("RandomCrop's padding", self.padding, LARGEST_SIZE)
        require_choice("RandomCrop's padding_mode", self.padding_mode, ("constant", "reflect"))
        if self.padding_mode == "reflect" and 2 * self.padding >= min(self.frame):
            raise SettingsError(
                f"A reflected padding of {self.padding} is half or more of a crop of "
                f"{min(self.frame)} pixels. Lower it."
            )

    def arguments(self) -> Sequence[object]:
        return [each for each in super().arguments() if each != "constant"]

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        room = placements[:, RESIZED] + 2 * self.padding - np.array(self.frame)
        placements[:, CORNER] = np.floor(rng.uniform(2) * (room + 1)) - self.padding

    def pad(self, images: np.ndarray, placements: np.ndarray) -> None:
        if self.padding_mode == "reflect":
            geometry.reflect_margins(images, placements)


@dataclass(frozen=True, repr=False)
class RandomHorizontalFlip(Geometric):
    stages = (2,)
    random = True

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        placements[:, FLIP] = rng.uniform() < 0.5


@dataclass(frozen=True, repr=False)
class AlternatingFlip(RandomHorizontalFlip):
    """Mirrors each image in every other epoch, so that any two epochs in a row show both sides."""

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        placements[:, FLIP] = rng.turns()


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

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            values = np.ravel(getattr(self, name)).tolist()
            if len(values) not in (1, 3) or (name == "std" and not all(values)):
                raise SettingsError(
                    f"Normalize's {name} cannot be {values}. Give one number or three, std never 0."
                )
            self._set(name, tuple(values * (3 // len(values))))

    def __call__(self, sample: torch.Tensor) -> torch.Tensor:
        mean, std = (sample.new_tensor(each).view(3, 1, 1) for each in (self.mean, self.std))
        return (sample - mean) / std


@dataclass(frozen=True, repr=False)
class ToHalf(Conversion):
    def __call__(self, sample: torch.Tensor) -> torch.Tensor:
        return sample.half()
