"""From a decoded image to the model's input."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Optional, Tuple, Union

from headrace.config.sections.setting import setting
from headrace.errors import SettingsError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
SMALLEST_SIDE, LARGEST_SIDE = 8, 8192

ImageSize = Union[int, Tuple[int, int]]
"""The side of a square, or (height, width)."""


def height_width(image_size: ImageSize) -> Tuple[int, int]:
    if isinstance(image_size, (tuple, list)):
        return image_size[0], image_size[1]
    return image_size, image_size


def scaled(image_size: ImageSize, factor: float) -> ImageSize:
    height, width = (int(side * factor) for side in height_width(image_size))
    return height if height == width else (height, width)


def size_text(image_size: ImageSize) -> str:
    """As a user types it: 224, or 128x384."""
    height, width = height_width(image_size)
    return str(height) if height == width else f"{height}x{width}"


def parse_image_size(name: str, given: Any) -> ImageSize:
    """A square always comes out as its side, so that equal sizes compare equal."""
    text = "x".join(map(str, given)) if isinstance(given, (tuple, list)) else str(given)
    try:
        sides = [float(side) for side in re.split(r"\s*[xX×*,\s]\s*", text.strip("[]() "))]
    except ValueError:
        sides = []
    if len(sides) not in (1, 2) or not all(side.is_integer() for side in sides):
        raise SettingsError(
            f"{name} must be a whole number, such as 224, or height by width, such as 128x384, "
            f"not '{text}'."
        )
    if min(sides) < SMALLEST_SIDE:
        raise SettingsError(f"{name} must be at least {SMALLEST_SIDE}, not {text}.")
    if max(sides) > LARGEST_SIDE:
        raise SettingsError(f"{name} must be at most {LARGEST_SIDE}, not {text}.")
    height, width = int(sides[0]), int(sides[-1])
    return height if height == width else (height, width)


@dataclass(frozen=True)
class PreprocessingSettings:
    image_size: Optional[Union[int, Tuple[int, int]]] = setting(
        None,
        "input size: 224, or height by width as in 128x384 (default: the model's)",
        parse=partial(parse_image_size, "image_size"),
    )
    resize_mode: Optional[str] = setting(
        None,
        "how images are fitted to image_size: cropped, stretched (squash) or padded with black "
        "(default: as the weights or the recipe choose, or else crop)",
        choices=("crop", "squash", "pad", "auto"),
    )
    min_image_size: Optional[int] = setting(
        None,
        "raise the pretrained input size to at least this, if the model takes any size",
        least=SMALLEST_SIDE,
        most=LARGEST_SIDE,
    )
    train_image_size: Optional[Union[int, Tuple[int, int]]] = setting(
        None,
        "size of the training crops, if it differs from image_size (FixRes)",
        parse=partial(parse_image_size, "train_image_size"),
    )
    interpolation: Optional[str] = setting(
        None,
        "resize interpolation (default: the weights', or bilinear)",
        choices=("bilinear", "bicubic"),
    )
    crop_ratio: Optional[float] = setting(
        None,
        "validation's centre crop, as timm's crop_pct (default: the weights', or 0.875)",
        above=0,
        most=1.2,
    )
    crop_mode: Optional[str] = setting(
        None,
        "the resize before that crop, as timm's crop_mode (default: the weights', or center)",
        choices=("center", "squash", "border"),
        released="center",
    )
    mean: Optional[Tuple[float, ...]] = setting(
        None, "normalisation mean per channel (default: the weights', or ImageNet's)"
    )
    std: Optional[Tuple[float, ...]] = setting(
        None, "normalisation std per channel (default: the weights', or ImageNet's)", above=0
    )
    train_crop: str = setting(
        "resized",
        "training crop: RandomResizedCrop, a random shift, or the centre crop",
        choices=("resized", "shifted", "center"),
    )
    max_shift: Optional[int] = setting(
        None, "padding of a shifted crop (default: 1/8 of the image)", least=0, most=LARGEST_SIDE
    )
    shift_padding: str = setting(
        "constant",
        "fill that padding with black, or by reflection",
        choices=("constant", "reflect"),
    )
    min_crop_area: float = setting(
        0.08, "minimum scale of RandomResizedCrop, with resize_mode crop", above=0, most=1
    )
    edge_trim: float = setting(
        0.015,
        "most that training crops off each edge, with resize_mode squash or pad",
        least=0,
        most=0.4,
    )
    use_bbox_info: bool = setting(False, "make each random crop cover 10% of a bounding box")
    horizontal_flip: bool = setting(True, "random horizontal flips in training")
    alternating_flip: bool = setting(
        False, "flip each image at random in the first epoch, and then in every other epoch"
    )
    vertical_flip: bool = setting(False, "random vertical flips in training")
    quarter_turns: bool = setting(False, "random 90-degree rotations, for a square image_size")
    color_jitter: Tuple[float, ...] = setting(
        (),
        "ColorJitter: one strength, or brightness, contrast, saturation and optionally hue",
        least=0,
        most=100,
    )
    auto_augment: str = setting(
        "none",
        "AutoAugment's ImageNet or CIFAR-10 policy, RandAugment, or TrivialAugment",
        choices=("none", "imagenet", "cifar10", "rand", "trivial"),
    )
    rand_augment_magnitude: int = setting(9, "RandAugment magnitude", least=0, most=30)
    random_erasing: float = setting(0.0, "random erasing probability", least=0, most=1)
    tta: str = setting(
        "none",
        "test-time augmentation: average over mirror images, and over shifts of one pixel too",
        choices=("none", "flip", "flip_shift"),
        free=True,
    )
    reduced_decode: bool = setting(False, "decode large training JPEGs at 1/2, 1/4 or 1/8 scale")
    eight_bit_io: bool = setting(True, "send uint8 images to the device, and normalise there")
    normalization_location: str = setting(
        "device", "where images are normalised", choices=("host", "device", "none")
    )

    @property
    def normalizes_on_host(self) -> bool:
        return self.normalization_location == "host" and not self.eight_bit_io


@dataclass(frozen=True)
class PreprocessingSpec(PreprocessingSettings):
    """With all that was left to the weights or the data decided."""

    image_size: ImageSize = 224
    resize_mode: str = "crop"
    interpolation: str = "bilinear"
    crop_ratio: float = 0.875
    crop_mode: str = "center"
    mean: Tuple[float, ...] = IMAGENET_MEAN
    std: Tuple[float, ...] = IMAGENET_STD
    precision: str = "32.32"

    @property
    def size(self) -> Tuple[int, int]:
        """(height, width)"""
        return height_width(self.image_size)

    @property
    def keeps_whole_image(self) -> bool:
        return self.resize_mode in ("squash", "pad")
