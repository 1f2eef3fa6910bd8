"""What a run minimises."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from headrace.errors import SettingsError, some_of


class Objective(nn.Module):
    """A loss, with the parameters and the state that it needs.

    `model` is what a run validates, and what `load_model` returns. Each parameter that needs a
    gradient is optimised, and each parameter and buffer is saved and restored on resume.
    """

    model: nn.Module

    def __init__(self, model: nn.Module | None = None) -> None:
        super().__init__()
        if model is not None:
            self.model = model

    def forward(self, images: Any, targets: torch.Tensor) -> torch.Tensor:
        """One micro-batch's mean loss. `images` are normalised; several views come as a list."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(images, targets).")

    def after_update(self, step: int, steps: int) -> None:
        """Called without gradients after each update: `step` of the run's `steps` are done."""

    def metrics(self) -> Mapping[str, float]:
        """Further metrics for the next line of metrics.jsonl."""
        return {}


def state_beside_model(objective: Objective) -> dict[str, torch.Tensor]:
    """A copy on the host of what the objective holds besides its model."""
    own = {id(tensor) for tensor in objective.model.state_dict(keep_vars=True).values()}
    state = objective.state_dict(keep_vars=True)
    return {k: v.detach().to("cpu", copy=True) for k, v in state.items() if id(v) not in own}


def restore_objective(objective: Objective, saved: Mapping[str, torch.Tensor]) -> None:
    """`saved` is what `state_beside_model` gave."""
    own = state_beside_model(objective)
    differing = sorted(
        key
        for key in {*own, *saved}
        if key not in own or key not in saved or own[key].shape != saved[key].shape
    )
    if differing:
        raise SettingsError(
            f"Cannot resume with another objective: its state differs in {some_of(differing, 3)}. "
            "Give `fit` the objective that the run began with."
        )
    # Whole, because torch 2.0's batch norm zeroes a counter that is left out.
    objective.load_state_dict({**objective.state_dict(), **saved})
