"""PopTorch's optimizers. They describe an update that is compiled into the program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from headrace.backends.ipu import sdk
from headrace.backends.optimizers import parameter_groups
from headrace.config.settings import Config


def _first_scale(c: Config) -> float:
    return c.initial_loss_scaling or c.loss_scaling


def _combined_sgd(c: Config) -> dict[str, Any]:
    """The velocity is stored scaled, so its scale must not follow the loss's as that rises."""
    return {"momentum": c.momentum, "use_combined_accum": True, "velocity_scaling": _first_scale(c)}


def _rmsprop(c: Config) -> dict[str, Any]:
    return {"alpha": c.rmsprop_decay, "momentum": c.momentum, "eps": c.optimizer_eps}


OPTIMIZERS: dict[str, tuple[str, Callable[[Config], dict[str, Any]]]] = {
    "sgd": ("SGD", lambda c: {"momentum": c.momentum, "use_combined_accum": False}),
    "sgd_combined": ("SGD", _combined_sgd),
    "adam": ("Adam", lambda c: {"eps": c.optimizer_eps}),
    "adamw": ("AdamW", lambda c: {"eps": c.optimizer_eps}),
    "rmsprop": ("RMSprop", _rmsprop),
    "rmsprop_tf": ("RMSprop", lambda c: {**_rmsprop(c), "use_tf_variant": True}),
    "lamb": ("LAMB", lambda c: {"eps": c.optimizer_eps}),
}


def create_optimizer(model: nn.Module, config: Config) -> Any:
    """The rate and the loss scale are passed because only what is passed can change later."""
    name, arguments = OPTIMIZERS[config.optimizer]
    groups = parameter_groups(model, config)
    for group in groups:
        if name == "LAMB" and not group["weight_decay"]:
            group["max_weight_norm"] = 0.0  # no trust ratio for these, as on the other devices
    kind = getattr(sdk.load().optim, name)
    return kind(groups, lr=config.lr, loss_scaling=_first_scale(config), **arguments(config))
