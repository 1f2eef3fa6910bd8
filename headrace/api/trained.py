"""Opening a checkpoint, an export or a pretrained model, with the user's settings on top."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.api.settings import load_config
from headrace.config.checks import settings_for_task
from headrace.config.recipes import with_settings
from headrace.config.sections.model import ARCHITECTURE_SETTINGS
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import FIELDS, flag
from headrace.errors import SettingsError
from headrace.export.folder import is_export

if TYPE_CHECKING:
    from headrace.evaluation.calibration import Calibration
    from headrace.evaluation.trained import Trained

log = logging.getLogger(__name__)

TRAINING_ONLY = (
    "device",
    "workers",
    "engine",
    "max_damaged",
    "compile_only",
    "mixup_alpha",
    "cutmix_lambda_low",
    "cutmix_lambda_high",
)
"""A checkpoint's values for these suited its own run and machine, and are not carried over."""
FRAMING = ("image_size", "resize_mode", "crop_ratio", "crop_mode", "interpolation", "mean", "std")


def open_trained(checkpoint: str | None, stated: Mapping[str, Any], module: Any = None) -> Trained:
    """Its `config` has the stated settings on top."""
    if checkpoint and stated.get("classes") and "model" not in stated:
        checkpoint, stated = None, {**stated, "model": checkpoint, "pretrained": True}
    published = stated.get("pretrained") or stated.get("weights")
    if checkpoint and (published or "model" in stated):
        raise SettingsError("--checkpoint names its own model. Leave out --model and its weights.")
    if not checkpoint and not (published and "model" in stated):
        raise SettingsError("Give --checkpoint PATH, or --model NAME with --pretrained.")
    if checkpoint and checkpoint.endswith(".onnx") and is_export(Path(checkpoint).parent):
        raise SettingsError(
            f"{checkpoint} is one part of an export. Give its folder, {Path(checkpoint).parent}."
        )
    from headrace.evaluation.trained import load_pretrained
    from headrace.export.classifier import load_classifier

    if not checkpoint:
        return load_pretrained(load_config(**stated))
    trained = load_classifier(checkpoint, module)
    defaults: dict[str, Any] = {name: FIELDS[name].default for name in TRAINING_ONLY}
    trained.config = replace(trained.config, **defaults)
    return with_stated(trained, stated, checkpoint)


def with_stated(trained: Trained, stated: Mapping[str, Any], name: str = "The model") -> Trained:
    """The same weights under other settings, or an error for one that they have built in."""
    from headrace.models.classifier import Classifier

    config, classifier = trained.config, trained.classifier
    settings_for_task(trained.task.name, {**vars(config), **stated}, stated)
    exported = not isinstance(classifier, Classifier)
    trained = replace(trained, calibration=_still_valid(trained, stated))
    built_in = ("mean", "std", "normalization_location", "tta") if exported else ()
    for setting in (*ARCHITECTURE_SETTINGS, "classes", *built_in):
        if setting in stated and stated[setting] != getattr(config, setting):
            raise SettingsError(f"{name} has its {setting} built in. Leave out {flag(setting)}.")
    if isinstance(classifier, Classifier):
        config = with_settings(config, stated)
        classifier = Classifier(classifier.model, config.spec(PreprocessingSpec)).eval()
        return replace(trained, config=config, classifier=classifier)
    fixed = {"device": ("auto", "cpu"), "precision": (), "image_size": (config.image_size,)}
    for setting, allowed in fixed.items():
        if setting in stated and stated[setting] not in allowed:
            raise SettingsError(
                f"{name} is an export, whose {setting} is fixed. Leave out {flag(setting)}, or "
                "give the checkpoint that it came from."
            )
    on_cpu = {**stated, "device": "cpu", "precision": "32.32"}
    return replace(trained, config=with_settings(config, on_cpu))


def _still_valid(trained: Trained, stated: Mapping[str, Any]) -> Calibration:
    """Cuts that were fitted on images of one size and framing say nothing of another's."""
    calibration, before = trained.calibration, trained.preprocessing
    if "threshold" in stated:
        calibration = replace(calibration, thresholds=None)
    changed = [name for name in FRAMING if stated.get(name) not in (None, getattr(before, name))]
    if not changed or (not calibration.levels and calibration.unknown_above is None):
        return calibration
    log.info(f"With another {changed[0]} than the run's, no image can be unknown or uncertain.")
    return replace(calibration, levels=(), unknown_above=None)
