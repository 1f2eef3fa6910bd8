"""Finding a recipe, and laying the user's own settings over it."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict

import yaml

from headrace.config.checks import contradictions, settings_for_task
from headrace.config.model_names import is_user_model, timm_name
from headrace.config.recipe_file import RecipeFile, plain_name
from headrace.config.sections.data import IMAGENET_DATA
from headrace.config.settings import FIELDS, FORMAT_VERSION, RELEASED_VALUES, Config
from headrace.config.values import parse_settings
from headrace.errors import SettingsError, suggest
from headrace.files import user_path

_PACKAGED = Path(__file__).with_name("shipped")
SHIPPED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "configs"

NO_PATH_DATA = ("shapes", "generated", "synthetic")


class ShippedLayer(Dict[str, Any]):
    """The settings of one of our recipes, which a later release may improve."""


def layers_of(
    recipe: str | os.PathLike[str] | None,
    config_file: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """Each base, the recipe and `settings`, from the bottom up."""
    name = None if recipe is None else os.fspath(recipe)
    if config_file is None:
        layers = _recipe_layers(name)
    else:
        file = RecipeFile(user_path(config_file))
        layers = (
            _file_layers(file, name) if file.names else _recipe_layers(name) + _file_layers(file)
        )
    return [*layers, parse_settings(settings)]


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    return combine([parse_settings(settings)], vars(config))


def combine(
    layers: Sequence[Mapping[str, Any]], beneath: Mapping[str, Any] | None = None
) -> Config:
    stated = dict(beneath or {})
    for layer in layers:
        stated.update(_implied_by(layer, stated), **layer)
    stated.setdefault("exif_rotation", stated.get("data") not in IMAGENET_DATA)
    if any(name.startswith("efficientnet_") for name in stated):
        stated.setdefault("model", "efficientnet-b0")
    config = Config(**stated)
    if config.fallback_model and _needs_fallback(config):
        config = replace(config, model=config.fallback_model)
    if config.task != "auto":
        config = replace(config, **settings_for_task(config.task, vars(config), stated_in(layers)))
    for contradiction in contradictions(config):
        raise SettingsError(contradiction)
    return config


def stated_in(layers: Sequence[Mapping[str, Any]]) -> set[str]:
    """The settings that the user's own layers decide."""
    below: dict[str, Any] = {}
    stated: set[str] = set()
    for layer in layers:
        own = {**_implied_by(layer, below), **layer}
        below.update(own)
        stated |= set() if isinstance(layer, ShippedLayer) else set(own)
    return stated


def from_stored(settings: Mapping[str, Any]) -> Config:
    """The settings that `Config.as_dict` gave, in this release or an earlier one."""
    return Config(**{**RELEASED_VALUES, **parse_settings(settings)})


def to_yaml(settings: Mapping[str, Any]) -> str:
    content = {"format_version": FORMAT_VERSION, **settings}
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def _needs_fallback(c: Config) -> bool:
    """Without the extra; or under settings that were written for the fallback's own modules."""
    names_modules = (
        c.pipeline_splits or c.recompute_checkpoints or c.fine_tune_first_trainable_layer
    )
    if not c.pretrained or names_modules or c.small_stem or c.device == "ipu":
        return True
    return not importlib.util.find_spec("transformers")


def _recipe_layers(name: str | None, via: Sequence[Path] = ()) -> list[dict[str, Any]]:
    if name is None:
        return []
    shipped = shipped_recipes()
    path = (via[-1].parent if via else Path()) / os.path.expanduser(name)
    if plain_name(name) in shipped:
        path = shipped[plain_name(name)]
    elif not path.is_file() and (path.suffix in (".yaml", ".yml") or os.sep in name):
        raise SettingsError(f"There is no recipe file {path}. Check the path.")
    elif not path.is_file():
        hint = suggest(plain_name(name), shipped) or " `headrace recipes` lists them."
        raise SettingsError(f"There is no recipe '{name}'.{hint}")
    if path.resolve() in via:
        raise SettingsError(f"{path} is its own base. Remove a `base` line.")
    return _file_layers(RecipeFile(path), via=via)


