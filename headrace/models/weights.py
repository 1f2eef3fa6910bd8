"""Starting from weights that exist already: the model hub's, a file's, or another run's."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from headrace.config.model_names import is_transformers_model, is_user_model, timm_name
from headrace.config.phases import with_preprocessing
from headrace.config.recipes import from_stored
from headrace.config.sections.data import IMAGENET_DATA
from headrace.config.sections.model import ARCHITECTURE_SETTINGS, ModelSpec
from headrace.config.sections.pixels import DECODING_SETTINGS, PixelSpec, pixels_text
from headrace.config.sections.preprocessing import parse_image_size
from headrace.config.settings import PREPROCESSING_SETTINGS, Config
from headrace.errors import HeadraceError, SettingsError, some_of
from headrace.models import checkpoint, transformers_format
from headrace.models.factory import (
    create_model,
    designed_size,
    head_of,
    published_settings,
)
from headrace.models.features import logit_layers
from headrace.models.labels import same_classes
from headrace.models.layers import head_parameters
from headrace.models.state_dicts import state_dict_in
from headrace.models.transformers_format import TransformersClassifier

log = logging.getLogger(__name__)


class WeightsFile:
    """Starting weights on the disk. They are read when first needed, and only then."""

    def __init__(self, path: str) -> None:
        self.path = path

    @functools.cached_property
    def content(self) -> Any:
        return checkpoint.read_file(checkpoint.locate(self.path))

    @property
    def settings(self) -> dict[str, Any] | None:
        """Of the run that made them, if they are one of our checkpoints."""
        ours = checkpoint.is_ours(self.content)
        return vars(from_stored(self.content["settings"])) if ours else None


def open_weights(path: str | None) -> WeightsFile | None:
    return WeightsFile(path) if path else None


def remember_input(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Plain values on the module itself, so that they go with it if it is given to `fit`."""
    names = (*DECODING_SETTINGS, *PREPROCESSING_SETTINGS, "resize_mode", "data")
    vars(model)["headrace_input"] = {name: settings[name] for name in names}


def earlier_run(weights: WeightsFile | None, module: nn.Module | None) -> dict[str, Any] | None:
    """The settings of the run that made these weights, or the caller's module or a part of it."""
    if module is None:
        return weights.settings if weights else None
    return next(filter(None, (vars(part).get("headrace_input") for part in module.modules())), None)


def inherited_pixels(
    weights: WeightsFile | None, stated: Collection[str], module: nn.Module | None = None
) -> dict[str, Any]:
    """The pixel settings of the run that made the weights, but for those that are `stated`."""
    if not (settings := earlier_run(weights, module)):
        return {}
    own = PixelSpec(**{name: settings[name] for name in DECODING_SETTINGS}).non_default_pixels
    if settings["data"] in IMAGENET_DATA:  # its orientations are wrong, and other photos' are not
        own.pop("exif_rotation", None)
    found = {name: value for name, value in own.items() if name not in stated}
    if found:
        log.info(
            f"Using {pixels_text(found)}, as the weights' own run did. For images of another "
            "kind, set your own, such as --bands none or --pixel-range auto."
        )
    return found


def with_weights_preprocessing(
    config: Config, weights: WeightsFile | None, module: nn.Module | None = None
) -> Config:
    """Fill each unset preprocessing setting with what the starting weights were trained for.

    `module` is the caller's own, which holds them.
    """
    known = earlier_run(weights, module)
    names = (*PREPROCESSING_SETTINGS, "resize_mode")
    unset = [name for name in names if getattr(config, name) in (None, "auto")]
    if known is None and {*unset} & {*PREPROCESSING_SETTINGS}:
        known = _published_preprocessing(config.spec(ModelSpec), config.min_image_size, module)
    found = {name: known[name] for name in unset if known and known.get(name)}
    config = with_preprocessing(replace(config, **found))
    return replace(config, resize_mode=None) if config.resize_mode == "auto" else config


