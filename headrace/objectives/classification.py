"""The modules that every device runs: images to logits, and images to loss."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.order import derive
from headrace.errors import SettingsError
from headrace.models.classifier import Classifier
from headrace.objectives.mixing import Mixing


class Objective(nn.Module):
    """One micro-batch's mean loss."""

    def __init__(
        self, model: nn.Module, config: Config, classes: int, frozen: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.classifier = Classifier(model, config.spec(PreprocessingSpec))
        cutmix = (config.cutmix_lambda_low, config.cutmix_lambda_high)
        self.mixing = Mixing(
            config.mixup_alpha, cutmix if config.uses_cutmix else None, config.cutmix_disable_prob
        )
        self._classes, self._smoothing, self._seed = classes, config.label_smoothing, config.seed
        self._frozen = list(frozen)
        self._frozen_norms = [
            module
            for module in model.modules()
            if config.frozen_batchnorm and isinstance(module, nn.modules.batchnorm._BatchNorm)
        ]

    def train(self, mode: bool = True) -> Objective:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        for norm in self._frozen_norms:
            norm.training = False  # not `eval`: timm's norms may hold a dropout
        return self

    def draw(self, epoch: int, position: int, images: torch.Tensor) -> torch.Tensor:
        """`forward`'s third input, for the micro-batch that starts at `position`."""
        key = derive("mixing", self._seed, epoch, position)
        return self.mixing.draw(key, len(images), images.shape[-1])

    def forward(
        self, images: torch.Tensor, labels: torch.Tensor, drawn: torch.Tensor
    ) -> torch.Tensor:
        targets = (labels[:, None] == torch.arange(self._classes, device=labels.device)).float()
        images, targets = self.mixing.apply(self.classifier.prepare(images), targets, drawn)
        logits = self.classifier.logits(images)
        if not isinstance(logits, torch.Tensor) or logits.shape != targets.shape:
            found = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits)
            raise SettingsError(
                f"The model gives {found}, where {len(images)} images of {self._classes} classes "
                f"need logits of shape {tuple(targets.shape)}. Make it honour num_classes."
            )
        targets = targets * (1 - self._smoothing) + self._smoothing / self._classes
        return -(targets * logits.float().log_softmax(dim=1)).sum(dim=1).mean()
