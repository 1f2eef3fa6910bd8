"""A trained model's outputs for every image of a source, on any number of processes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from headrace.backends import open_backend
from headrace.backends.device import Device
from headrace.datasets.sources.base import Source
from headrace.errors import HeadraceError
from headrace.models.checkpoint import Trained
from headrace.models.classifier import Classifier
from headrace.train.evaluation import collect, logits_of


@contextlib.contextmanager
def device_for(trained: Trained, alone: bool, ipu: bool = True) -> Iterator[Device]:
    """`alone` ignores any launcher's other processes. Without `ipu`, torch runs the model."""
    config = trained.config
    if not ipu and config.device in ("auto", "ipu"):
        config = replace(config, device="cuda" if torch.cuda.is_available() else "cpu")
    with open_backend(config, alone) as (device, _):
        yield device


def probabilities_of(device: Device, trained: Trained, source: Source) -> list[np.ndarray]:
    """Which images were readable, and their (images, classes) probabilities."""
    return _outputs(
        device, trained, trained.classifier, source, lambda x: [_probabilities(trained, x)]
    )


def likeliest_of(device: Device, trained: Trained, source: Source, count: int) -> list[np.ndarray]:
    """Which images were readable; their `count` greatest probabilities; and those classes."""
    return _outputs(
        device,
        trained,
        trained.classifier,
        source,
        lambda x: _probabilities(trained, x).topk(count),
    )


def features_of(device: Device, trained: Trained, source: Source) -> list[np.ndarray]:
    """Which images were readable, and their (images, features) embeddings."""
    from headrace.models.features import Embedder

    embedder = Embedder(require_layers(trained, "Embeddings"))
    return _outputs(device, trained, embedder, source, lambda features: [features])


def require_layers(trained: Trained, purpose: str) -> Classifier:
    if not isinstance(trained.classifier, Classifier):
        raise HeadraceError(
            f"{purpose} need a model's layers, and an export gives only its answers. Give the "
            "checkpoint that it came from."
        )
    return trained.classifier


def _probabilities(trained: Trained, logits: torch.Tensor) -> torch.Tensor:
    return logits.sigmoid() if trained.multi_label else logits.softmax(dim=1)


def _outputs(
    device: Device,
    trained: Trained,
    module: nn.Module,
    source: Source,
    reduce: Callable[[torch.Tensor], Sequence[torch.Tensor]],
) -> list[np.ndarray]:
    with contextlib.closing(logits_of(device, module, trained.config, source)) as batches:
        return collect(
            batches,
            lambda batch: [each.numpy() for each in reduce(batch.values)],
            device.cluster,
            len(source),
        )
