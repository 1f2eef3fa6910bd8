"""From a decoded image to the model's input."""

from dataclasses import dataclass
from typing import Optional, Tuple

from headrace.config.sections.setting import setting

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class PreprocessingSettings:
    image_size: Optional[int] = setting(
        None, "side of the model's input; unset, the model's own", least=8, most=8192
    )
    min_image_size: Optional[int] = setting(
        None,
        "raise published weights' own size to this, if the model takes any size",
        least=8,
        most=8192,
    )
    train_image_size: Optional[int] = setting(
        None, "another side for the main phase's training crops", least=8, most=8192
    )
    interpolation: Optional[str] = setting(
        None,
        "resizing filter; unset, the weights' own, or bilinear",
        choices=("bilinear", "bicubic"),
    )
    crop_ratio: Optional[float] = setting(
        None, "share of the short side that validation keeps; unset, 0.875", above=0, most=1
    )
    mean: Optional[Tuple[float, ...]] = setting(None, "per-channel mean; unset, ImageNet's")
    std: Optional[Tuple[float, ...]] = setting(
        None, "per-channel standard deviation, likewise", above=0
    )
    train_crop: str = setting(
        "resized",
        "a random resized crop, a random shift of up to an eighth, or validation's centre crop",
        choices=("resized", "shifted", "center"),
    )
    min_crop_area: float = setting(0.08, "least area of a resized crop", above=0, most=1)
    use_bbox_info: bool = setting(False, "make each resized crop cover 10% of one of its boxes")
    horizontal_flip: bool = setting(True, "mirror half of the training images")
    auto_augment: str = setting(
        "none",
        "AutoAugment's ImageNet or CIFAR-10 policy, RandAugment, or TrivialAugment",
        choices=("none", "imagenet", "cifar10", "rand", "trivial"),
    )
    rand_augment_magnitude: int = setting(9, "RandAugment's strength", least=0, most=30)
    reduced_decode: bool = setting(False, "decode large training JPEGs at 1/2, 1/4 or 1/8 scale")
    eight_bit_io: bool = setting(True, "send bytes to the device, and normalise there")
    normalization_location: str = setting(
        "device", "where images are normalised", choices=("host", "device", "none")
    )

    @property
    def normalizes_on_host(self) -> bool:
        return self.normalization_location == "host" and not self.eight_bit_io


@dataclass(frozen=True)
class PreprocessingSpec(PreprocessingSettings):
    """With all that was left to the weights or the data decided."""

    image_size: int = 224
    interpolation: str = "bilinear"
    crop_ratio: float = 0.875
    mean: Tuple[float, ...] = IMAGENET_MEAN
    std: Tuple[float, ...] = IMAGENET_STD
    precision: str = "32.32"
