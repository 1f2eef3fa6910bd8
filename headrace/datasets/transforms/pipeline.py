"""Lists of steps: building the usual ones, and stripping what a dataset has already applied."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    ImageSize,
    height_width,
)
from headrace.datasets.decode.pillow import decode, like_its_file
from headrace.datasets.transforms import colour, steps
from headrace.datasets.transforms.arguments import (
    LARGEST_SIZE,
    as_interval,
    as_size,
    require_choice,
    require_numbers,
)
from headrace.datasets.transforms.geometry import FILTERS
from headrace.errors import SettingsError


@dataclass
class Pipeline:
    """Steps, applied in order. Any callable may stand among them."""

    transforms: list[Any]
    stripped: list[steps.Step] = field(default_factory=list)
    """Steps that were asked for and are left out, because the stored images have had them."""
    pixels: PixelSpec | None = None
    """A trained model's: how an image becomes 8-bit RGB before the first step."""

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, (list, tuple)):
            raise SettingsError(f"A Pipeline takes a list of steps, not {self.transforms!r}.")
        self.transforms = list(self.transforms)
        for step in self.transforms:
            if not callable(step) or isinstance(step, type):
                hint = f" Write {step.__name__}()." if isinstance(step, type) else ""
                raise SettingsError(f"{step!r} is not a step or a function of an image.{hint}")

    def __call__(self, sample: Any) -> Any:
        if self.pixels:
            image = steps.without_boxes(sample)
            image = image if isinstance(image, Image.Image) else steps.as_image(image)
            sample = decode(like_its_file(image, self.pixels), self.pixels)
        for before, step in zip([steps.Step(), *self.transforms], self.transforms):
            is_ours, follows_ours = isinstance(step, steps.Step), isinstance(before, steps.Step)
            if is_ours and (not follows_ours or isinstance(before, steps.OnArray)):
                _require_usable(sample, before, step)
            sample = step(steps.without_boxes(sample) if follows_ours and not is_ours else sample)
        return sample

    def __repr__(self) -> str:
        stripped = f" (stripped: {', '.join(map(repr, self.stripped))})" if self.stripped else ""
        return ", ".join(map(repr, self.transforms)) + stripped


@dataclass
class MultiCropPipeline:
    """Several views of one image."""

    views: list[Pipeline]

    def __call__(self, sample: Any) -> list[Any]:
        return [view(sample) for view in self.views]


def is_plain(transform: Any, kinds: Any) -> bool:
    """Whether it is of these kinds, and no subclass has changed what calling it does."""
    return isinstance(transform, kinds) and type(transform).__call__.__module__.startswith(
        f"{__package__}."
    )


def short_side(size: int, crop_ratio: float) -> int:
    return math.floor(size / crop_ratio + 1e-9)


def centre_crop_steps(size: ImageSize, crop_ratio: float, interpolation: str) -> list[Any]:
    height, width = (short_side(side, crop_ratio) for side in height_width(size))
    if isinstance(size, int):
        return [steps.Resize(height, interpolation), steps.CenterCrop(size)]
    return [steps.ResizeToCover((height, width), interpolation), steps.CenterCrop(size)]


def conversion_steps(
    half_precision: bool,
    normalize: bool,
    eightbit: bool,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
) -> list[Any]:
    if eightbit:
        return [steps.ToByte()]
    scaled = [steps.ToTensor(), steps.Normalize(tuple(mean), tuple(std))]
    return [*(scaled if normalize else [steps.ToFloat()]), *[steps.ToHalf()] * half_precision]


def get_preprocessing_pipeline(
    train: bool,
    input_size: ImageSize = 224,
    half_precision: bool = False,
    normalize: bool = True,
    eightbit: bool = False,
    use_bbox_info: bool = False,
    fine_tuning: bool = False,
    *,
    interpolation: str = "bilinear",
) -> Pipeline:
    """The standard ImageNet steps. Fine-tuning crops as validation does.

    `eightbit` gives uint8 and leaves normalising to the device, whatever `normalize` says.
    """
    input_size = as_size("input_size", input_size)
    require_choice("interpolation", interpolation, FILTERS)
    if train and not fine_tuning:
        crop = steps.RandomResizedCrop(input_size, (0.08, 1.0), interpolation, use_bbox_info)
        shaping: list[Any] = [crop, steps.RandomHorizontalFlip()]
    else:
        shaping = [steps.IgnoreBboxIfPresent()] if fine_tuning else []
        shaping += centre_crop_steps(input_size, 0.875, interpolation)
    return Pipeline(shaping + conversion_steps(bool(half_precision), normalize, eightbit))


