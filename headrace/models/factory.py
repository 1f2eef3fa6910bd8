"""From a model's name to a module."""

from __future__ import annotations

from typing import Any

import timm
import torch
from torch import nn

from headrace.config.model_names import SHORT_NAMES, is_user_model, natural_size, timm_name
from headrace.config.settings import Config
from headrace.errors import HeadraceError, SettingsError, first_line, some_of, suggest
from headrace.models.custom import build_custom
from headrace.models.efficientnet import EFFICIENTNET_SCALES, scaled_efficientnet
from headrace.models.norms import replace_norms


def create_model(config: Config, num_classes: int, from_hub: bool = False) -> nn.Module:
    """A model whose fresh weights follow from the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed % 2**64)
        if is_user_model(config.model):
            size = config.image_size or natural_size(config.model)
            model = build_custom(config.model, num_classes, size)
        else:
            model = _timm_model(config, num_classes, from_hub)
        if config.small_stem:
            _shrink_stem(model, config.model)
    replace_norms(
        model,
        config.norm_type,
        config.norm_num_groups,
        config.norm_eps,
        config.batchnorm_momentum,
        config.enable_fast_groupnorm,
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


def head_of(model: nn.Module) -> list[nn.Module]:
    """The layers that produce the logits: the model's word, or the last with one per class."""
    finder: Any = getattr(model, "get_classifier", None)
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, nn.Conv2d))]
    fitting = [m for m in layers if len(m.weight) == getattr(model, "num_classes", None)]
    found = finder() if finder else (fitting or layers)[-1:]
    return [found] if isinstance(found, nn.Module) else list(found)


def _timm_model(config: Config, num_classes: int, from_hub: bool) -> nn.Module:
    name, published = timm_name(config.model), published_settings(config.model)
    options: dict[str, Any] = {"num_classes": num_classes}
    rates = {"drop_rate": config.dropout, "drop_path_rate": config.drop_path}
    options.update({key: rate for key, rate in rates.items() if rate is not None})
    shape = config.efficientnet_group_dim, config.efficientnet_expand_ratio
    if name in EFFICIENTNET_SCALES and not from_hub:
        return scaled_efficientnet(name, *shape, **options)
    if published["fixed_input_size"]:
        options["img_size"] = config.image_size or natural_size(name)
        if config.half_res_training or config.train_image_size:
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
