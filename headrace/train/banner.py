"""The start-up banner."""

from __future__ import annotations

import logging

from headrace.datasets.decode import native
from headrace.errors import counted
from headrace.evaluation.inference import validation_stream
from headrace.train.setup.training_setup import TrainingSetup
from headrace.urls import without_secrets

log = logging.getLogger(__name__)


def show_banner(setup: TrainingSetup, resumed_step: int | None) -> None:
    config, data, first = setup.config, setup.data, setup.schedules[0]
    size = sum(parameter.numel() for parameter in setup.model.parameters())
    held = {"validation": data.validation, "the test": data.test}
    counts = "".join(f"; {len(s):,} for {name}" for name, s in held.items() if s is not None)
    stream = setup.stream(first, first.first_epoch + first.epochs)
    plan = (stream if first.steps else validation_stream(setup.trained, data.train)).plan
    lengths = [
        f"{counted(each.steps, 'update')} of {each.phase.config.global_batch_size:,} images"
        for each in setup.schedules
        if each.steps
    ]
    if config.time_limit and first.steps:
        lengths = [f"as many updates of {config.global_batch_size:,} images as fit in time_limit"]
    resuming = "" if resumed_step is None else f", resuming at step {resumed_step:,}"
    rows = {
        "Data": f"{data.train}{counts}",
        "Input": " ".join(f"{plan.transform}".split()) + f" ({native.describe()})",
        "Model": f"{config.model}, {size:,} parameters",
        **{role.capitalize(): each.config.model for role, each in setup.supervision.models.items()},
        "Device": f"{setup.device.name}, {setup.device.cluster.name}",
        "Length": ", then ".join(["a linear probe", *lengths] if config.linear_probe else lengths),
        "Folder": f"{without_secrets(config.run_dir or '')}{resuming}",
    }
    log.info("\n".join(f"{title:<8}{text}" for title, text in rows.items()))
