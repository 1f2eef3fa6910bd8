"""Learning from labels, by a task's loss or by the user's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from headrace.errors import SettingsError
from headrace.models.classifier import run_model
from headrace.objectives.base import Objective


class Supervised(Objective):
    def __init__(self, model: nn.Module, width: int, loss: Callable[..., torch.Tensor]) -> None:
        """The model has `width` outputs. `loss` takes those and the targets, and gives their mean
        loss."""
        super().__init__(model)
        self.width, self.loss = width, loss

    def forward(self, images: Any, targets: torch.Tensor) -> torch.Tensor:
        return self.loss(self.outputs(images), targets)

    def outputs(self, images: Any) -> torch.Tensor:
        if not isinstance(images, torch.Tensor):
            raise SettingsError(
                "The pipeline gives several views of each image, and this loss takes one. "
                "Give an objective that takes them."
            )
        outputs, shape = run_model(self.model, images), (len(images), self.width)
        if not isinstance(outputs, torch.Tensor) or outputs.shape != shape:
            found = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs)
            raise SettingsError(
                f"The model gives {found}, where {len(images)} images need outputs of shape "
                f"{shape}, with one for each class or target. Make it honour num_classes."
            )
        return outputs.float()