def get_multicrop_pipeline(
    *,
    global_crops: int = 2,
    global_size: ImageSize = 224,
    global_scale: tuple[float, float] = (0.4, 1.0),
    local_crops: int = 8,
    local_size: ImageSize = 96,
    local_scale: tuple[float, float] = (0.05, 0.4),
    jitter: tuple[float, float, float, float] = (0.4, 0.4, 0.2, 0.1),
    jitter_probability: float = 0.8,
    grayscale_probability: float = 0.2,
    blur_sigma: tuple[float, float] = (0.1, 2.0),
    blur_probabilities: tuple[float, float, float] = (1.0, 0.1, 0.5),
    solarize_probability: float = 0.2,
    half_precision: bool = False,
    normalize: bool = True,
    eightbit: bool = False,
) -> MultiCropPipeline:
    """DINO's views, global ones first. A batch is a list with one tensor per view.

    `jitter` is brightness, contrast, saturation and hue. `blur_probabilities` are for the first
    global view, the later global views and the local views. Only later global views are solarised.
    """
    counts = global_crops, local_crops
    if not all(isinstance(n, Integral) and n >= 0 for n in counts) or not 1 <= sum(counts) <= 64:
        raise SettingsError("global_crops and local_crops must come to between 1 and 64 views.")
    global_size = as_size("global_size", global_size)
    local_size = as_size("local_size", local_size)
    as_interval("global_scale", global_scale, 1)
    as_interval("local_scale", local_scale, 1)
    as_interval("blur_sigma", blur_sigma, 100)
    require_numbers("jitter", jitter, 4, 100)
    require_numbers("blur_probabilities", blur_probabilities, 3, 1)
    require_numbers("jitter_probability", jitter_probability, 1, 1)
    require_numbers("grayscale_probability", grayscale_probability, 1, 1)
    require_numbers("solarize_probability", solarize_probability, 1, 1)
    if jitter[3] > 0.5:
        raise SettingsError("jitter's last amount, the hue, must be at most 0.5.")

    def view(size: ImageSize, scale: Sequence[float], blur: float, solarize: float) -> Pipeline:
        return Pipeline(
            [
                steps.RandomResizedCrop(size, (scale[0], scale[1]), "bicubic"),
                steps.RandomHorizontalFlip(),
                colour.ColorJitter(*jitter, jitter_probability),
                colour.RandomGrayscale(grayscale_probability),
                colour.GaussianBlur(blur_sigma, blur),
                *([colour.RandomSolarize(solarize)] if solarize > 0 else []),
                *conversion_steps(bool(half_precision), normalize, eightbit),
            ]
        )

    first, later, local = blur_probabilities
    views = [
        view(global_size, global_scale, later if i else first, solarize_probability if i else 0)
        for i in range(global_crops)
    ]
    views += [view(local_size, local_scale, local, 0) for _ in range(local_crops)]
    return MultiCropPipeline(views)


def parse_step(text: str) -> steps.Resize | steps.CenterCrop | None:
    """The step that a dataset's metadata names, if it is one that can be stored."""
    match = re.fullmatch(
        r"(resize|centercrop)\((?:size=)?([1-9]\d{0,4})(?:,(bilinear|bicubic))?\)",
        re.sub(r"\s", "", str(text)).lower(),
    )
    if not match or int(match[2]) > LARGEST_SIZE:
        return None
    if match[1] == "resize":
        return steps.Resize(int(match[2]), match[3] or "bilinear")
    return steps.CenterCrop(int(match[2]))


def match_preprocess(pipeline: Pipeline, applied_steps: Sequence[str]) -> Pipeline:
    """A new pipeline without the steps at its start that equal `applied_steps`."""
    lead = int(pipeline.transforms[:1] == [steps.IgnoreBboxIfPresent()])
    wanted = pipeline.stripped + pipeline.transforms[lead:]
    stored = [parse_step(text) for text in applied_steps]
    count = 0
    while count < min(len(stored), len(wanted)) and stored[count] == wanted[count]:
        count += 1
    if not _leaves_room(stored[count:], wanted[count:]):
        count = 0
    count = max(count, len(pipeline.stripped))
    return Pipeline(pipeline.transforms[:lead] + wanted[count:], wanted[:count])


def mismatch(pipeline: Pipeline, applied_steps: Sequence[str]) -> str | None:
    """A warning, if a stripped pipeline cannot make what was asked from the stored images."""
    stored = [parse_step(text) for text in applied_steps][len(pipeline.stripped) :]
    wanted = [step for step in pipeline.transforms if isinstance(step, steps.Geometric)]
    if not wanted or (_leaves_room(stored, wanted) and (pipeline.stripped or not stored)):
        return None
    first = wanted[0]
    if isinstance(first, (steps.RandomResizedCrop, steps.JitteredResize)) and all(
        isinstance(step, steps.Resize) and min(step.frame) >= max(first.frame) for step in stored
    ):
        return None
    return (
        f"The images were stored after {', '.join(applied_steps)}, so they cannot give exactly "
        f"{', '.join(map(repr, wanted))}. These steps now run on the stored images. For exact "
        "results, pack the originals again without steps."
    )


def _leaves_room(stored: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Whether the remaining stored steps keep all that the remaining wanted ones need."""
    if not stored:
        return True
    crop = wanted[0] if wanted else None
    return isinstance(crop, steps.CenterCrop) and all(
        isinstance(step, steps.CenterCrop) and min(step.frame) >= max(crop.frame) for step in stored
    )


def _require_usable(sample: Any, maker: Any, step: steps.Step) -> None:
    """Our steps would take the first of several crops, or round floats in 0..1 to black."""
    several = isinstance(sample, (tuple, list)) and type(sample[-1]) is type(sample[0])
    if several and np.shape(sample[-1]) == np.shape(sample[0]):
        raise SettingsError(
            f"{maker!r} gives {len(sample)} images, and {step!r} takes one. Convert and stack "
            "them in a step of your own, and remove those after it."
        )
    wants_levels = not isinstance(step, (steps.Normalize, steps.ToHalf, steps.IgnoreBboxIfPresent))
    floats = hasattr(sample, "is_floating_point") and sample.is_floating_point()
    if wants_levels and floats and sample.max() <= 1 and sample.frac().any():
        raise SettingsError(
            f"{maker!r} gives floats in 0..1, and {step!r} takes 0..255. Remove one of them."
        )
