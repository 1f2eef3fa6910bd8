"""`compile_only`: building each of a run's programs, to fill the cache and to see that they fit."""

from __future__ import annotations

from typing import Any

from torch import nn

from headrace.backends.device import Device
from headrace.config.phases import phases_of
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.factory import make_stream
from headrace.datasets.sources.base import Source
from headrace.models.classifier import Classifier
from headrace.models.module_paths import freeze_before
from headrace.objectives.classification import Objective
from headrace.train.evaluation import logits_of


def compile_run(
    device: Device,
    model: nn.Module,
    config: Config,
    training_set: Source,
    validation_set: Source | None,
) -> dict[str, Any] | None:
    compiled = []
    for phase in phases_of(config):
        layer = phase.config.fine_tune_first_trainable_layer
        frozen = freeze_before(model, layer) if phase.fine_tuning and layer else []
        objective = Objective(model, phase.config, len(training_set.classes), frozen)
        stream = make_stream(phase.config, training_set, True, phase.fine_tuning)
        device.start_phase(objective, phase.config, stream, None)
        device.finish_phase()
        compiled.append(phase.name)
    if validation_set is not None:
        list(
            logits_of(
                device, Classifier(model, config.spec(PreprocessingSpec)), config, validation_set
            )
        )
        compiled.append("validation")
    return {"compiled": compiled} if device.cluster.rank == 0 else None
