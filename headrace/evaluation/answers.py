"""A model's answer for an image, and whether it can be trusted."""

from __future__ import annotations

import logging
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError, SettingsError
from headrace.evaluation.abstention import PrecisionNotShown, level_for
from headrace.evaluation.novelty import Novelty
from headrace.evaluation.trained import Trained
from headrace.models.classifier import Classifier
from headrace.models.features import Embedder

log = logging.getLogger(__name__)

OK, UNCERTAIN, UNKNOWN, UNREADABLE = STATUSES = "ok", "uncertain", "unknown", "unreadable"
NOT_CALIBRATED = (
    "A run that has held-out images stores it with its best weights when it ends, for its own "
    "preprocessing. To add it to an earlier run: headrace train --run-dir RUN --resume --calibrate"
)


class Answer(NamedTuple):
    """An unreadable image has no label and no confidence."""

    label: str | None
    confidence: float | None
    status: str


class Assessor(nn.Module):
    """Runs the model once for its outputs and each image's novelty, which is NaN if it has none.

    A device hands back one tensor, so `forward` joins what `split` parts again on the host.
    """

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.classifier, self._task = trained.classifier, trained.task
        references = trained.calibration.references
        # Not a submodule, so that it stays on the host and in float32.
        self._novelty = None if references is None else Novelty(references).forward

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(self.classifier, Classifier):
            values, *novelty = self.classifier.every_output(images)  # type: ignore[operator]
            return torch.column_stack([self._task.standardised(values).float(), *novelty])
        if self._novelty is None:
            return self.classifier(images)
        return torch.cat(Embedder(self.classifier).with_outputs(images), dim=1)

    def split(self, joined: Tensor) -> tuple[Tensor, np.ndarray]:
        width = len(self._task.classes)
        outputs, rest = joined[:, :width], joined[:, width:]
        if not rest.numel():
            return outputs, np.full(len(outputs), np.nan, np.float32)
        return outputs, (self._novelty(rest) if self._novelty else rest[:, 0]).numpy()


def statuses(
    confidence: np.ndarray, novelty: np.ndarray, least: Any, unknown_above: float | None
) -> np.ndarray:
    """Of readable images. `least` is the confidence that all answers need, or that each does."""
    is_unknown = novelty > (math.inf if unknown_above is None else unknown_above)
    return np.select([is_unknown, confidence >= least], [UNKNOWN, OK], UNCERTAIN).astype(object)


def least_confidence(trained: Trained, min_precision: float | None, strict: bool = False) -> float:
    """Where the held-out images cannot show this precision, no answer is confident enough. That is
    an error if `strict`, and otherwise a warning."""
    if min_precision is None:
        return -math.inf
    require_classes(trained, "min_precision")
    if not trained.calibration.levels:
        raise HeadraceError(f"This model has no record of its precision. {NOT_CALIBRATED}")
    try:
        return level_for(trained.calibration.levels, min_precision)["confidence"]
    except PrecisionNotShown as error:
        if strict:
            raise
        log.warning(f"No answer is ok. {error}")
        return math.inf


def require_classes(trained: Trained, what: str) -> None:
    if not trained.task.has_classes:
        raise SettingsError(f"{what} is for classes, and this model predicts numbers.")
