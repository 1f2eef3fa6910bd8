"""The fresh weights that depend on the data or on the loss."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import nn

from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.loading.updates import make_loader, make_stream
from headrace.datasets.sources.base import Source
from headrace.datasets.transforms.presets import make_plan
from headrace.models.airbench import WHITENING_IMAGES, Airbench
from headrace.models.classifier import Classifier
from headrace.models.features import logit_layers

WHITENING_PIXELS = WHITENING_IMAGES * 32 * 32


def whiten_stem(model: nn.Module, source: Source, spec: PreprocessingSpec) -> None:
    """On evenly spaced images, as a dataset may be sorted by class."""
    if isinstance(model, Airbench):
        count = min(max(WHITENING_PIXELS // math.prod(spec.size), 1), len(source))
        sample = source.subset(np.arange(count) * len(source) // count)
        loading = LoadingSpec(micro_batch_size=max(count // 20, 1))
        stream = make_stream(loading, sample, make_plan(spec, False, sample.applied_steps), False)
        prepare = Classifier(model, spec).prepare
        with make_loader(loading, stream, 0, 1, drop_last=False) as loader:
            model.whiten(prepare(batch.images[batch.valid]) for batch in loader.micro_batches(0))


@torch.no_grad()
def start_at_prior(model: nn.Module) -> None:
    """Each sigmoid starts near 1 / classes. At a half, the negatives would swamp the loss."""
    for layer in logit_layers(model):
        if layer.bias is not None:
            layer.bias.fill_(-math.log(len(layer.bias)))
