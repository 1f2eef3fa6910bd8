"""The optimizers, as torch or timm has them and as PopTorch does, and their parameter groups."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import timm.optim
import torch
from torch import nn, optim

from headrace.backends.muon import Muon
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.sections.optimizer import OptimizerSpec
from headrace.errors import SettingsError
from headrace.models.layers import body_matrices, head_parameters, parameter_depths, stem_parameters
from headrace.objectives.base import Objective


class Optimizer(NamedTuple):
    kind: Any
    on_ipu: str | None
    """Its name in `poptorch.optim`."""
    arguments: Callable[[OptimizerSpec], dict[str, Any]]
    torch_only: Mapping[str, Any] = {}
    ipu_only: Mapping[str, Any] = {}


def _sgd(spec: OptimizerSpec) -> dict[str, Any]:
    return {"momentum": spec.momentum, **({"nesterov": True} if spec.nesterov else {})}


def _muon(spec: OptimizerSpec) -> dict[str, Any]:
    own = {"steps": spec.muon_steps, "normalize": spec.muon_normalize}
    return {**_sgd(spec), **own, "muon_momentum": spec.muon_momentum}


def _adam(spec: OptimizerSpec) -> dict[str, Any]:
    return {"eps": spec.optimizer_eps}


def _rmsprop(spec: OptimizerSpec) -> dict[str, Any]:
    return {"alpha": spec.rmsprop_decay, "momentum": spec.momentum, "eps": spec.optimizer_eps}


OPTIMIZERS = {
    "sgd": Optimizer(optim.SGD, "SGD", _sgd, ipu_only={"use_combined_accum": False}),
    "sgd_combined": Optimizer(optim.SGD, "SGD", _sgd, ipu_only={"use_combined_accum": True}),
    "sgdw": Optimizer(timm.optim.SGDW, None, _sgd),
    "muon": Optimizer(Muon, None, _muon),
    "adam": Optimizer(optim.Adam, "Adam", _adam),
    "adamw": Optimizer(optim.AdamW, "AdamW", _adam),
    "rmsprop": Optimizer(optim.RMSprop, "RMSprop", _rmsprop),
    "rmsprop_tf": Optimizer(
        timm.optim.RMSpropTF, "RMSprop", _rmsprop, ipu_only={"use_tf_variant": True}
    ),
    # timm's LAMB clips the gradient's norm unless told not to; the paper's does not.
    "lamb": Optimizer(timm.optim.Lamb, "LAMB", _adam, torch_only={"max_grad_norm": None}),
}


class Group(NamedTuple):
    """What sets a group of parameters apart."""

    weight_decay: float
    lr_factor: float
    """Its multiple of the learning rate."""
    is_matrix: bool
    """Whether Muon orthogonalises its updates."""
    is_stem: bool
    """Whether it follows the stem's own schedule."""


def parameter_groups(objective: Objective, spec: ExecutionSpec) -> list[dict[str, Any]]:
    model = objective.model
    factors = _lr_factors(model, spec)
    matrices = body_matrices(model) if spec.optimizer == "muon" else set()
    stem = stem_parameters(model) if spec.stem_epochs else set()
    groups: dict[Group, list[nn.Parameter]] = {}
    for parameter in objective.parameters():
        if parameter.requires_grad:
            key = id(parameter)
            factor = factors.get(key, 1.0) * (spec.muon_lr / spec.lr if key in matrices else 1)
            decay = spec.weight_decay if parameter.ndim > 1 or spec.decay_biases else 0.0
            decay /= spec.lr * factor if spec.independent_decay else 1
            group = Group(decay, factor, key in matrices, key in stem)
            groups.setdefault(group, []).append(parameter)
    if not groups:
        raise SettingsError("No parameter requires a gradient, so there is nothing to train.")
    return [
        {"params": members, "lr": spec.lr * group.lr_factor, **group._asdict()}
        for group, members in groups.items()
    ]


def _lr_factors(model: nn.Module, spec: OptimizerSpec) -> dict[int, float]:
    factors = {}
    if spec.layer_decay:
        depths = parameter_depths(model)
        deepest = max(depths.values())
        for name, parameter in model.named_parameters():
            factors[id(parameter)] = spec.layer_decay ** (deepest - depths[name])
    return {**factors, **dict.fromkeys(head_parameters(model), spec.head_lr_factor)}


def create_optimizer(objective: Objective, spec: ExecutionSpec, fused: bool) -> optim.Optimizer:
    kind, _, arguments, options, _ = OPTIMIZERS[spec.optimizer]
    speed = {"fused": True} if fused and "fused" in inspect.signature(kind).parameters else {}
    groups = parameter_groups(objective, spec)
    optimizer = kind(groups, lr=spec.lr, **arguments(spec), **options, **speed)
    if speed and kind is optim.SGD and spec.momentum:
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
            elif name == "step" and optimizer.defaults.get("fused"):
                # They read this on the device, and torch 2.0 leaves it where it was loaded.
                values[name] = value.to(parameter.device, torch.float32)
