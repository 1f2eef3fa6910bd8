"""The average of the weights that each epoch ends with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch


@dataclass
class WeightAverage:
    count: int = 0
    weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def add(self, weights: Mapping[str, torch.Tensor], decay: float | None) -> None:
        """With no decay, a plain mean. Norm statistics are averaged too, and counters are not."""
        self.count += 1
        share = 1 / self.count if decay is None else 1 - decay
        for key, new in weights.items():
            blend = self.count > 1 and new.is_floating_point()
            self.weights[key] = self.weights[key].lerp(new, share) if blend else new
