"""Mixup and cutmix. The host samples the numbers, and the device applies them with fixed shapes."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Any

import torch

from headrace.config.sections.objective import ObjectiveSpec
from headrace.hashing import derive


@dataclass(frozen=True)
class Mixing:
    """With both on, mixup blends each image with the one before it, and cutmix then pastes in a
    patch of the blend two before it."""

    mixup_alpha: float = 0.0
    cutmix_lambda: tuple[float, float] | None = None
    cutmix_disable_prob: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, spec: ObjectiveSpec, seed: int) -> Mixing:
        cutmix = (spec.cutmix_lambda_low, spec.cutmix_lambda_high) if spec.uses_cutmix else None
        return cls(spec.mixup_alpha, cutmix, spec.cutmix_disable_prob, seed)

    def __bool__(self) -> bool:
        return bool(self.mixup_alpha or self.cutmix_lambda)

    def sample(self, epoch: int, position: int, count: int, images: Any) -> torch.Tensor:
        """For the micro-batch that starts at `position`, a row per image: its own share under
        mixup, and the patch's left, top, right and bottom in pixels."""
        rng = random.Random(derive("mixing", self.seed, epoch, position))
        share, patch = 1.0, [0, 0, 0, 0]
        if self.mixup_alpha:
            share = rng.betavariate(self.mixup_alpha, self.mixup_alpha)
        if self.cutmix_lambda and rng.random() >= self.cutmix_disable_prob:
            scale = math.sqrt(1 - rng.uniform(*self.cutmix_lambda))
            height, width = images.shape[-2:]
            across, down = round(width * scale), round(height * scale)
            left = int(rng.random() * (width - across + 1))
            top = int(rng.random() * (height - down + 1))
            patch = [left, top, left + across, top + down]
        return torch.tensor([[share, *patch]]).repeat(count, 1)

    def apply(
        self, images: torch.Tensor, targets: torch.Tensor, mix: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`targets` are probabilities. Each ends up weighted by its share of the pixels."""
        if self.mixup_alpha:
            share = mix[:, :1]
            own = share[..., None, None].to(images.dtype)
            images = own * images + (1 - own) * images.roll(1, 0)
            targets = share * targets + (1 - share) * targets.roll(1, 0)
        if self.cutmix_lambda:
            shift = 2 if self.mixup_alpha and len(images) > 2 else 1
            height, width = images.shape[2:]
            left, top, right, bottom = (mix[:, i, None] for i in range(1, 5))
            xs, ys = (torch.arange(n, device=images.device) for n in (width, height))
            columns, rows = (xs >= left) & (xs < right), (ys >= top) & (ys < bottom)
            patch = rows[:, None, :, None] & columns[:, None, None, :]
            images = torch.where(patch, images.roll(shift, 0), images)
            pasted = (right - left) * (bottom - top) / (height * width)
            targets = (1 - pasted) * targets + pasted * targets.roll(shift, 0)
        return images, targets
