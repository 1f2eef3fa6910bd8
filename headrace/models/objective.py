"""The modules that every device runs: images to logits, and images to loss."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import nn

from headrace.config.phases import with_preprocessing
from headrace.config.settings import Config
from headrace.datasets.order import derive
from headrace.errors import SettingsError, first_line
from headrace.objectives.mixing import Mixing

_WRONG_SIZE = re.compile(
    "Kernel size|too small|Input (height|width)|more than 1 value per channel|shapes cannot be"
    "|is invalid for input|must match the size|divisible by"
)


class Classifier(nn.Module):
    """The model, behind the normalisation that was left to the device."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__()
        self.model = model
        self.location = config.normalization_location
        config = with_preprocessing(config)
        for name in ("mean", "std"):
            values = 255 * torch.tensor(getattr(config, name)).view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def prepare(self, images: torch.Tensor) -> torch.Tensor:
        """Bytes are never normalised yet. Floats are, if that is the host's job."""
        done = self.location == "none" or (self.location == "host" and images.is_floating_point())
        images = images.to(self.mean.dtype)
        return images if done else (images - self.mean) / self.std

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.logits(self.prepare(images))

    def logits(self, prepared: torch.Tensor) -> torch.Tensor:
        try:
            return self.model(prepared)
        except (AssertionError, RuntimeError, ValueError) as error:
            if not _WRONG_SIZE.search(str(error)):
                raise
            raise SettingsError(
                f"The model cannot take micro-batches of {len(prepared)} at {prepared.shape[-1]} "
                f"pixels: {first_line(error)}. Change --image-size or --micro-batch-size."
            ) from error


class Objective(nn.Module):
    """One micro-batch's mean loss."""

    def __init__(
        self, model: nn.Module, config: Config, classes: int, frozen: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.classifier = Classifier(model, config)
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
