"""Mixup and cutmix. The host draws the numbers, and the device applies them with fixed shapes."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Mixing:
    """With both on, mixup blends each image with the one before it, and cutmix then pastes in a
    patch of the blend two before it."""

    mixup_alpha: float = 0.0
    cutmix_lambda: tuple[float, float] | None = None
    cutmix_disable_prob: float = 0.0

    def draw(self, key: int, count: int, size: int) -> torch.Tensor:
        """For one micro-batch, a row per image: its own share under mixup, and the patch's left,
        top, right and bottom in pixels."""
        rng = random.Random(key)
        share, patch = 1.0, [0, 0, 0, 0]
        if self.mixup_alpha:
            share = rng.betavariate(self.mixup_alpha, self.mixup_alpha)
        if self.cutmix_lambda and rng.random() >= self.cutmix_disable_prob:
            side = round(size * math.sqrt(1 - rng.uniform(*self.cutmix_lambda)))
            left, top = (int(rng.random() * (size - side + 1)) for _ in range(2))
            patch = [left, top, left + side, top + side]
        return torch.tensor([[share, *patch]]).repeat(count, 1)

    def apply(
        self, images: torch.Tensor, targets: torch.Tensor, drawn: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`targets` are probabilities. Each ends up weighted by its share of the pixels."""
        if self.mixup_alpha:
            share = drawn[:, :1]
            own = share[..., None, None].to(images.dtype)
            images = own * images + (1 - own) * images.roll(1, 0)
            targets = share * targets + (1 - share) * targets.roll(1, 0)
        if self.cutmix_lambda:
            shift = 2 if self.mixup_alpha and len(images) > 2 else 1
            height, width = images.shape[2:]
            left, top, right, bottom = (drawn[:, i, None] for i in range(1, 5))
            xs, ys = (torch.arange(n, device=images.device) for n in (width, height))
            columns, rows = (xs >= left) & (xs < right), (ys >= top) & (ys < bottom)
            patch = rows[:, None, :, None] & columns[:, None, None, :]
            images = torch.where(patch, images.roll(shift, 0), images)
            pasted = (right - left) * (bottom - top) / (height * width)
            targets = (1 - pasted) * targets + pasted * targets.roll(shift, 0)
        return images, targets
