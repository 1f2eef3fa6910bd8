"""torch's and timm's optimizers, and the parameter groups that every device's optimizer takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import timm.optim
from torch import nn, optim

from headrace.config.settings import Config
from headrace.models.factory import head_of


def _rmsprop(c: Config) -> dict[str, Any]:
    return {"alpha": c.rmsprop_decay, "momentum": c.momentum, "eps": c.optimizer_eps}


OPTIMIZERS: dict[str, tuple[Any, Callable[[Config], dict[str, Any]]]] = {
    "sgd": (optim.SGD, lambda c: {"momentum": c.momentum}),
    "sgd_combined": (optim.SGD, lambda c: {"momentum": c.momentum}),
    "adam": (optim.Adam, lambda c: {"eps": c.optimizer_eps}),
    "adamw": (optim.AdamW, lambda c: {"eps": c.optimizer_eps}),
    "rmsprop": (optim.RMSprop, _rmsprop),
    "rmsprop_tf": (timm.optim.RMSpropTF, _rmsprop),
    # timm's LAMB clips the gradient's norm unless told not to; the paper's does not.
    "lamb": (timm.optim.Lamb, lambda c: {"eps": c.optimizer_eps, "max_grad_norm": None}),
}


def parameter_groups(model: nn.Module, config: Config) -> list[dict[str, Any]]:
    """Groups that differ in decay or in rate. A group's rate is `lr_factor` times the run's."""
    head = {id(parameter) for layer in head_of(model) for parameter in layer.parameters()}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            decay = config.weight_decay if parameter.ndim > 1 else 0.0
            factor = config.head_lr_factor if id(parameter) in head else 1.0
            groups.setdefault((decay, factor), []).append(parameter)
    return [
        {"params": members, "weight_decay": decay, "lr": config.lr * factor, "lr_factor": factor}
        for (decay, factor), members in groups.items()
    ]


def create_optimizer(model: nn.Module, config: Config, fused: bool) -> optim.Optimizer:
    kind, options = OPTIMIZERS[config.optimizer]
    speed = {"fused": True} if fused and "fused" in inspect.signature(kind).parameters else {}
    return kind(parameter_groups(model, config), lr=config.lr, **options(config), **speed)


def load_optimizer_state(optimizer: optim.Optimizer, state: dict[int, dict[str, Any]]) -> None:
    """Only the per-parameter state is stored. The groups say how this device runs the update."""
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            if getattr(value, "shape", None) == parameter.shape and parameter.ndim:
                # Fused kernels need the state laid out in memory as its parameter is.
                values[name] = parameter.detach().clone().copy_(value)
