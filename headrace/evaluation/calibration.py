"""What held-out images showed of a model's answers. It is stored with the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from headrace.evaluation.abstention import Level
from headrace.models.features import logit_layers


@dataclass(frozen=True)
class Calibration:
    """The defaults are those of a model that has none. docs/formats.md describes each field."""

    temperature: float = 1.0
    thresholds: list[float] | None = None
    levels: Sequence[Level] = ()
    unknown_above: float | None = None
    references: Tensor | None = field(default=None, compare=False)
    """An export has these inside its graph."""

    @classmethod
    def stored_in(cls, content: Mapping[str, Any]) -> Calibration:
        """From a checkpoint, or an export's manifest."""
        stored = content.get("calibration") or {}
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def facts(self) -> dict[str, Any]:
        """All that JSON can hold."""
        return {name: value for name, value in vars(self).items() if name != "references"}


@torch.no_grad()
def apply_temperature(model: nn.Module, temperature: float) -> None:
    """Divide the last layer by it. The model stays a plain one, and whatever runs it, traces it or
    is handed it gets the same probabilities."""
    for layer in logit_layers(model) if temperature != 1 else ():
        for parameter in layer.parameters():
            parameter /= temperature
