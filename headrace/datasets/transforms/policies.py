"""AutoAugment, RandAugment and TrivialAugment: torchvision's operations, with our random numbers.

torchvision's own classes draw from torch's global generator, which threads cannot share.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from headrace.datasets.order import SampleRng
from headrace.datasets.transforms.arguments import require_choice, require_whole
from headrace.datasets.transforms.colour import Photometric


class Policy(Photometric):
    geometric: bool
    """Whether to shear, translate and rotate, which move the image's edges out of view."""

    def arguments(self) -> list[object]:
        return [*super().arguments()][:-1] + ["colour only"] * (not self.geometric)

    def choose(self, numbers: list[float], height: int, width: int) -> Iterator[tuple[str, float]]:
        """The operations and their magnitudes, from five numbers in [0, 1)."""
        raise NotImplementedError

    def apply(self, images: np.ndarray, rng: SampleRng) -> None:
        from torchvision.transforms import InterpolationMode, autoaugment

        for pixels, numbers in zip(images, rng.uniform(5).tolist()):
            image = Image.fromarray(pixels)
            for name, magnitude in self.choose(numbers, image.height, image.width):
                if not self.geometric and name.startswith(("Shear", "Translate", "Rotate")):
                    continue
                image = autoaugment._apply_op(
                    image, name, magnitude, InterpolationMode.NEAREST, None
                )
            pixels[...] = np.asarray(image)


@dataclass(frozen=True, repr=False)
class AutoAugment(Policy):
    policy: str = "imagenet"
    geometric: bool = True

    def __post_init__(self) -> None:
        require_choice("AutoAugment's policy", self.policy, ("imagenet", "cifar10", "svhn"))

    def choose(self, numbers: list[float], height: int, width: int) -> Iterator[tuple[str, float]]:
        space = _space("AutoAugment", 10, (height, width))
        pair = _pick(_sub_policies(self.policy), numbers[0])
        for (name, probability, level), luck, sign in zip(pair, numbers[1:3], numbers[3:]):
            if luck < probability:
                yield name, _magnitude(space[name], level or 0, sign)


@dataclass(frozen=True, repr=False)
class RandAugment(Policy):
    """Two operations at one magnitude out of 30."""

    magnitude: int = 9
    geometric: bool = True

    def __post_init__(self) -> None:
        require_whole("RandAugment's magnitude", self.magnitude, 30)

    def choose(self, numbers: list[float], height: int, width: int) -> Iterator[tuple[str, float]]:
        space = _space("RandAugment", 31, (height, width))
        for luck, sign in zip(numbers[:2], numbers[2:]):
            name = _pick(list(space), luck)
            yield name, _magnitude(space[name], self.magnitude, sign)


@dataclass(frozen=True, repr=False)
class TrivialAugment(Policy):
    """One operation at any magnitude, from the wide ranges."""

    geometric: bool = True

    def choose(self, numbers: list[float], height: int, width: int) -> Iterator[tuple[str, float]]:
        space = _space("TrivialAugmentWide", 31)
        name = _pick(list(space), numbers[0])
        yield name, _magnitude(space[name], int(31 * numbers[1]), numbers[2])


def _pick(options: list[Any], number: float) -> Any:
    return options[int(number * len(options))]


def _magnitude(scale: tuple[list[float], bool], level: int, sign: float) -> float:
    levels, signed = scale
    return levels[min(level, len(levels) - 1)] * (-1 if signed and sign < 0.5 else 1)


@functools.lru_cache(maxsize=32)
def _space(transform: str, *arguments: Any) -> dict[str, tuple[list[float], bool]]:
    from torchvision import transforms

    space = getattr(transforms, transform)()._augmentation_space(*arguments)
    return {name: (levels.reshape(-1).tolist(), signed) for name, (levels, signed) in space.items()}


@functools.lru_cache(maxsize=None)
def _sub_policies(name: str) -> list[Any]:
    from torchvision import transforms

    return transforms.AutoAugment(transforms.AutoAugmentPolicy(name)).policies
