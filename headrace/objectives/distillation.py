"""Learning a teacher's answers, on the same augmented and mixed images as the student sees."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace.models.classifier import Classifier
from headrace.objectives.supervised import Supervised
from headrace.tasks.base import Loss


class Distillation(Supervised):
    """Images come at the larger of the two models' sizes, and are shrunk for the other.

    A target may have one more column than the outputs: the share of it that is unlabelled.
    """

    loss: Loss

    def __init__(
        self,
        loss: Loss,
        width: int,
        student: Classifier,
        teacher: nn.Module,
        sizes: tuple[tuple[int, int], tuple[int, int]],
        teacher_weight: float,
        temperature: float,
    ) -> None:
        """`teacher` takes uint8 images. `sizes` are the student's and the teacher's."""
        super().__init__(student.model, width, loss)
        self._sizes = sizes
        self._weight, self._temperature = teacher_weight, temperature
        # Outside the module's registry, these are not trained, saved or sent between processes.
        self._others: dict[str, Any] = {"student": student, "teacher": teacher.eval()}

    def forward(self, images: Any, targets: torch.Tensor) -> torch.Tensor:
        taught = self._teacher_outputs(images)
        outputs = self.outputs(_resized(images, self._sizes[0]))
        labelled = 1 - targets[:, self.width :].sum(dim=1)
        labels = targets[:, : self.width] / labelled.clamp_min(1e-6)[:, None]
        own = self.loss.per_image(outputs, labels)
        soft = self.loss.divergence(outputs / self._temperature, taught / self._temperature)
        share = (1 - self._weight) * labelled
        return (share * own + (1 - share) * (soft * self._temperature**2)).mean()

    @torch.no_grad()
    def _teacher_outputs(self, images: torch.Tensor) -> torch.Tensor:
        student, teacher = self._others["student"], self._others["teacher"]
        pixels = images.float()
        if student.location != "none":
            pixels = pixels * student.std.to(images.device) + student.mean.to(images.device)
        pixels = _resized(pixels, self._sizes[1]).round().clamp(0, 255).to(torch.uint8)
        return teacher.to(images.device)(pixels).float()


def _resized(images: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images, size, mode="bicubic", antialias=True)
