"""A run's model and objective: the caller's, or those that the settings describe."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.sources.base import Source
from headrace.errors import SettingsError, some_of
from headrace.export.classifier import load_classifier
from headrace.export.folder import is_export
from headrace.models.checkpoint import Trained, load_trained, restored_model
from headrace.models.classifier import Classifier
from headrace.models.module_paths import find_modules
from headrace.models.recompute import kept_modules
from headrace.models.weights import WeightsFile, starting_model
from headrace.objectives.base import Objective, state_beside_model
from headrace.objectives.classification import (
    Classification,
    CustomLoss,
    LogitAdjusted,
    MultiLabel,
    balancing_weights,
)
from headrace.objectives.distillation import Distillation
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
    model: nn.Module, source: Source, parts: Parts, spec: ObjectiveSpec, class_balance: str
) -> Objective:
    classes, smoothing = len(source.classes), spec.label_smoothing
    if parts.objective is None and parts.loss is None:
        if class_balance == "loss" and spec.logit_adjustment and not source.multi_label:
            return LogitAdjusted(model, smoothing, source.label_counts())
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


def open_teacher(spec: ObjectiveSpec) -> Trained | None:
    path = spec.teacher
    if not path and (spec.unlabeled_path or spec.teacher_weight):
        raise SettingsError(
            "This needs a teacher. Give a run, a checkpoint or an export as --teacher PATH; or set "
            "--teacher-weight 0, with no unlabeled_path, to train without one."
        )
    if not path:
        return None
    teacher = load_classifier(path) if is_export(path) else load_trained(path)
    return replace(
        teacher,
        config=replace(teacher.config, device="cpu" if is_export(path) else "auto", workers=None),
    )


def with_teacher(
    supervised: Objective, teacher: Trained, student: PreprocessingSpec, spec: ObjectiveSpec
) -> Objective:
    if not isinstance(supervised, Classification) or isinstance(supervised, CustomLoss):
        raise SettingsError("A teacher brings its own loss. Leave out loss and objective.")
    sizes = student.size, teacher.config.spec(PreprocessingSpec).size
    weight = 0.5 if spec.teacher_weight is None else spec.teacher_weight
    classifier = Classifier(supervised.model, student)
    return Distillation(
        supervised, classifier, teacher.classifier, sizes, weight, spec.teacher_temperature
    )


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
    # Whole, because torch 2.0's batch norm zeroes a counter that is left out.
    objective.load_state_dict({**objective.state_dict(), **saved})