def _published_preprocessing(
    spec: ModelSpec, min_size: int | None, module: nn.Module | None
) -> dict[str, Any]:
    name = spec.model
    if module is not None and spec.pretrained:
        return _module_preprocessing(module, min_size)
    if is_user_model(name) or not (spec.pretrained or spec.weights):
        return {} if spec.image_size else {"image_size": designed_size(name)}
    if not is_transformers_model(name):
        return _timm_preprocessing(published_settings(name), min_size)
    known = transformers_format.published_preprocessing(name)
    least = 0 if transformers_format.patch_size(name) else min_size or 0
    return {**known, "image_size": max(known["image_size"], least)}


def _timm_preprocessing(published: Mapping[str, Any], min_size: int | None) -> dict[str, Any]:
    least = 0 if published.get("fixed_input_size") else min_size or 0
    size = [max(side, least) for side in published["input_size"][1:]]
    return {
        "image_size": parse_image_size("image_size", size),
        "interpolation": "bilinear" if published["interpolation"] == "bilinear" else "bicubic",
        "crop_ratio": published.get("crop_pct") or 0.875,
        "crop_mode": published.get("crop_mode"),
        "mean": tuple(published["mean"]),
        "std": tuple(published["std"]),
    }


def _module_preprocessing(model: nn.Module, min_size: int | None) -> dict[str, Any]:
    """timm's and Transformers' models say where they came from, even inside another module."""
    for part in model.modules():
        published, name = getattr(part, "pretrained_cfg", None), getattr(part, "name_or_path", "")
        if published:
            built_for = getattr(getattr(part, "patch_embed", None), "img_size", None)
            is_resized = built_for and published.get("fixed_input_size")
            size = {"input_size": (3, *built_for)} if built_for and is_resized else {}
            return _timm_preprocessing({**published, **size}, min_size)
        if name:
            with contextlib.suppress(HeadraceError):  # it was saved without its image processor
                return _published_preprocessing(ModelSpec(name, pretrained=True), min_size, None)
    log.info(
        "The module does not say how its images were prepared. Unless that was ImageNet's way, "
        "give its image_size, mean and std."
    )
    return {}


def inherited_settings(weights: WeightsFile, model: str | None) -> dict[str, Any]:
    """What makes the weights of one of our checkpoints compute what they did in their own run.
    Nothing for other files, or if `model` names another model."""
    settings = weights.settings
    if not settings or (model and _family(model) != _family(settings["model"])):
        return {}
    raw = ["normalization_location"] if settings["normalization_location"] == "none" else []
    return {name: settings[name] for name in (*ARCHITECTURE_SETTINGS, *raw)}


def _family(model: str) -> str:
    """The same for a model whose file has moved, or that is named with a tag for its weights."""
    return model.rpartition(":")[2] if is_user_model(model) else timm_name(model).partition(".")[0]


def stored_architecture(weights: WeightsFile | None, model: str) -> Mapping[str, Any] | None:
    return (
        weights.content.get("architecture")
        if weights and inherited_settings(weights, model)
        else None
    )


def starting_model(
    spec: ModelSpec,
    classes: Sequence[str],
    weights: WeightsFile | None,
    rows: Mapping[int, int] | None = None,
) -> tuple[nn.Module, bool]:
    """Also returns whether its head was trained for these classes. Any other head is replaced.

    With `rows`, that of `weights` is for other outputs, and has these of ours at these places.
    """
    name = spec.model
    if spec.pretrained and is_user_model(name):
        raise SettingsError(
            f"pretrained is for published models, and model is {name}. "
            "Give its weights as --weights, or pass --no-pretrained."
        )
    model = create_model(spec, len(classes), spec.pretrained, stored_architecture(weights, name))
    if weights:
        has_head = _load(model, name, weights, rows)
        if rows:
            log.info(
                f"The head keeps its rows for the {len(rows):,} of {len(classes):,} classes that "
                "the weights know."
            )
        elif not has_head:
            log.info(f"The weights were trained on other labels, so {name} gets a new head.")
        return model, has_head
    has_head = spec.pretrained and same_classes(published_classes(name), classes)
    if isinstance(model, TransformersClassifier):
        return model, has_head and transformers_format.load_published_head(model, name)
    if spec.pretrained and not has_head:
        # timm would keep a head of the right size, whatever its classes.
        for old, new in zip(head_of(model), head_of(create_model(spec, len(classes)))):
            old.load_state_dict(new.state_dict())
    return model, has_head


