"""torch's and timm's optimizers, and the parameter groups that every device's optimizer takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import timm.optim
import torch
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
    optimizer = kind(parameter_groups(model, config), lr=config.lr, **options(config), **speed)
    if speed and kind is optim.SGD and config.momentum:
        # Fused SGD leaves these uninitialised if the loss scaler skips its first update.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def optimizer_state(optimizer: optim.Optimizer) -> dict[str, Any]:
    """Of the groups, only LAMB's step count is state. The rest says how this device updates."""
    on_host = {
        index: {k: v.cpu() if torch.is_tensor(v) else v for k, v in values.items()}
        for index, values in optimizer.state_dict()["state"].items()
    }
    steps = [int(group.get("step", 0)) for group in optimizer.param_groups]
    return {"optimizer": on_host, "group_steps": steps}


def load_optimizer_state(optimizer: optim.Optimizer, stored: Mapping[str, Any]) -> None:
    fresh = optimizer.state_dict()
    for group, step in zip(fresh["param_groups"], stored.get("group_steps", ())):
        group.update({"step": step} if step else {})
    optimizer.load_state_dict({**fresh, "state": {**fresh["state"], **stored["optimizer"]}})
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            if getattr(value, "shape", None) == parameter.shape and parameter.ndim:
                # Fused kernels need the state laid out in memory as its parameter is.
                values[name] = parameter.detach().clone().copy_(value)
