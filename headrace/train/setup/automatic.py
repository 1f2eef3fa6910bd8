"""The settings that a recipe leaves to the data and the model: `auto_settings`."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from torch import nn

from headrace.config.sections.model import ModelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec, size_text
from headrace.config.settings import Config
from headrace.datasets.sources.base import Source
from headrace.datasets.tools.survey import Survey, survey
from headrace.errors import SettingsError
from headrace.extras import install_command
from headrace.models.factory import patch_size, patch_size_of
from headrace.models.features import logit_layers
from headrace.models.layers import parameter_depths
from headrace.models.weights import WeightsFile, earlier_run, inherited_pixels, stored_architecture
from headrace.tasks.base import Choice, Task
from headrace.train.setup.request import Overrides
from headrace.train.supervision import Supervision

log = logging.getLogger(__name__)

OBLONG, MOST_OBLONG = 1.8, 8.0
MIXED_SHAPES = 6.0
"""The widest tenth's aspect ratio over the tallest tenth's."""
CNN_STRIDE = 32
CNN_LR = 4e-4
NEW_HEAD_LR_FACTOR = 25.0


def starting_settings(
    spec: ModelSpec, stated: Collection[str], overrides: Overrides, weights: WeightsFile | None
) -> dict[str, Any]:
    """What the starting weights decide before any image is read."""
    found = inherited_pixels(weights, stated, overrides.model)
    if overrides.model is None or not spec.pretrained:
        return found
    variances = [b for name, b in overrides.model.named_buffers() if name.endswith("running_var")]
    if variances and all((each == 1).all() for each in variances):  # it has never seen an image
        return {**found, **dict.fromkeys({"pretrained", "frozen_batchnorm"} - {*stated}, False)}
    log.info("The recipe takes the module to be pretrained. If it is not, give pretrained=False.")
    return found


def choose_settings(
    config: Config,
    source: Source,
    task: Task,
    overrides: Overrides,
    supervision: Supervision,
    weights: WeightsFile | None,
) -> dict[str, Any]:
    """The weights of an earlier run keep the view of images that they learnt."""
    if config.fallback_model == config.model and config.pretrained:
        log.info(
            f"The model is {config.model}. The recipe's first choice is more accurate, and needs "
            f"`{install_command('transformers')}` and no setting that is for {config.model} alone."
        )
    if not config.auto_settings:
        return {}
    spec, stored = config.spec(ModelSpec), stored_architecture(weights, config.model)
    module = overrides.model
    patch = patch_size(spec, len(task.classes), stored) if module is None else patch_size_of(module)
    choices = [*_for_model(spec, patch, overrides), *task.automatic_settings(source)]
    has_view = earlier_run(weights, module) or overrides.pipeline is not None
    if not has_view and {"resize_mode", "image_size"} & {*config.auto_settings}:
        view, multiple = config.spec(PreprocessingSpec), patch or CNN_STRIDE
        role, other = next(iter(supervision.models.items()), ("", None))
        if other and config.resize_mode != "squash":
            height, width = other.preprocessing.size
            choices += _rectangle(view, width / height, multiple, f"that is the {role}'s shape")
        else:
            choices += _for_images(view, survey(source, config.workers), multiple)
    built_in = {"image_size"} if module is not None and patch else set()
    chosen = [choice for choice in choices if choice.name in {*config.auto_settings} - built_in]
    for name, value, reason in chosen:
        if reason:
            log.info(
                f"Chose {name} {size_text(value) if name == 'image_size' else value}: {reason}."
            )
    return {choice.name: choice.value for choice in chosen}


def _for_model(spec: ModelSpec, patch: int | None, overrides: Overrides) -> Iterator[Choice]:
    """The recipe's own values suit a pretrained ViT."""
    is_trained, module = bool(spec.pretrained or spec.weights), overrides.model
    can_probe = not overrides.has_loss and (module is None or _has_linear_head(module))
    if not (spec.linear_probe and is_trained and can_probe):
        yield Choice("linear_probe", False)
        yield Choice("head_lr_factor", NEW_HEAD_LR_FACTOR)
    if not (patch and is_trained):
        yield Choice("lr", CNN_LR, "the model is not a pretrained ViT")
        yield Choice("layer_decay", None)
        yield Choice("freeze", "none")
    elif module is not None and _has_too_few_blocks(module, spec.freeze):
        yield Choice("freeze", "none", "the model has too few blocks")


def _has_too_few_blocks(module: nn.Module, freeze: str | int) -> bool:
    return isinstance(freeze, int) and max(parameter_depths(module).values()) <= freeze


def _has_linear_head(module: nn.Module) -> bool:
    try:
        return all(layer.bias is not None for layer in logit_layers(module))
    except SettingsError:
        return False


def _for_images(spec: PreprocessingSpec, found: Survey, multiple: int) -> Iterator[Choice]:
    tall, wide = np.quantile(found.aspects, [0.1, 0.9])
    if wide / tall >= MIXED_SHAPES:
        yield Choice("resize_mode", "pad", "the images are too unlike in shape to be squashed")
    else:
        yield Choice("resize_mode", "squash", "a crop could cut out what decides the class")
    aspect = min(max(found.aspect, 1 / MOST_OBLONG), MOST_OBLONG)
    is_oblong = (aspect >= OBLONG and tall > 1) or (aspect <= 1 / OBLONG and wide < 1)
    if is_oblong:
        reason = "a typical image is {1:,} high and {0:,} wide".format(*found.size)
        yield from _rectangle(spec, aspect, multiple, reason)


def _rectangle(
    spec: PreprocessingSpec, aspect: float, multiple: int, reason: str
) -> Iterator[Choice]:
    """Of the model's own area."""
    if not spec.quarter_turns:
        side = math.sqrt(math.prod(spec.size))
        sides = side / math.sqrt(aspect), side * math.sqrt(aspect)
        size = tuple(max(round(each / multiple), 1) * multiple for each in sides)
        if size[0] != size[1]:
            yield Choice("image_size", size, reason)
