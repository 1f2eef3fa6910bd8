"""An objective as a device runs it: on images as the loader gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from headrace.errors import SettingsError
from headrace.models.classifier import Classifier
from headrace.objectives.base import Objective
from headrace.objectives.mixing import Mixing


class Program(nn.Module):
    """Normalises a micro-batch, mixes it, and takes the objective's loss."""

    def __init__(
        self,
        objective: Objective,
        classifier: Classifier,
        mixing: Mixing,
        classes: int | None = None,
        frozen: Sequence[nn.Module] = (),
        frozen_batchnorm: bool = False,
    ) -> None:
        """With `classes`, a class becomes a row of probabilities before it is mixed."""
        super().__init__()
        self.objective, self.classifier = objective, classifier
        self.mixing, self._classes, self._frozen = mixing, classes, list(frozen)
        self._frozen_norms = [
            module
            for module in classifier.model.modules()
            if frozen_batchnorm and isinstance(module, nn.modules.batchnorm._BatchNorm)
        ]

    def train(self, mode: bool = True) -> Program:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        for norm in self._frozen_norms:
            norm.training = False  # not `eval`: timm's norms may hold a dropout
        return self

    def forward(self, images: Any, targets: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
        """`mix` is what `mixing.sample` gave for this micro-batch."""
        prepare = self.classifier.prepare
        images = [*map(prepare, images)] if isinstance(images, (list, tuple)) else prepare(images)
        if self._classes is not None:
            if targets.ndim == 1:
                targets = targets[:, None] == torch.arange(self._classes, device=targets.device)
            images, targets = self.mixing.apply(images, targets.float(), mix)
        loss = self.objective(images, targets)
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            found = tuple(loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise SettingsError(
                f"The loss must be a tensor of one number, not {found}. Return the mean over the "
                "micro-batch."
            )
        return loss
