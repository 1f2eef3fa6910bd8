"""A model with all that is needed to feed it and to read its outputs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from headrace.config.model_names import is_transformers_model
from headrace.config.recipes import from_stored
from headrace.config.sections.model import ModelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.sources.correction_copies import with_copies
from headrace.errors import SettingsError
from headrace.evaluation.calibration import Calibration, apply_temperature
from headrace.models import checkpoint, weights
from headrace.models.classifier import Classifier
from headrace.models.zero_shot import not_zero_shot, zero_shot_model
from headrace.tasks import stored_task
from headrace.tasks.base import Task, Threshold
from headrace.tasks.classification import Classification


@dataclass
class Trained:
    classifier: nn.Module
    """From uint8 images to the outputs that `task` reads."""
    config: Config
    task: Task
    dataset: Mapping[str, Any] | None = None
    """The fingerprint of its training set."""
    step: int | None = None
    """The update that the weights are from, where that is known."""
    is_latest: bool = False
    """Whether they are simply a run's newest weights, and so were not chosen by a score."""
    validation_dataset: Mapping[str, Any] | None = None
    """The fingerprint of the images that its run was scored on."""
    calibration: Calibration = field(default_factory=Calibration)
    """Its temperature is already in `classifier`."""
    raw_head: Sequence[tuple[Tensor, Tensor]] = ()
    """The last layer's parameters, each with its value before that."""

    @property
    def threshold(self) -> Threshold:
        return self.calibration.thresholds or self.config.threshold

    @property
    def preprocessing(self) -> PreprocessingSpec:
        return self.config.spec(PreprocessingSpec)


def load_trained(path: str | Path, module: nn.Module | None = None) -> Trained:
    file = checkpoint.locate(path)
    content = checkpoint.read_checkpoint(file)
    config = stored_config(content, file)
    model = checkpoint.restored_model(config.spec(ModelSpec), content, path, module)
    weights.remember_input(model, vars(config))
    calibration = Calibration.stored_in(content)
    raw_head = apply_temperature(model, calibration.temperature)
    classifier = Classifier(model, config.spec(PreprocessingSpec)).eval()
    facts = content.get("dataset"), content.get("step"), "training" in content
    scored = content.get("validation_dataset")
    return Trained(classifier, config, stored_task(content), *facts, scored, calibration, raw_head)


def stored_config(content: Mapping[str, Any], file: Path) -> Config:
    config, is_in_run = from_stored(content["settings"]), file.parent.name == "checkpoints"
    return with_copies(config, file.absolute().parent.parent) if is_in_run else config


def load_pretrained(config: Config) -> Trained:
    """A model with the head that it was published with, or with one made from `classes`."""
    if config.classes:
        return _zero_shot(config)
    file = weights.open_weights(config.weights)
    config = replace(config, **weights.inherited_pixels(file, config.non_default_pixels))
    config = weights.with_weights_preprocessing(config, file)
    task = Classification(weights.published_classes(config.model))
    if not task.classes:
        raise SettingsError(
            f"The classes of {config.model} are not known. Give a checkpoint; or for SigLIP or "
            "CLIP, name them with --classes."
        )
    model, has_head = starting_model(config.spec(ModelSpec), task, file)
    if not has_head:
        raise SettingsError(
            f"The head in {config.weights or config.model} is not for {config.model}'s "
            f"{len(task.classes):,} published classes, so its own are not known. Validate a "
            "checkpoint."
        )
    return Trained(Classifier(model, config.spec(PreprocessingSpec)).eval(), config, task)


def _zero_shot(config: Config) -> Trained:
    name = config.model
    is_other_file = os.path.exists(name) and not Path(name, "config.json").is_file()
    if is_other_file or config.weights or not is_transformers_model(name):
        raise not_zero_shot(config.weights or name)
    if config.task not in ("auto", "classification"):
        raise SettingsError(f"A zero-shot model gives one class. Leave out --task {config.task}.")
    config = weights.with_weights_preprocessing(config, None)
    classifier = Classifier(zero_shot_model(name, config.classes), config.spec(PreprocessingSpec))
    return Trained(classifier.eval(), config, Classification(list(config.classes)))


def starting_model(
    spec: ModelSpec, task: Task, file: weights.WeightsFile | None
) -> tuple[nn.Module, bool]:
    """Also returns whether its head was trained for this task."""
    earlier = stored_task(file.content) if file and file.settings else None
    rows = task.shared_outputs(earlier) if earlier and not task.can_reuse_head(earlier) else None
    return weights.starting_model(spec, task.classes, file, rows)
