"""What held-out images showed of a model's answers. It is stored with the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headrace.datasets.order import keys_for
from headrace.evaluation.abstention import Level, precision_levels
from headrace.models.features import logit_layers
from headrace.tasks.base import Columns, Scores, Task

MOST_FITTED_OUTPUTS = 2_000_000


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

    def applied_to(self, scores: Scores, threshold: float) -> Scores:
        """A run's scores as `validate` will give them. `threshold` is the setting."""
        tempered = at_temperature(scores, self.temperature)
        return replace(tempered, threshold=self.thresholds or threshold)

    def facts(self) -> dict[str, Any]:
        """All that JSON can hold."""
        return {name: value for name, value in vars(self).items() if name != "references"}


def fit_calibration(
    task: Task, scores: Scores | None, probe: Mapping[str, Tensor], scales: bool, threshold: bool
) -> Calibration:
    """From validation's `scores`, with their outputs, and a probe's out-of-fold `outputs` and
    `labels`. It has a temperature if the model `scales`, and thresholds unless `threshold` is set.
    """
    if not task.has_classes:
        return Calibration()
    pairs = [(probe["outputs"], probe["labels"])] if probe else []
    if scores and "outputs" in scores.columns:
        most = max(MOST_FITTED_OUTPUTS // len(task.classes), 1)
        rows = keys_for(np.arange(len(scores.labels)), "temperature").argsort()[:most]
        pairs.append(
            (torch.tensor(scores.columns["outputs"][rows]), torch.tensor(scores.labels[rows]))
        )
    elif scores:
        scales = False
    temperature = task.fit_temperature(*map(torch.cat, zip(*pairs))) if scales else 1.0

    parts = (
        [{**at_temperature(scores, temperature).columns, "labels": scores.labels}] if scores else []
    )
    if probe:
        columns = task.score(probe["outputs"] / temperature, probe["labels"])
        parts.append({**columns, "labels": probe["labels"].numpy()})
    names = parts[-1].keys() - {"outputs"}
    held_out = {name: np.concatenate([part[name] for part in parts]) for name in names}
    thresholds = None if threshold else task.fit_thresholds(held_out, held_out["labels"])
    return Calibration(
        temperature, thresholds, precision_levels(held_out["confidence"], held_out["top1"])
    )


def score_at(task: Task, outputs: Tensor, labels: Tensor, temperature: float) -> Columns:
    """The loss stays that of the weights as they were trained, as a run's curve of it is."""
    columns = task.score(outputs, labels)
    if temperature == 1:
        return columns
    return {**task.score(outputs / temperature, labels), "loss": columns["loss"]}


def at_temperature(scores: Scores, temperature: float) -> Scores:
    """Without another pass, from the outputs that they have kept."""
    if "outputs" not in scores.columns:
        return scores
    given = torch.from_numpy(scores.columns["outputs"]), torch.tensor(scores.labels)
    found = {**scores.task.score(given[0] / temperature, given[1]), "loss": scores.columns["loss"]}
    return replace(scores, columns={**scores.columns, **found})


@torch.no_grad()
def apply_temperature(model: nn.Module, temperature: float) -> list[tuple[Tensor, Tensor]]:
    """Divide the last layer by it. The model stays a plain one, and whatever runs it, traces it or
    is handed it gets the same probabilities. Returns each parameter, with its earlier value."""
    layers = logit_layers(model) if temperature != 1 else []
    parameters: list[Tensor] = [each for layer in layers for each in layer.parameters()]
    before = [(each, each.clone()) for each in parameters]
    for each in parameters:
        each.div_(temperature)
    return before


@contextlib.contextmanager
def without_temperature(
    before: Sequence[tuple[Tensor, Tensor]], temperature: float
) -> Iterator[float]:
    """Put back the last layer that `apply_temperature` divided, so that its loss is the run's to
    the last bit. Yields what to multiply the outputs by: for an export, or a layer that the user
    has changed since, that is the temperature."""
    if not before or not all(torch.equal(own.cpu(), raw / temperature) for own, raw in before):
        yield temperature
        return
    try:
        for parameter, raw in before:
            parameter.data.copy_(raw)
        yield 1.0
    finally:
        for parameter, raw in before:
            parameter.data.copy_(raw / temperature)
