"""The linear probe: a head fitted to the frozen model's features, and the labels that it doubts."""

from __future__ import annotations

import logging
import time
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.backends.cpu import CpuDevice
from headrace.datasets.order import keys_for
from headrace.datasets.sources.base import Source
from headrace.errors import DatasetError, some_of
from headrace.models.checkpoint import Trained
from headrace.models.features import logit_layers
from headrace.models.regression import Fit, assign_folds, fit_regression, mean_loss
from headrace.objectives.classification import balancing_weights
from headrace.train.inference import features_of
from headrace.train.job import Job

log = logging.getLogger(__name__)

MOST_SUSPECTS = 100


def run_probe(job: Job) -> dict[str, Any]:
    """Fit the head, unless it is trained and about to be trained on. Returns step 0's metrics."""
    began, config, source, cluster = (
        time.perf_counter(),
        job.config,
        job.data.train,
        job.device.cluster,
    )
    device = job.device if job.device.runs_python else CpuDevice(config, cluster)
    valid, found = features_of(device, Trained(job.classifier(), config, source.classes), source)
    if not valid.any() or 1 - valid.mean() > config.max_damaged:
        raise DatasetError(
            f"{(~valid).sum():,} of {len(valid):,} training images could not be read. "
            f"`headrace check {source.path}` says why; or raise max_damaged."
        )
    kept = np.flatnonzero(valid)
    features, labels, classes = (
        torch.from_numpy(found[kept]),
        source.labels[kept],
        len(source.classes),
    )
    targets = torch.from_numpy(labels.astype(np.float32 if source.multi_label else np.int64))
    weights = torch.ones(len(kept))
    if config.class_balance != "none" and not source.multi_label:
        weights = balancing_weights(labels, classes)[targets]
    groups = None if source.groups is None else source.groups[kept]
    folds = assign_folds(labels, groups, keys_for(kept, "probe", config.seed))
    # One process fits, so that all have the same bits.
    fit = cluster.broadcast(
        None if cluster.rank else fit_regression(features, targets, classes, weights, folds)
    )
    assert fit
    if not (job.has_trained_head and job.schedules[-1].end):
        _set_head(logit_layers(job.model), fit, classes)
    job.suspects = _suspects(source, kept, fit.held_out)
    log.info(
        f"Fitted a linear probe: {features.shape[1]:,} features, L2 strength {fit.strength:.2g}."
    )
    loss = mean_loss(features @ fit.weight.T + fit.bias, targets, weights)
    return {
        "step": 0,
        "epoch": 0,
        "lr": 0.0,
        "loss": float(loss) / (classes if source.multi_label else 1),
        "images_per_second": round(len(source) / (time.perf_counter() - began), 2),
        "data_wait": 0.0,
    }


@torch.no_grad()
def _set_head(layers: list[nn.Linear | nn.Conv2d], fit: Fit, classes: int) -> None:
    """Several heads share the features, and the model averages their logits."""
    for layer, weight in zip(
        layers, fit.weight.split([each.weight.shape[1] for each in layers], 1)
    ):
        if layer.bias is None or layer.weight.numel() != weight.numel():
            raise DatasetError(
                f"A linear probe needs a last layer with a bias and {classes} outputs, and the "
                f"model's is {layer}. Change that layer, or turn linear_probe off."
            )
        layer.weight.copy_(weight.reshape(layer.weight.shape) * len(layers))
        layer.bias.copy_(fit.bias)


def _suspects(source: Source, indices: np.ndarray, held_out: torch.Tensor) -> list[dict[str, Any]]:
    """Ranked by how much likelier the probe finds another answer than the label."""
    labels = torch.from_numpy(source.labels[indices].astype(np.int64))
    if source.multi_label:
        doubts, rivals = (held_out * (1 - 2 * labels)).max(dim=1)
        probabilities = doubts.sigmoid()
    else:
        best, rivals = held_out.scatter(1, labels[:, None], -torch.inf).max(dim=1)
        doubts = best - held_out.gather(1, labels[:, None])[:, 0]
        probabilities = (best - held_out.logsumexp(dim=1)).exp()
    found = []
    for row in torch.argsort(doubts, descending=True, stable=True)[:MOST_SUSPECTS].tolist():
        if doubts[row] <= 0:
            break
        own = labels[row].nonzero()[:, 0].tolist() if source.multi_label else [int(labels[row])]
        rival = int(rivals[row])
        found.append(
            {
                "index": int(indices[row]),
                "id": source.id(int(indices[row])),
                "label": some_of(source.classes[label] for label in own) or "no class",
                "prediction": "not " * (rival in own) + source.classes[rival],
                "probability": round(float(probabilities[row]), 4),
            }
        )
    return found
