"""Cross-entropy for one class per image, and binary cross-entropy for several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from headrace.errors import SettingsError
from headrace.models.classifier import run_model
from headrace.objectives.base import Objective


class Classification(Objective):
    """`targets` are rows of probabilities, as mixing leaves them."""

    class_weights: torch.Tensor | None

    def __init__(
        self,
        model: nn.Module,
        classes: int,
        smoothing: float = 0.0,
        class_weights: torch.Tensor | None = None,
    ) -> None:
        super().__init__(model)
        self.classes, self._smoothing = classes, smoothing
        self.register_buffer("class_weights", class_weights, persistent=False)

    def forward(self, images: Any, targets: torch.Tensor) -> torch.Tensor:
        return self.losses(self.logits(images), targets).mean()

    def logits(self, images: Any) -> torch.Tensor:
        if not isinstance(images, torch.Tensor):
            raise SettingsError(
                "The pipeline gives several views of each image, and classification takes one. "
                "Give an objective that takes them."
            )
        logits, shape = run_model(self.model, images), (len(images), self.classes)
        if not isinstance(logits, torch.Tensor) or logits.shape != shape:
            found = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits)
            raise SettingsError(
                f"The model gives {found}, where {len(images)} images of {self.classes} classes "
                f"need logits of shape {shape}. Make it honour num_classes."
            )
        return logits.float()

    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """One for each image."""
        smoothed = targets * (1 - self._smoothing) + self._smoothing / self.classes
        losses = -(smoothed * logits.log_softmax(dim=1)).sum(dim=1)
        if self.class_weights is None:
            return losses
        # By the image's own class. Weighting the smoothed part would pull all to the rare ones.
        return losses * (targets * self.class_weights).sum(dim=1)


class LogitAdjusted(Classification):
    """Menon et al.'s loss. A weight stops mattering once a class's few images are learnt by heart,
    and a margin does not. The model's own logits are those for classes of equal size."""

    shares: torch.Tensor

    def __init__(self, model: nn.Module, smoothing: float, counts: np.ndarray) -> None:
        super().__init__(model, len(counts), smoothing)
        sizes = torch.tensor(counts, dtype=torch.float32).clamp_min(1)
        self.register_buffer("shares", sizes / sizes.sum(), persistent=False)

    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # Smoothing evenly would teach the model that every image is of the rarest class.
        smoothed = targets * (1 - self._smoothing) + self._smoothing * self.shares
        return -(smoothed * (logits + self.shares.log()).log_softmax(dim=1)).sum(dim=1)


class MultiLabel(Classification):
    """`class_weights` multiply the loss of each class's positives."""

    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        smoothed = targets * (1 - self._smoothing) + self._smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
        if self.class_weights is not None:
            losses = losses * (1 + targets * (self.class_weights - 1))
        return losses.mean(dim=1)


class CustomLoss(Classification):
    """A user's function of logits and targets."""

    def __init__(
        self, model: nn.Module, classes: int, loss: Callable[[Any, Any], torch.Tensor]
    ) -> None:
        super().__init__(model, classes)
        self.loss = loss

    def forward(self, images: Any, targets: torch.Tensor) -> torch.Tensor:
        return self.loss(self.logits(images), targets)


def balancing_weights(labels: np.ndarray, classes: int) -> torch.Tensor:
    """Weights under which each class counts the same, and whose mean over the images is 1.

    For rows of classes, weights under which a class's positives count as much as its negatives.
    """
    if labels.ndim == 2:
        positives = labels.sum(axis=0, dtype=np.int64)
        weights = np.maximum(len(labels) - positives, 1) / np.maximum(positives, 1)
    else:
        counts = np.bincount(labels, minlength=classes)
        weights = len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    return torch.tensor(weights, dtype=torch.float32)
