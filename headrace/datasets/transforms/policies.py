"""AutoAugment, RandAugment and TrivialAugment, with torchvision's ranges; and random erasing.

A policy picks among a fixed menu of operations, so a whole chunk's choices are one look-up.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from headrace.config.sections.preprocessing import IMAGENET_MEAN
from headrace.datasets.order import SampleRng
from headrace.datasets.transforms import policy_operations as operations
from headrace.datasets.transforms.arguments import require_choice, require_whole
from headrace.datasets.transforms.colour import Photometric

NAMES = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"),
    *("Brightness", "Color", "Contrast", "Sharpness", "Posterize", "Solarize"),
    *("AutoContrast", "Equalize", "Invert"),
)
PICKED = len(NAMES) - 1
"""Only AutoAugment inverts."""
GEOMETRIC, SIGNED = slice(1, 6), slice(1, 10)


class Policy(Photometric):
    geometric: bool
    """Whether to shear, translate and rotate, which move the image's edges out of view."""
    levels: ClassVar[int] = 31
    is_wide: ClassVar[bool] = False

    def arguments(self) -> list[object]:
        return [*super().arguments()][:-1] + ([] if self.geometric else ["colour only"])

    def choose(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From five numbers in [0, 1) for each sample: (samples, count) arrays of operations'
        places in NAMES, their levels, and whether their magnitudes are negative."""
        raise NotImplementedError

    def apply(self, images: np.ndarray, rng: SampleRng) -> None:
        names, levels, negative = self.choose(rng.uniform(5))
        menu = _menu(self.levels, self.is_wide, self.geometric, *images.shape[1:3])
        operations.run(images, menu[names, levels, negative.astype(int)])


@dataclass(frozen=True, repr=False)
class AutoAugment(Policy):
    policy: str = "imagenet"
    geometric: bool = True
    levels = 10

    def __post_init__(self) -> None:
        require_choice("AutoAugment's policy", self.policy, ("imagenet", "cifar10", "svhn"))

    def choose(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        pairs = _sub_policies(self.policy)
        names, probabilities, levels = np.moveaxis(
            pairs[(numbers[:, 0] * len(pairs)).astype(int)], 2, 0
        )
        return (
            names.astype(int) * (numbers[:, 1:3] < probabilities),
            levels.astype(int),
            numbers[:, 3:] < 0.5,
        )


@dataclass(frozen=True, repr=False)
class RandAugment(Policy):
    """Two operations at one magnitude out of 30."""

    magnitude: int = 9
    geometric: bool = True

    def __post_init__(self) -> None:
        require_whole("RandAugment's magnitude", self.magnitude, 30)

    def choose(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        names = (numbers[:, :2] * PICKED).astype(int)
        return names, np.full_like(names, self.magnitude), numbers[:, 2:4] < 0.5


@dataclass(frozen=True, repr=False)
class TrivialAugment(Policy):
    """One operation at any magnitude, from the wide ranges."""

    geometric: bool = True
    is_wide = True

    def choose(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (
            (numbers[:, :1] * PICKED).astype(int),
            (numbers[:, 1:2] * self.levels).astype(int),
            numbers[:, 2:3] < 0.5,
        )


@dataclass(frozen=True, repr=False)
class RandomErasing(Photometric):
    """Paint over a rectangle of 2% to a third of the image. `colour` is in 0..1."""

    probability: float = 0.25
    colour: tuple[float, ...] = IMAGENET_MEAN

    def apply(self, images: np.ndarray, rng: SampleRng) -> None:
        numbers, frame = rng.uniform(5), np.array(images.shape[2:0:-1])
        area = frame.prod() * (0.02 + (1 / 3 - 0.02) * numbers[:, 1:2])
        aspect = 0.3 ** (2 * numbers[:, 2:3] - 1)
        size = np.sqrt(area * aspect ** [1, -1]).round().clip(1, frame)
        corner = np.floor(numbers[:, 3:] * (frame - size + 1))
        rows = np.zeros((len(images), 1, operations.WIDTH))
        rows[:, 0, 0] = operations.ERASE * (numbers[:, 0] < self.probability)
        rows[:, 0, 1:5] = np.hstack([corner, corner + size])
        rows[:, 0, 5] = np.rint(255 * np.clip(self.colour, 0, 1)) @ [1 << 16, 1 << 8, 1]
        operations.run(images, rows)


@functools.lru_cache(maxsize=32)
def magnitudes(levels: int, is_wide: bool, height: int, width: int) -> np.ndarray:
    """By operation, level and sign. torch spaces them, as its rounding is part of every run."""
    import torch

    shear, turn, enhancement, bits = (0.99, 135, 0.99, 6) if is_wide else (0.3, 30, 0.9, 4)
    shifts = (32, 32) if is_wide else (150 / 331 * width, 150 / 331 * height)
    ends = [0, shear, shear, *shifts, turn, *[enhancement] * 4]
    rows = [torch.linspace(0, end, levels, dtype=torch.float32) for end in ends]
    rows.append(8 - (torch.arange(levels) / ((levels - 1) / bits)).round())
    rows += [torch.linspace(255, 0, levels, dtype=torch.float32), *[rows[0]] * 3]
    found = np.stack([torch.stack(rows).double().numpy()] * 2, axis=2)
    found[SIGNED, :, 1] *= -1
    return found


@functools.lru_cache(maxsize=32)
def _menu(levels: int, is_wide: bool, geometric: bool, height: int, width: int) -> np.ndarray:
    amounts = magnitudes(levels, is_wide, height, width)
    rows = [
        operations.as_row(NAMES[at[0]], float(each), height, width)
        for at, each in np.ndenumerate(amounts)
    ]
    menu = np.reshape(rows, (*amounts.shape, operations.WIDTH)).astype(np.float64)
    menu[GEOMETRIC] *= geometric
    return menu


@functools.lru_cache(maxsize=None)
def _sub_policies(name: str) -> np.ndarray:
    """Pairs of (place in NAMES, probability, level)."""
    from torchvision import transforms

    pairs = transforms.AutoAugment(transforms.AutoAugmentPolicy(name)).policies
    return np.array([[(NAMES.index(n), p, level or 0) for n, p, level in pair] for pair in pairs])