def _file_layers(
    file: RecipeFile, name: str | None = None, via: Sequence[Path] = ()
) -> list[dict[str, Any]]:
    recipe = file.recipe(name)
    base = _recipe_layers(recipe.about.get("base"), [*via, file.path.resolve()])
    # A run's config.yaml lists every setting that its release had, and means no others.
    is_whole = recipe.about.get("format_version") == "1" or 2 * len(recipe.settings) > len(FIELDS)
    is_released_run = is_whole and "run_dir" in recipe.settings
    own = {**RELEASED_VALUES, **recipe.settings} if is_released_run else recipe.settings
    return [*base, ShippedLayer(own) if file.path.parent == SHIPPED else own]


def _implied_by(layer: Mapping[str, Any], below: Mapping[str, Any]) -> dict[str, Any]:
    """What must give way beneath `layer`, so that each of its settings takes effect."""
    implied: dict[str, Any] = {}
    if below.get("auto_settings"):
        crops = ("train_crop", "min_crop_area", "crop_ratio", "crop_mode", "use_bbox_info")
        decided = {*layer, "resize_mode"} if any(name in layer for name in crops) else {*layer}
        decided -= {"resize_mode"} if layer.get("resize_mode") == "auto" else set()
        implied["auto_settings"] = tuple(n for n in below["auto_settings"] if n not in decided)
    if "model" in layer:
        implied["fallback_model"] = None
    if layer.get("resize_mode") == "crop":
        implied["crop_mode"] = "center"
    if {"epochs", "training_steps", "time_limit"} & {*layer}:
        implied.update(time_limit=None, length_changes=())
    if "epochs" in layer:
        implied["training_steps"] = None
    if "image_size" in layer or layer.get("half_res_training"):
        implied["train_image_size"] = None
    if layer.get("lr_schedule", "step") != "step":
        implied["lr_epoch_decay"] = ()
    if layer.get("validation_mode", "during") != "during":
        implied["early_stopping"] = None
    if "warmup_epochs" in layer:
        implied["warmup_steps"] = None
    if "loss_scaling" in layer and below.get("initial_loss_scaling") == below.get("loss_scaling"):
        implied["initial_loss_scaling"] = None
    if layer.get("data_path") and below.get("data") in (*NO_PATH_DATA, "real"):
        implied["data"] = "auto"
    if layer.get("data") in NO_PATH_DATA:
        implied["data_path"] = None
    if layer.get("weights") or layer.get("pretrained"):
        implied["continue_from"] = None
    if layer.get("weights"):
        implied["pretrained"] = False
    if layer.get("pretrained"):
        implied["weights"] = None
    if layer.get("pretrained") is False and not layer.get("weights", below.get("weights")):
        implied["frozen_batchnorm"] = False  # there are no statistics to keep
    if layer.get("normalization_location") == "host":
        implied["eight_bit_io"] = False
    if layer.get("train_crop", "resized") != "resized":
        implied["use_bbox_info"] = False
    if layer.get("recompute_checkpoints"):
        implied["recompute_mode"] = "manual"
    model = timm_name(layer.get("model", below.get("model", "")))
    if "model" in below and model != timm_name(below["model"]):
        # These name parts of the model that is being replaced, or suit only its family.
        implied.update(pipeline_splits=(), recompute_checkpoints=())
        implied.update(hidden_dropout=None, attention_dropout=None)
        if is_user_model(model):
            implied.update(dropout=None, drop_path=None)
        if not model.startswith("efficientnet_b"):
            implied.update(efficientnet_group_dim=1, efficientnet_expand_ratio=6)
        if not re.fullmatch(r"(wide_|se)?res(net|next)\d+(_\d+(x\d+d)?)?", model):
            implied["small_stem"] = False
        if below.get("recompute_mode") == "manual" and not layer.get("recompute_checkpoints"):
            implied["recompute_mode"] = "auto"
    if len(below.get("available_memory_proportion", ())) > 1 and "pipeline_splits" in implied:
        implied["available_memory_proportion"] = ()
    if layer.get("recompute_checkpoints") == () and below.get("recompute_mode") == "manual":
        implied["recompute_mode"] = "none"
    return implied
