"""Steps that change an image's values once it has its final size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.sections.preprocessing import size_text
from headrace.datasets.decode import native
from headrace.datasets.order import SampleRng
from headrace.datasets.transforms.arguments import as_interval, require_numbers
from headrace.datasets.transforms.steps import Step, as_image
from headrace.errors import SettingsError

# The operations of kernel/colour.c.
KEEP, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREYSCALE, BLUR, SOLARIZE = range(8)
MAX_BLUR_RADIUS = 64


class Photometric(Step):
    def __post_init__(self) -> None:
        probability = getattr(self, "probability", 1)
        require_numbers(f"{type(self).__name__}'s probability", probability, 1, 1)

    def apply(self, images: np.ndarray, rng: SampleRng) -> None:
        """Change NHWC bytes in place."""
        raise NotImplementedError

    def __call__(self, sample: Any) -> Image.Image:
        images = np.array(as_image(sample))[None]
        self.apply(images, SampleRng.from_torch())
        return Image.fromarray(images[0])


class Colour(Photometric):
    """A step made of the kernel's operations. Neighbouring ones run in one call."""

    def operations(self, rng: SampleRng) -> np.ndarray:
        """(operation, amount) pairs, of shape (samples, count, 2)."""
        raise NotImplementedError

    def apply(self, images: np.ndarray, rng: SampleRng) -> None:
        adjust(images, self.operations(rng))


def _sometimes(probability: float, rng: SampleRng, codes: Any, amounts: Any) -> np.ndarray:
    chosen = rng.uniform(1) < probability
    return np.stack(np.broadcast_arrays(np.where(chosen, codes, KEEP), amounts), axis=2)


@dataclass(frozen=True, repr=False)
class ColorJitter(Colour):
    """The four changes come in a random order."""

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in {
            "brightness": 100,
            "contrast": 100,
            "saturation": 100,
            "hue": 0.5,
        }.items():
            require_numbers(f"ColorJitter's {name}", getattr(self, name), 1, most)

    def operations(self, rng: SampleRng) -> np.ndarray:
        reach = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        high = reach + np.array([1, 1, 1, 0])
        low = np.maximum(high - 2 * reach, [0, 0, 0, -0.5])
        amounts = low + (high - low) * rng.uniform(4)
        order = rng.uniform(4).argsort(axis=1)
        codes = np.where(reach[order] > 0, BRIGHTNESS + order, KEEP)
        return _sometimes(self.probability, rng, codes, np.take_along_axis(amounts, order, 1))


@dataclass(frozen=True, repr=False)
class RandomGrayscale(Colour):
    probability: float

    def operations(self, rng: SampleRng) -> np.ndarray:
        return _sometimes(self.probability, rng, GREYSCALE, 0.0)


@dataclass(frozen=True, repr=False)
class GaussianBlur(Colour):
    """Reaches three standard deviations each way, and reflects at the edges."""

    sigma: tuple[float, float] = (0.1, 2.0)
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("sigma", as_interval("GaussianBlur's sigma", self.sigma, 100))

    def operations(self, rng: SampleRng) -> np.ndarray:
        sigmas = self.sigma[0] + (self.sigma[1] - self.sigma[0]) * rng.uniform(1)
        return _sometimes(self.probability, rng, BLUR, sigmas)


@dataclass(frozen=True, repr=False)
class RandomSolarize(Colour):
    probability: float
    threshold: int = 128

    def operations(self, rng: SampleRng) -> np.ndarray:
        return _sometimes(self.probability, rng, SOLARIZE, float(self.threshold))


@dataclass(frozen=True, repr=False)
class RandomVerticalFlip(Photometric):
    def apply(self, images: np.ndarray, rng: SampleRng) -> None:
        chosen = rng.uniform() < 0.5
        images[chosen] = images[chosen, ::-1]


@dataclass(frozen=True, repr=False)
class RandomQuarterTurn(Photometric):
    """Rotate a square image by 0, 90, 180 or 270 degrees."""

    def apply(self, images: np.ndarray, rng: SampleRng) -> None:
        if images.shape[1] != images.shape[2]:
            raise SettingsError(
                f"RandomQuarterTurn needs square images, not {size_text(images.shape[1:3])}."
            )
        turns = np.floor(4 * rng.uniform())
        for count in (1, 2, 3):
            images[turns == count] = np.rot90(images[turns == count], count, (1, 2))


def apply_all(steps: Sequence[Photometric], images: np.ndarray, rng: SampleRng) -> None:
    colours = [step for step in steps if isinstance(step, Colour)]
    if colours and all(type(step).apply is Colour.apply for step in steps):
        adjust(images, np.concatenate([step.operations(rng) for step in colours], axis=1))
    else:
        for step in steps:
            step.apply(images, rng)


def adjust(images: np.ndarray, operations: np.ndarray) -> None:
    operations = np.ascontiguousarray(operations, np.float32)
    if native.kernel():
        native.kernel().adjust(images, operations, operations.shape[1], native.use_simd())
        return
    import torch

    for image, pairs in zip(torch.from_numpy(images).permute(0, 3, 1, 2), operations.tolist()):
        image.copy_(functools.reduce(_adjust_plainly, pairs, image))


def _adjust_plainly(image: Any, pair: Sequence[float]) -> Any:
    from torchvision.transforms import functional

    code, amount = int(pair[0]), pair[1]
    if code == KEEP or (code == BLUR and amount <= 0):
        return image
    if code == GREYSCALE:
        return functional.rgb_to_grayscale(image, 3)
    if code == BLUR:
        radius = min(math.ceil(3 * amount), MAX_BLUR_RADIUS, min(image.shape[1:]) - 1)
        return functional.gaussian_blur(image, 2 * radius + 1, amount)
    return {
        BRIGHTNESS: functional.adjust_brightness,
        CONTRAST: functional.adjust_contrast,
        SATURATION: functional.adjust_saturation,
        HUE: functional.adjust_hue,
        SOLARIZE: functional.solarize,
    }[code](image, amount)
