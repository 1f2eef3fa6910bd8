"""PopTorch's optimizers. They describe an update that is compiled into the program."""

from __future__ import annotations

from typing import Any

from headrace.backends.ipu import sdk
from headrace.backends.optimizers import OPTIMIZERS, parameter_groups
from headrace.config.sections.execution import ExecutionSpec
from headrace.objectives.base import Objective


def create_optimizer(objective: Objective, spec: ExecutionSpec) -> Any:
    """The learning rate and the loss scale are passed because only those passed can change."""
    entry, scale = OPTIMIZERS[spec.optimizer], spec.initial_loss_scaling or spec.loss_scaling
    arguments = {**entry.arguments(spec), **entry.ipu_only, "lr": spec.lr, "loss_scaling": scale}
    if arguments.get("use_combined_accum"):
        # The velocity is stored scaled, so its scale must not follow the loss's as that rises.
        arguments["velocity_scaling"] = scale
    if spec.clip_grad:
        arguments["max_grad_norm"] = spec.clip_grad
    groups = parameter_groups(objective, spec)
    for group in groups:
        if entry.on_ipu == "LAMB" and not group["weight_decay"]:
            group["max_weight_norm"] = 0.0  # no trust ratio for these, as on the other devices
    assert entry.on_ipu
    return getattr(sdk.load().optim, entry.on_ipu)(groups, **arguments)
