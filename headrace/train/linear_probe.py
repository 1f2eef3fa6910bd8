"""The linear probe: a head fitted to the frozen model's features, and the labels that it doubts."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.datasets.order import keys_for
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.corrections import label_cells
from headrace.errors import DatasetError
from headrace.models.features import logit_layers
from headrace.tasks.base import Task
from headrace.tasks.logistic_regression import Fit, assign_folds
from headrace.train.calibration import probe_evidence
from headrace.train.setup.training_setup import TrainingSetup

log = logging.getLogger(__name__)

MOST_SUSPECTS, MOST_LIKELY_SUSPECTS = 100, 500


def fit_linear_probe(setup: TrainingSetup) -> None:
    """Fit the head, unless it is trained and about to be trained on. This is step 0."""
    config, source, task = setup.config, setup.data.train, setup.task
    began, cluster = time.perf_counter(), setup.device.cluster
    valid, found = setup.frozen.features(source)
    if not valid.any() or 1 - valid.mean() > config.max_damaged:
        raise DatasetError(
            f"{(~valid).sum():,} of {len(valid):,} training images could not be read. "
            f"`headrace check {source.path}` says why; or raise max_damaged."
        )
    kept = np.flatnonzero(valid)
    features, labels = torch.from_numpy(found[kept]), source.labels[kept]
    groups = None if source.groups is None else source.groups[kept]
    folds = assign_folds(labels, groups, keys_for(kept, "probe", config.seed))
    # One process fits, so that all have the same bits.
    given = features, labels, folds, config.class_balance != "none"
    fit = cluster.broadcast(None if cluster.rank else task.fit_probe(*given))
    assert fit
    if not (setup.has_trained_head and setup.schedules[-1].end):
        _set_head(logit_layers(setup.model), fit, len(task.classes))
        setup.state.probe = probe_evidence(setup, features, labels, fit.held_out)
    log.info(
        f"Fitted a linear probe: {features.shape[1]:,} features, L2 strength {fit.strength:.2g}."
    )
    setup.state.line = {
        "step": 0,
        "epoch": 0,
        "lr": 0.0,
        "loss": fit.loss,
        "images_per_second": round(len(source) / (time.perf_counter() - began), 2),
        "data_wait": 0.0,
    }
    judged = {"train": (source, kept, fit.held_out)}
    if (validation := setup.data.validation) is not None:
        valid, found = setup.frozen.features(validation)
        outputs = torch.from_numpy(found[valid]) @ fit.weight.T + fit.bias
        judged["validation"] = validation, np.flatnonzero(valid), outputs
    setup.state.suspects = list(_suspects(task, judged))


def _suspects(
    task: Task, judged: Mapping[str, tuple[Source, np.ndarray, torch.Tensor]]
) -> Iterator[dict[str, Any]]:
    """For each split, `judged` has the readable images' indices, and outputs from a fit that had
    not seen their labels."""
    splits = np.repeat(list(judged), [len(kept) for _, kept, _ in judged.values()])
    indices = np.concatenate([kept for _, kept, _ in judged.values()])
    labels = np.concatenate([source.labels[kept] for source, kept, _ in judged.values()])
    outputs = torch.cat([each for _, _, each in judged.values()])
    for rank, (row, doubt) in enumerate(task.doubts(labels, outputs)):
        if rank >= (MOST_LIKELY_SUSPECTS if doubt["likely"] else MOST_SUSPECTS):
            return
        split, index = str(splits[row]), int(indices[row])
        source = judged[split][0]
        proposal = label_cells(source, task.likeliest(outputs[row][None])[0])
        yield {
            "rank": rank + 1,
            "split": split,
            "index": index,
            "id": source.id(index),
            **doubt,
            "proposal": proposal,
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
