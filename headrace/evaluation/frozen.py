"""A model whose backbone stays as it is, so that each image need pass through it only once."""

from __future__ import annotations

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from headrace.backends.cpu import CpuDevice, has_bfloat16
from headrace.backends.device import Device
from headrace.datasets.sources.base import Source
from headrace.evaluation.features import Features, features_of
from headrace.evaluation.inference import evaluate, infer, scores_of
from headrace.evaluation.trained import Trained
from headrace.models.features import head_weights
from headrace.tasks.base import Scores

log = logging.getLogger(__name__)

TRIED = 4
"""Images on which a shortcut is compared with the plain model."""
FEWEST_FOR_BFLOAT16 = 100
MOST_ROUNDING = 0.1
"""A shortcut's RMS error, over the standard deviation of the true values."""
CLOSE_CALL = 8
"""A margin of fewer RMS errors than this could be the rounding's."""


class FrozenModel:
    def __init__(self, device: Device, trained: Trained, images: Source) -> None:
        """The training `images` decide the precision."""
        self._device, self._trained = device, trained
        self._latest: tuple[Source, Features] | None = None
        is_faster = isinstance(device, CpuDevice) and has_bfloat16()
        is_wanted = trained.config.probe_amp and len(images) >= FEWEST_FOR_BFLOAT16
        self._bfloat16 = is_faster and is_wanted and self._survives_bfloat16(images)

    def features(self, source: Source, should_stop: Callable[[], bool] | None = None) -> Features:
        if not self._latest or self._latest[0] is not source:
            found = features_of(self._device, self._trained, source, self._bfloat16, should_stop)
            self._latest = source, found
        return self._latest[1]

    def evaluate(self, source: Source, should_stop: Callable[[], bool] | None = None) -> Scores:
        """Under the head as it is now. Close calls go through the whole model, as in `predict`."""
        trained, head = self._trained, head_weights(self._trained.classifier.get_submodule("model"))
        valid, features = self.features(source, should_stop)
        batches = torch.from_numpy(features).split(trained.config.micro_batch_size)
        outputs = torch.cat([functional.linear(batch, *head) for batch in batches])
        outputs = self._device.cluster.broadcast(outputs)  # so that all ranks choose alike
        tried = np.flatnonzero(valid)[:TRIED]
        true = self._outputs(source, tried) if len(tried) else outputs[:0]
        error = _rms(outputs[tried] - true)
        is_linear = error < MOST_ROUNDING * _rms(true - true.mean())  # or more follows the head
        if not is_linear or trained.config.tta != "none":
            return evaluate(self._device, trained, source, should_stop)
        close = np.flatnonzero(valid & (trained.task.margins(outputs) < CLOSE_CALL * error).numpy())
        if len(close):
            outputs[close] = self._outputs(source, close, should_stop)
        columns = trained.task.score(outputs, torch.from_numpy(np.array(source.labels)))
        return scores_of(trained, source, valid, columns)

    def _outputs(
        self, source: Source, indices: np.ndarray, should_stop: Callable[[], bool] | None = None
    ) -> torch.Tensor:
        work = self._device, self._trained, source.subset(indices)
        _, found = infer(*work, lambda outputs, _: {"outputs": outputs.numpy()}, should_stop)
        return torch.from_numpy(found["outputs"])

    def _survives_bfloat16(self, images: Source) -> bool:
        """The first images tend to be of one class, which makes the test a strict one."""
        work = self._device, self._trained, images.subset(range(TRIED))
        (valid, true), (_, rounded) = features_of(*work), features_of(*work, bfloat16=True)
        true, rounded = torch.from_numpy(true[valid]), torch.from_numpy(rounded[valid])
        holds = _rms(rounded - true) < MOST_ROUNDING * _rms(true - true.mean(dim=0))
        log.info(
            "Computing features in bfloat16."
            if holds
            else "Computing features in float32, since bfloat16 is too coarse for these images."
        )
        return holds


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())
