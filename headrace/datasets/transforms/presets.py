"""The pipeline and the plan that a recipe's preprocessing settings describe."""

from __future__ import annotations

from typing import Any

from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.transforms import pipeline, policies, steps
from headrace.datasets.transforms.plan import Plan


def make_pipeline(spec: PreprocessingSpec, augment: bool) -> pipeline.Pipeline:
    size = spec.image_size
    shaping: list[Any] = pipeline.centre_crop_steps(size, spec.crop_ratio, spec.interpolation)
    if augment and spec.train_crop == "resized":
        area = spec.min_crop_area, 1.0
        shaping = [steps.RandomResizedCrop(size, area, spec.interpolation, spec.use_bbox_info)]
    elif augment and spec.train_crop == "shifted":
        shaping = [shaping[0], steps.RandomCrop(size, size // 8)]
    if augment and spec.horizontal_flip:
        shaping.append(steps.RandomHorizontalFlip())
    if augment and spec.auto_augment != "none":
        others = {
            "rand": policies.RandAugment(spec.rand_augment_magnitude),
            "trivial": policies.TrivialAugment(),
        }
        shaping.append(others.get(spec.auto_augment, policies.AutoAugment(spec.auto_augment)))
    half, normalize = spec.precision.startswith("16."), spec.normalizes_on_host
    conversion = pipeline.conversion_steps(half, normalize, spec.eight_bit_io, spec.mean, spec.std)
    return pipeline.Pipeline(shaping + conversion)


def make_plan(spec: PreprocessingSpec, augment: bool, applied_steps: tuple[str, ...] = ()) -> Plan:
    """Only random crops decode at reduced scale: a score must not depend on that shortcut."""
    return Plan(make_pipeline(spec, augment), applied_steps, augment and spec.reduced_decode)
