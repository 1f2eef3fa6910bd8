"""From a model's name to a module."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import timm
import torch
from torch import nn

from headrace.config.model_names import (
    SHORT_NAMES,
    is_transformers_model,
    is_user_model,
    natural_size,
    timm_name,
)
from headrace.config.sections.model import ModelSpec
from headrace.errors import HeadraceError, SettingsError, first_line, some_of, suggest
from headrace.models import airbench, transformers_format  # noqa: F401 (airbench registers itself)
from headrace.models.blur_pool import add_blur_pool
from headrace.models.custom import build_custom, find_builder
from headrace.models.efficientnet import EFFICIENTNET_SCALES, scaled_efficientnet
from headrace.models.norms import replace_norms


def create_model(
    spec: ModelSpec,
    num_classes: int,
    from_hub: bool = False,
    architecture: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A model whose fresh weights follow from the seed alone.

    A checkpoint's `architecture` builds a Transformers model with no model hub.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed % 2**64)
        if is_user_model(spec.model):
            model = build_custom(
                spec.model, num_classes, spec.image_size or natural_size(spec.model)
            )
        elif is_transformers_model(spec.model):
            stored = (architecture or {}).get("transformers")
            model = transformers_format.build(spec, num_classes, from_hub, stored)
        else:
            model = _timm_model(spec, num_classes, from_hub)
        if spec.small_stem:
            _shrink_stem(model, spec.model)
    if spec.blur_pool and not add_blur_pool(model):
        raise SettingsError(f"{spec.model} has no layer that blur_pool applies to. Turn that off.")
    replace_norms(
        model,
        spec.norm_type,
        spec.norm_num_groups,
        spec.norm_eps,
        spec.batchnorm_momentum,
        spec.enable_fast_groupnorm,
    )
    return model


def published_settings(name: str) -> dict[str, Any]:
    """What timm records about a model's pretrained weights."""
    if ":" in name:
        try:
            source, _, place = name.partition(":")
            hub = timm.models._hub
            read = (
                hub.load_model_config_from_path
                if "local" in source
                else hub.load_model_config_from_hf
            )
            return dict(vars(timm.models.PretrainedCfg(**read(place)[0])))
        except Exception as error:
            raise _unreachable(name, error) from None
    architecture, _, tag = timm_name(name).partition(".")
    if not timm.is_model(architecture):
        hint = suggest(architecture, [*timm.list_models(), *SHORT_NAMES])
        raise SettingsError(
            f"There is no model '{name}'.{hint or ' Give a timm name, or module:function.'}"
        )
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and timm_name(name) not in tagged:
        raise SettingsError(
            f"{architecture} has no weights tagged '{tag}'. It has {some_of(tagged) or 'none'}."
        )
    return dict(vars(timm.get_pretrained_cfg(timm_name(name)) or timm.models.PretrainedCfg()))


def require_known(name: str) -> None:
    """Refuse a name that builds no model, without building one."""
    if is_user_model(name):
        find_builder(name)
    elif is_transformers_model(name):
        transformers_format.patch_size(name)
    else:
        published_settings(name)


def designed_size(name: str) -> int:
    """The input size of a model that starts from fresh weights."""
    if is_user_model(name) or is_transformers_model(name):
        return natural_size(name)
    size = published_settings(name)["input_size"][-1]
    # timm's weights for these were trained at smaller sizes than the paper's.
    return natural_size(name) if timm_name(name).partition(".")[0] in EFFICIENTNET_SCALES else size


def patch_size(
    spec: ModelSpec, num_classes: int, architecture: Mapping[str, Any] | None
) -> int | None:
    """None unless the model is a ViT: one that cuts images into patches, for attention."""
    if is_transformers_model(spec.model):
        stored = (architecture or {}).get("transformers")
        return transformers_format.patch_size(spec.model, stored)
    return patch_size_of(create_model(spec, num_classes))


def patch_size_of(model: nn.Module) -> int | None:
    layers = list(model.modules())
    first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    attends = any(re.search("Attention|Attn", type(layer).__name__) for layer in layers)
    return (
        first.stride[0]
        if attends and first and first.stride == first.kernel_size != (1, 1)
        else None
    )


def head_of(model: nn.Module) -> list[nn.Module]:
    """The layers that produce the logits: the model's word, or the last with one per class."""
    finder: Any = getattr(model, "get_classifier", None)
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, nn.Conv2d))]
    fitting = [m for m in layers if len(m.weight) == getattr(model, "num_classes", None)]
    found = finder() if finder else (fitting or layers)[-1:]
    return [found] if isinstance(found, nn.Module) else list(found)


def _timm_model(spec: ModelSpec, num_classes: int, from_hub: bool) -> nn.Module:
    name, published = timm_name(spec.model), published_settings(spec.model)
    options: dict[str, Any] = {"num_classes": num_classes}
    rates = {"drop_rate": spec.dropout, "drop_path_rate": spec.drop_path}
    if spec.hidden_dropout:
        rates.update(pos_drop_rate=spec.hidden_dropout, proj_drop_rate=spec.hidden_dropout)
    if spec.attention_dropout:
        rates.update(attn_drop_rate=spec.attention_dropout)
    options.update({key: rate for key, rate in rates.items() if rate is not None})
    shape = spec.efficientnet_group_dim, spec.efficientnet_expand_ratio
    if name in EFFICIENTNET_SCALES and not from_hub:
        return scaled_efficientnet(name, *shape, **options)
    if published["fixed_input_size"]:
        options["img_size"] = spec.image_size or natural_size(name)
        if spec.half_res_training or spec.train_image_size or spec.initial_image_size:
            options["dynamic_img_size"] = True
    if (
        from_hub
        and not any(published[key] for key in ("url", "hf_hub_id", "file"))
        and ":" not in name
    ):
        raise SettingsError(f"{name} has no pretrained weights. Choose another, or give --weights.")
    try:
        return timm.create_model(name, pretrained=from_hub, **options)
    except (TypeError, AssertionError) as error:
        raise SettingsError(
            f"timm cannot build {name} with {options}: {first_line(error)}. "
            "Change the settings behind those, or the model."
        ) from None
    except Exception as error:
        if from_hub:
            raise _unreachable(name, error) from None
        raise


def _unreachable(name: str, error: Exception) -> HeadraceError:
    return HeadraceError(
        f"Cannot get the weights of {name} from the model hub ({first_line(error)}). Check the "
        "connection to huggingface.co, or download the file elsewhere and give it as --weights."
    )


def _shrink_stem(model: nn.Module, name: str) -> None:
    first = getattr(model, "conv1", None)
    if not isinstance(first, nn.Conv2d) or not hasattr(model, "maxpool"):
        raise SettingsError(f"small_stem is for plain ResNets, and model is {name}. Turn it off.")
    model.conv1 = nn.Conv2d(3, first.out_channels, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
