"""The model that `validate`, `predict` and `export` are pointed at."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.api.settings import load_config
from headrace.config.recipes import with_settings
from headrace.config.sections.model import ARCHITECTURE_SETTINGS
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import FIELDS, flag
from headrace.errors import SettingsError
from headrace.export.folder import is_export

if TYPE_CHECKING:
    from headrace.models.checkpoint import Trained

MODEL_FLAGS = ("model", "pretrained", "weights")
RUNNING_FLAGS = (
    "micro_batch_size",
    "workers",
    "device",
    "precision",
    "image_size",
    "crop_ratio",
    "interpolation",
    "exif_rotation",
    "max_damaged",
    "engine",
    "rank_timeout",
)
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


def add_checkpoint(
    parser: argparse.ArgumentParser, text: str = "a checkpoint, a run's folder, or an export"
) -> None:
    parser.add_argument("--checkpoint", metavar="PATH", help=text)


def open_trained(checkpoint: str | None, stated: Mapping[str, Any]) -> Trained:
    """Its `config` has the stated settings on top."""
    published = stated.get("pretrained") or stated.get("weights")
    if checkpoint and (published or "model" in stated):
        raise SettingsError("--checkpoint names its own model. Leave out --model and its weights.")
    if not checkpoint and not (published and "model" in stated):
        raise SettingsError("Give --checkpoint PATH, or --model NAME with --pretrained.")
    if checkpoint and checkpoint.endswith(".onnx") and is_export(Path(checkpoint).parent):
        raise SettingsError(
            f"{checkpoint} is one part of an export. Give its folder, {Path(checkpoint).parent}."
        )
    from headrace.models.checkpoint import load_trained
    from headrace.models.classifier import Classifier
    from headrace.models.weights import load_pretrained

    if not checkpoint:
        return load_pretrained(load_config(**stated))
    defaults: dict[str, Any] = {name: FIELDS[name].default for name in TRAINING_ONLY}
    exported = is_export(checkpoint)
    trained = _open_export(checkpoint, stated) if exported else load_trained(checkpoint)
    built_in = ("mean", "std", "normalization_location") if exported else ()
    for name in (*ARCHITECTURE_SETTINGS, *built_in):
        if name in stated and stated[name] != getattr(trained.config, name):
            raise SettingsError(f"{checkpoint} has its {name} built in. Leave out {flag(name)}.")
    if exported:
        stated = {**stated, "device": "cpu", "precision": "32.32"}
    trained.config = with_settings(replace(trained.config, **defaults), stated)
    if isinstance(trained.classifier, Classifier):
        trained.classifier = Classifier(
            trained.classifier.model, trained.config.spec(PreprocessingSpec)
        ).eval()
    return trained


def _open_export(folder: str, stated: Mapping[str, Any]) -> Trained:
    from headrace.export.classifier import load_classifier

    trained = load_classifier(folder)
    fixed = {"device": ("auto", "cpu"), "precision": (), "image_size": (trained.config.image_size,)}
    for name, allowed in fixed.items():
        if name in stated and stated[name] not in allowed:
            raise SettingsError(
                f"{folder} is an export, whose {name} is fixed. Leave out {flag(name)}, or give "
                "the checkpoint that it came from."
            )
    return trained
