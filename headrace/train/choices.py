"""The settings that a recipe leaves to the data and the model: `auto_settings`."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headrace.config.sections.preprocessing import PreprocessingSpec, height_width, size_text
from headrace.config.settings import Config
from headrace.datasets.sources.base import Source
from headrace.datasets.tools.survey import Survey, survey
from headrace.extras import install_command
from headrace.models.factory import patch_size
from headrace.models.weights import WeightsFile, stored_architecture
from headrace.train.request import Parts

log = logging.getLogger(__name__)

UNEVEN = 1.5
"""The largest class over the smallest."""
OBLONG, MOST_OBLONG = 1.8, 8.0
MIXED_SHAPES = 6.0
"""The widest tenth's aspect ratio over the tallest tenth's."""
CNN_STRIDE = 32
CNN_LR = 4e-4
NEW_HEAD_LR_FACTOR = 25.0


class Choice(NamedTuple):
    name: str
    value: Any
    reason: str = ""
    """Those without one go unannounced."""


def choose_settings(
    config: Config, source: Source, parts: Parts, weights: WeightsFile | None
) -> Config:
    """The weights of an earlier run keep the view of images that they learnt."""
    if config.fallback_model == config.model and config.pretrained:
        log.info(
            f"The model is {config.model}. The recipe's first choice is more accurate, and needs "
            f"`{install_command('transformers')}` and no setting that is for {config.model} alone."
        )
    if not config.auto_settings:
        return config
    stored = stored_architecture(weights, config.model)
    patch = patch_size(config, len(source.classes), stored) if parts.model is None else None
    multiple = patch or CNN_STRIDE
    choices = [*_for_model(config, patch, parts), *_for_classes(source)]
    has_view = (weights and weights.settings) or parts.pipeline is not None
    if not has_view and {"resize_mode", "image_size"} & {*config.auto_settings}:
        if parts.teacher and config.resize_mode != "squash":
            height, width = parts.teacher.config.spec(PreprocessingSpec).size
            choices += _rectangle(config, width / height, multiple, "that is the teacher's shape")
        else:
            choices += _for_images(config, survey(source, config.workers), multiple)
    chosen = [choice for choice in choices if choice.name in config.auto_settings]
    for name, value, reason in chosen:
        if reason:
            log.info(
                f"Chose {name} {size_text(value) if name == 'image_size' else value}: {reason}."
            )
    return replace(config, **{choice.name: choice.value for choice in chosen})


def _for_model(config: Config, patch: int | None, parts: Parts) -> Iterator[Choice]:
    """The recipe's own values suit a pretrained ViT."""
    is_trained = bool(config.pretrained or config.weights)
    has_own_loss = parts.objective is not None or parts.loss is not None
    if not (config.linear_probe and is_trained) or has_own_loss:
        yield Choice("linear_probe", False)
        yield Choice("head_lr_factor", NEW_HEAD_LR_FACTOR)
    if not (patch and is_trained):
        yield Choice("lr", CNN_LR, "the model is not a pretrained ViT")
        yield Choice("layer_decay", None)
        yield Choice("freeze", "none")


def _for_classes(source: Source) -> Iterator[Choice]:
    counts = source.label_counts()
    most, least = counts.max(), counts[counts > 0].min()
    if not source.multi_label and most >= UNEVEN * least:
        yield Choice("class_balance", "loss", f"classes have from {least:,} to {most:,} images")
        yield Choice("best_metric", "balanced_accuracy", "top-1 would favour the large classes")


def _for_images(config: Config, found: Survey, multiple: int) -> Iterator[Choice]:
    tall, wide = np.quantile(found.aspects, [0.1, 0.9])
    if wide / tall >= MIXED_SHAPES:
        yield Choice("resize_mode", "pad", "the images are too unlike in shape to be squashed")
    else:
        yield Choice("resize_mode", "squash", "a crop could cut out what decides the class")
    aspect = min(max(found.aspect, 1 / MOST_OBLONG), MOST_OBLONG)
    is_oblong = (aspect >= OBLONG and tall > 1) or (aspect <= 1 / OBLONG and wide < 1)
    if is_oblong:
        reason = "a typical image is {1:,} high and {0:,} wide".format(*found.size)
        yield from _rectangle(config, aspect, multiple, reason)


def _rectangle(config: Config, aspect: float, multiple: int, reason: str) -> Iterator[Choice]:
    """Of the model's own area."""
    if config.image_size and not config.quarter_turns:
        side = math.sqrt(math.prod(height_width(config.image_size)))
        sides = side / math.sqrt(aspect), side * math.sqrt(aspect)
        size = tuple(max(round(each / multiple), 1) * multiple for each in sides)
        if size[0] != size[1]:
            yield Choice("image_size", size, reason)
