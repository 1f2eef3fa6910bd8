"""Learning a teacher's answers, on the same augmented and mixed images as the student sees."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace.models.classifier import Classifier
from headrace.objectives.base import Objective
from headrace.objectives.classification import Classification, MultiLabel


class Distillation(Objective):
    """Images come at the larger of the two models' sizes, and are shrunk for the other.

    A target may have one more column than there are classes: the share of it that is unlabelled.
    """

    def __init__(
        self,
        supervised: Classification,
        student: Classifier,
        teacher: nn.Module,
        sizes: tuple[tuple[int, int], tuple[int, int]],
        teacher_weight: float,
        temperature: float,
    ) -> None:
        """`teacher` takes uint8 images. `sizes` are the student's and the teacher's."""
        super().__init__(supervised.model)
        self.supervised, self._sizes = supervised, sizes
        self._weight, self._temperature = teacher_weight, temperature
        # Outside the module's registry, these are not trained, saved or sent between processes.
        self._others: dict[str, Any] = {"student": student, "teacher": teacher.eval()}

    def forward(self, images: Any, targets: torch.Tensor) -> torch.Tensor:
        classes = self.supervised.classes
        taught = self._teacher_logits(images)
        logits = self.supervised.logits(_resized(images, self._sizes[0]))
        labelled = 1 - targets[:, classes:].sum(dim=1)
        own = self.supervised.losses(
            logits, targets[:, :classes] / labelled.clamp_min(1e-6)[:, None]
        )
        share = (1 - self._weight) * labelled
        return (share * own + (1 - share) * self._divergence(logits, taught)).mean()

    def _divergence(self, logits: torch.Tensor, taught: torch.Tensor) -> torch.Tensor:
        logits, taught = logits / self._temperature, taught / self._temperature
        if isinstance(self.supervised, MultiLabel):
            losses = functional.binary_cross_entropy_with_logits(
                logits, taught.sigmoid(), reduction="none"
            ).mean(dim=1)
        else:
            losses = functional.kl_div(
                logits.log_softmax(1), taught.softmax(1), reduction="none"
            ).sum(dim=1)
        return losses * self._temperature**2

    @torch.no_grad()
    def _teacher_logits(self, images: torch.Tensor) -> torch.Tensor:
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