def published_classes(name: str) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if is_transformers_model(name):
        labels, imagenet = transformers_format.published_labels(name), ImageNetInfo()
        first = imagenet.index_to_description(0).split(",")[0]
        is_imagenet = len(labels) == imagenet.num_classes() and labels[0].startswith(first)
        return list(imagenet.label_names()) if is_imagenet else labels
    published = {} if is_user_model(name) else published_settings(name)
    if published.get("label_names"):
        return list(published["label_names"])
    subset = infer_imagenet_subset(published)
    return list(ImageNetInfo(subset).label_names()) if subset else []


def _load(
    model: nn.Module, name: str, weights: WeightsFile, rows: Mapping[int, int] | None
) -> bool:
    """Returns whether all of the head is the weights' own."""
    content = weights.content
    own = model.state_dict()
    given = state_dict_in(content, own, weights.path)
    if isinstance(model, TransformersClassifier) and checkpoint.is_ours(content):
        given = transformers_format.with_current_names(model, given)
    head = head_parameters(model)
    head_keys = {key for key, parameter in model.named_parameters() if id(parameter) in head}
    if rows:
        keep_head = _keep_rows(model, given, rows)
    else:
        fits = all(key in given and given[key].shape == own[key].shape for key in head_keys)
        keep_head = fits and rows is None
        given.update({} if keep_head else {key: own[key] for key in head_keys})
    _resample_positions(model, given)
    counters = {key: own[key] for key in own if key.endswith("num_batches_tracked")}
    given = {**counters, **given}
    faults = {
        "lack": [key for key in own if key not in given],
        "have the extra": [key for key in given if key not in own],
        "have other shapes for": [k for k in own if k in given and given[k].shape != own[k].shape],
    }
    if any(faults.values()):
        listed = "; ".join(
            f"they {what} {some_of(keys, 3)}" for what, keys in faults.items() if keys
        )
        origin = f" ({content['settings']['model']})" if checkpoint.is_ours(content) else ""
        raise HeadraceError(
            f"The weights in {weights.path} do not fit {name}: {listed}. Set --model "
            f"and --norm-type to those that they were trained with{origin}."
        )
    model.load_state_dict(given)
    return keep_head


def _keep_rows(model: nn.Module, given: dict[str, torch.Tensor], rows: Mapping[int, int]) -> bool:
    """The other rows stay fresh. Returns whether there are none."""
    layers = logit_layers(model)
    last = {id(parameter) for layer in layers for parameter in layer.parameters()}
    for key, parameter in model.named_parameters():
        if id(parameter) in last and key in given and given[key].shape[1:] == parameter.shape[1:]:
            values = parameter.detach().clone()
            values[list(rows)] = given[key][list(rows.values())]
            given[key] = values
    return len(rows) == len(layers[0].weight)


def _resample_positions(model: Any, given: dict[str, torch.Tensor]) -> None:
    """Let a ViT start from weights for another image size, as timm does for the hub's."""
    grid = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    if grid and "pos_embed" in given and getattr(model, "pos_embed", None) is not None:
        from timm.layers import resample_abs_pos_embed

        prefix = model.pos_embed.shape[1] - grid[0] * grid[1]
        if given["pos_embed"].ndim == 3 and given["pos_embed"].shape[2] == model.pos_embed.shape[2]:
            given["pos_embed"] = resample_abs_pos_embed(given["pos_embed"], grid, None, prefix)
