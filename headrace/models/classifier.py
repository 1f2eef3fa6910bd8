"""The module that every device runs: images to logits."""

from __future__ import annotations

import re

import torch
from torch import nn
from torch.nn import functional

from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.errors import SettingsError, first_line

_WRONG_SIZE = re.compile(
    "Kernel size|too small|Input (height|width)|more than 1 value per channel|shapes cannot be"
    "|is invalid for input|must match the size|divisible by"
)


class Classifier(nn.Module):
    """The model, behind the normalisation that was left to the device."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: nn.Module, spec: PreprocessingSpec) -> None:
        super().__init__()
        self.model = model
        self.location, self.tta = spec.normalization_location, spec.tta
        for name in ("mean", "std"):
            values = 255 * torch.tensor(getattr(spec, name)).view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def prepare(self, images: torch.Tensor) -> torch.Tensor:
        """Bytes are never normalised yet. Floats are, if that is the host's job."""
        done = self.location == "none" or (self.location == "host" and images.is_floating_point())
        images = images.to(self.mean.dtype)
        return images if done else (images - self.mean) / self.std

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """With `tta`, a mean over views, in which the shifted ones have half the weight."""
        images = self.prepare(images)
        if self.tta != "flip_shift":
            return self._mirrored(images) if self.tta == "flip" else self.logits(images)
        padded = functional.pad(images, (1, 1, 1, 1), "reflect")
        shifted = self._mirrored(padded[..., :-2, :-2]) + self._mirrored(padded[..., 2:, 2:])
        return shifted / 4 + self._mirrored(images) / 2

    def _mirrored(self, prepared: torch.Tensor) -> torch.Tensor:
        """The image as it is comes last, so that a hook on a layer is left with its features."""
        return (self.logits(prepared.flip(-1)).float() + self.logits(prepared).float()) / 2

    def logits(self, prepared: torch.Tensor) -> torch.Tensor:
        return run_model(self.model, prepared)


def run_model(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    """torch and timm have no type for an input of the wrong size, so only their words tell."""
    try:
        output = model(images)
    except (AssertionError, RuntimeError, ValueError) as error:
        if not _WRONG_SIZE.search(str(error)):
            raise
        raise SettingsError(
            f"The model cannot take micro-batches of {len(images)} at {images.shape[-1]} "
            f"pixels: {first_line(error)}. Change --image-size or --micro-batch-size."
        ) from error
    # Transformers' classifiers, and torchvision's Inception in training, give an object.
    return output if isinstance(output, torch.Tensor) else getattr(output, "logits", output)
