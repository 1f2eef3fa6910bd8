"""The pipeline and the plan that a recipe's preprocessing settings describe."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from headrace.config.sections.preprocessing import PreprocessingSpec, size_text
from headrace.datasets.transforms import colour, pipeline, policies, steps
from headrace.datasets.transforms.plan import Plan
from headrace.errors import SettingsError


def make_pipeline(spec: PreprocessingSpec, augment: bool) -> pipeline.Pipeline:
    shaping = [*_training_crop(spec), *_augmentation(spec)] if augment else _validation_crop(spec)
    half, normalize = spec.precision.startswith("16."), spec.normalizes_on_host
    conversion = pipeline.conversion_steps(half, normalize, spec.eight_bit_io, spec.mean, spec.std)
    return pipeline.Pipeline(shaping + conversion)


def shaping_of(spec: PreprocessingSpec) -> pipeline.Pipeline:
    """Validation's steps from a PIL image to the PIL image that the model sees."""
    return pipeline.Pipeline(_validation_crop(spec))


def make_plan(spec: PreprocessingSpec, augment: bool, applied_steps: tuple[str, ...] = ()) -> Plan:
    """Only random crops decode at reduced scale: a score must not depend on that shortcut."""
    return Plan(make_pipeline(spec, augment), applied_steps, augment and spec.reduced_decode)


def describe_validation(spec: PreprocessingSpec) -> dict[str, Any]:
    """Plain values, for readers that know nothing of our settings. docs/preprocessing.md has them.

    With no normalisation, `mean` and `std` undo the division by 255.
    """
    first = _validation_crop(spec)[0]
    resize = spec.size if spec.keeps_whole_image else getattr(first, "within", first.size)
    by_crop_mode = {"squash": "squash", "border": "pad"}.get(spec.crop_mode)
    mode = spec.resize_mode if spec.keeps_whole_image else by_crop_mode
    raw = spec.normalization_location == "none"
    return {
        **({"resize_mode": mode} if mode else {}),
        **({"fill": list(first.fill)} if isinstance(first, steps.Border) else {}),
        "resize": resize if isinstance(resize, int) else list(resize),
        "interpolation": spec.interpolation,
        "crop": spec.image_size if isinstance(spec.image_size, int) else list(spec.size),
        "mean": [0.0] * 3 if raw else list(spec.mean),
        "std": [1 / 255] * 3 if raw else list(spec.std),
    }


def _validation_crop(spec: PreprocessingSpec) -> list[Any]:
    if spec.resize_mode == "squash":
        return [steps.Resize(spec.size, spec.interpolation)]
    if spec.resize_mode == "pad":
        return [steps.Letterbox(spec.image_size, spec.interpolation)]
    height, width = (pipeline.short_side(side, spec.crop_ratio) for side in spec.size)
    if spec.crop_mode == "squash":
        resize = steps.Resize((height, width), spec.interpolation)
        return [resize, steps.CenterCrop(spec.image_size)]
    if spec.crop_mode == "border":
        fill = tuple(min(max(round(255 * level), 0), 255) for level in spec.mean)
        return [steps.Border(spec.image_size, (height, width), fill, spec.interpolation)]
    return pipeline.centre_crop_steps(spec.image_size, spec.crop_ratio, spec.interpolation)


def _training_crop(spec: PreprocessingSpec) -> list[Any]:
    size = spec.image_size
    if spec.train_crop == "center":
        return _validation_crop(spec)
    if spec.keeps_whole_image:
        letterbox = spec.resize_mode == "pad"
        return [steps.JitteredResize(size, letterbox, spec.interpolation, trim=spec.edge_trim)]
    if spec.train_crop == "shifted":
        shift = min(spec.size) // 8 if spec.max_shift is None else spec.max_shift
        return [_validation_crop(spec)[0], steps.RandomCrop(size, shift, spec.shift_padding)]
    area = spec.min_crop_area, 1.0
    return [steps.RandomResizedCrop(size, area, spec.interpolation, spec.use_bbox_info)]


def _augmentation(spec: PreprocessingSpec) -> Iterator[steps.Step]:
    if spec.horizontal_flip:
        yield steps.AlternatingFlip() if spec.alternating_flip else steps.RandomHorizontalFlip()
    if spec.vertical_flip:
        yield colour.RandomVerticalFlip()
    if spec.quarter_turns:
        if spec.size[0] != spec.size[1]:
            raise SettingsError(
                f"quarter_turns needs a square image_size, not {size_text(spec.size)}. "
                "horizontal_flip and vertical_flip together give the half turn."
            )
        yield colour.RandomQuarterTurn()
    if any(spec.color_jitter):
        yield _colour_jitter(spec.color_jitter)
    geometric = not spec.keeps_whole_image
    if spec.auto_augment == "rand":
        yield policies.RandAugment(spec.rand_augment_magnitude, geometric)
    elif spec.auto_augment == "trivial":
        yield policies.TrivialAugment(geometric)
    elif spec.auto_augment != "none":
        yield policies.AutoAugment(spec.auto_augment, geometric)
    if spec.random_erasing:
        yield policies.RandomErasing(spec.random_erasing, spec.mean)


def _colour_jitter(amounts: tuple[float, ...]) -> colour.ColorJitter:
    if len(amounts) not in (1, 3, 4):
        raise SettingsError(
            "color_jitter is one number, or three for brightness, contrast and saturation, or "
            f"four with the hue, not {len(amounts)}."
        )
    return colour.ColorJitter(*(amounts * 3 if len(amounts) == 1 else amounts))
