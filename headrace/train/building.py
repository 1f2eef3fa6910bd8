"""A run's model and objective: the caller's, or those that the settings describe."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from headrace.config.settings import Config
from headrace.datasets.sources.base import Source
from headrace.errors import SettingsError, some_of
from headrace.models.checkpoint import restored_model
from headrace.models.module_paths import find_modules
from headrace.models.recompute import kept_modules
from headrace.models.weights import WeightsFile, starting_model
from headrace.objectives.base import Objective, state_beside_model
from headrace.objectives.classification import (
    Classification,
    CustomLoss,
    MultiLabel,
    balancing_weights,
)
from headrace.train.request import Parts

log = logging.getLogger(__name__)


def build_model(
    config: Config,
    classes: Sequence[str],
    given: nn.Module | None,
    checkpoint: Mapping[str, Any] | None,
    weights: WeightsFile | None,
) -> tuple[nn.Module, bool]:
    """Also returns whether its head is known to be trained for these classes."""
    if checkpoint:
        origin = f"The checkpoint in {config.run_dir}"
        model, has_head = restored_model(config, checkpoint, origin, given), True
    else:
        model, has_head = (
            starting_model(config, classes, weights) if given is None else (given, False)
        )
    # A misspelt module should fail now, and not when its phase begins.
    kept_modules(model, config.recompute_mode, config.recompute_checkpoints)
    if config.fine_tune_first_trainable_layer:
        find_modules(
            model, config.fine_tune_first_trainable_layer, "fine_tune_first_trainable_layer"
        )
    return model, has_head


def build_objective(
    model: nn.Module, source: Source, parts: Parts, smoothing: float, class_balance: str
) -> Objective:
    classes = len(source.classes)
    if parts.objective is None and parts.loss is None:
        weights = balancing_weights(source.labels, classes) if class_balance == "loss" else None
        kind = MultiLabel if source.multi_label else Classification
        return kind(model, classes, smoothing, weights)
    unused = ["label_smoothing"] * bool(smoothing) + ["class_balance"] * (class_balance == "loss")
    if unused:
        log.info(f"Not used with a loss of your own: {', '.join(unused)}.")
    if parts.objective is None:
        assert parts.loss
        return CustomLoss(model, classes, parts.loss)
    if not hasattr(parts.objective, "model"):
        parts.objective.model = model
    return parts.objective


def restore_objective(objective: Objective, saved: Mapping[str, Any]) -> None:
    own = state_beside_model(objective)
    differing = sorted(
        key
        for key in {*own, *saved}
        if key not in own or key not in saved or own[key].shape != saved[key].shape
    )
    if differing:
        raise SettingsError(
            f"Cannot resume with another objective: its state differs in {some_of(differing, 3)}. "
            "Give `fit` the objective that the run began with."
        )
    objective.load_state_dict(saved, strict=False)
