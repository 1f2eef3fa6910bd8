"""From a recipe and the settings on top of it to a Config."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from headrace.config.recipes import ShippedLayer, combine, layers_of
from headrace.config.sections.data import SELECTING
from headrace.config.sections.model import ARCHITECTURE_SETTINGS
from headrace.config.settings import Config
from headrace.errors import SettingsError

if TYPE_CHECKING:
    from headrace.models.weights import WeightsFile

NOT_A_RECIPE = {*SELECTING, "run_dir", "earlier_data"} - {"holdout"}
"""A run that is continued with no recipe lends all its settings but these."""


def load_config(
    recipe: str | os.PathLike[str] | None = None,
    config_file: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Config:
    """The settings of a recipe, given by name or as a file, with `settings` on top.

    `config_file` either holds named recipes, of which `recipe` picks one, or plain settings,
    which go between the recipe and `settings`.
    """
    return combine_with_weights(layers_of(recipe, config_file, settings))[0]


def combine_with_weights(
    layers: Sequence[dict[str, Any]], beneath: Mapping[str, Any] | None = None
) -> tuple[Config, WeightsFile | None]:
    """Starting weights that are one of our checkpoints bring their architecture with them.

    Also returns those weights if that took reading them, so that nobody reads them again.
    """
    own = [copy.copy(layer) for layer in layers]  # a shipped recipe's stays one
    for each in own:
        run = each.get("continue_from")
        if run and (each.get("weights") or run) != run:
            raise SettingsError(
                "continue_from and weights each name the starting weights. Drop one."
            )
        each.update({"weights": run} if run else {})
    named = (layer for layer in reversed(own) if "weights" in layer or layer.get("pretrained"))
    layer: dict[str, Any] = next(named, {})
    # A run's own config.yaml says it all, and must outlast the weights that it began with.
    path = layer.get("weights") or ""
    if not (os.path.exists(path) or "://" in path) or layer.keys() >= {*ARCHITECTURE_SETTINGS}:
        return combine(own, beneath), None
    from headrace.models.weights import WeightsFile, inherited_settings

    weights = WeightsFile(layer["weights"])
    layer.update({**inherited_settings(weights, layer.get("model")), **layer})
    if layer.get("continue_from") and weights.settings and len(own) == 1 and not beneath:
        recipe = {n: v for n, v in weights.settings.items() if n not in NOT_A_RECIPE}
        if "epochs" in layer and recipe.get("training_steps") and recipe.get("warmup_epochs"):
            recipe["warmup_steps"] = None  # as time_limit stretched it, for another length
        own.insert(0, ShippedLayer(recipe))
    return combine(own, beneath), weights
