"""A model whose backbone stays as it is, so that each image need pass through it only once."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from headrace.backends.cpu import CpuDevice
from headrace.backends.device import Device
from headrace.config.launch import has_bfloat16
from headrace.datasets.sources.base import Source
from headrace.evaluation.features import Features, features_of
from headrace.evaluation.inference import evaluate, scores_of
from headrace.evaluation.trained import Trained
from headrace.models.features import Embedder, head_weights
from headrace.tasks.base import Scores

log = logging.getLogger(__name__)

TRIED = 4
"""Images on which bfloat16 is compared with float32."""
FEWEST_FOR_BFLOAT16 = 100
MOST_ROUNDING = 0.1
"""The features' RMS error, over their standard deviation among those images."""
CLOSE_CALL = 8
"""A margin of fewer RMS errors than this could be the rounding's."""
HEAD_ROUNDING = 0.05
"""A GPU may multiply in fewer bits than the host."""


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
        """Under the head as it is now. Close calls are decided in float32, as `predict` does."""
        trained, cluster = self._trained, self._device.cluster
        if trained.config.tta != "none" or not cluster.broadcast(ends_in_its_head(trained)):
            return evaluate(self._device, trained, source, should_stop, keep_outputs=True)
        valid, features = self.features(source, should_stop)
        outputs = self._head(features)
        if self._bfloat16 and valid.any():
            tried = np.flatnonzero(valid)[:TRIED]
            error = _rms(outputs[tried] - self._head(self._in_float32(source, tried)))
            is_close = valid & (trained.task.margins(outputs) < CLOSE_CALL * error).numpy()
            if len(close := cluster.broadcast(np.flatnonzero(is_close))):
                outputs[close] = self._head(self._in_float32(source, close))
        columns = trained.task.score(outputs, torch.from_numpy(np.array(source.labels)))
        return scores_of(trained, source, valid, {**columns, "outputs": outputs.numpy()})

    def _head(self, features: np.ndarray) -> torch.Tensor:
        """In the model's own batches, since their size can change the last bit."""
        head = head_weights(self._trained.classifier.get_submodule("model"))
        batches = torch.from_numpy(features).split(self._trained.config.micro_batch_size)
        return torch.cat([functional.linear(batch, *head) for batch in batches])

    def _in_float32(self, source: Source, indices: np.ndarray) -> np.ndarray:
        return features_of(self._device, self._trained, source.subset(indices)).values

    def _survives_bfloat16(self, images: Source) -> bool:
        """The first images tend to be of one class, which makes the test a strict one."""
        work = self._device, self._trained, images.subset(range(TRIED))
        both = features_of(*work), features_of(*work, bfloat16=True)
        true, rounded = (torch.from_numpy(values[valid]) for valid, values in both)
        holds = _rms(rounded - true) < MOST_ROUNDING * _rms(true - true.mean(dim=0))
        log.info(
            "Computing features in bfloat16."
            if holds
            else "Computing features in float32, since bfloat16 is too coarse for these images."
        )
        return holds


@torch.no_grad()
def ends_in_its_head(trained: Trained) -> bool:
    """Whether its logits are its last layer's."""
    classifier: Any = trained.classifier
    head, home = head_weights(classifier.model), next(classifier.parameters()).device
    noise = np.random.RandomState(0).randint(256, size=(1, 3, *trained.preprocessing.size))
    embedder = Embedder(classifier).to(home).eval()
    found = embedder.with_outputs(torch.tensor(noise).byte().to(home), tta=False)
    outputs, features = (each.cpu() for each in found)
    if outputs.shape != (1, len(head[0])):
        return False
    own, true = map(trained.task.predictions, (functional.linear(features, *head), outputs))
    return torch.allclose(own, true, rtol=HEAD_ROUNDING, atol=1e-12)


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())
