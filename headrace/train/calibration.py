"""The end of a run: what held-out images show of its best weights, at a bounded cost."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.config.settings import FIELDS
from headrace.datasets.order import keys_for
from headrace.datasets.sources.base import Source
from headrace.errors import SettingsError
from headrace.evaluation import novelty
from headrace.evaluation.abstention import precision_levels
from headrace.evaluation.calibration import Calibration, apply_temperature
from headrace.evaluation.features import Features, features_of
from headrace.evaluation.frozen import ends_in_its_head
from headrace.models.features import head_weights
from headrace.models.weights import open_weights
from headrace.tasks.base import Scores
from headrace.train.setup.training_setup import TrainingSetup

log = logging.getLogger(__name__)

MOST_HELD_OUT, MOST_STORED_OUTPUTS = 5000, 1_000_000


def probe_evidence(
    setup: TrainingSetup, features: Tensor, labels: np.ndarray, held_out: Tensor
) -> dict[str, Tensor]:
    """What calibrating a linear probe needs of its fit, in case no later weights are better.

    Out-of-fold outputs prove nothing if an earlier run trained the backbone on these images.
    """
    start, seed = open_weights(setup.config.weights), setup.config.seed
    if not setup.config.calibrate or (start and start.settings):
        return {}
    rows = _sample(len(labels), min(MOST_HELD_OUT, MOST_STORED_OUTPUTS // held_out.shape[1]), seed)
    return {
        "outputs": held_out[rows],
        "labels": torch.from_numpy(labels[rows]),
        "references": novelty.as_references(features[novelty.reference_rows(labels, seed)]),
    }


def calibrate(
    setup: TrainingSetup,
    weights: Mapping[str, Tensor],
    step: int,
    scores: Scores | None,
    should_stop: Callable[[], bool],
) -> tuple[Calibration, Mapping[str, Tensor], Scores | None]:
    """Every rank calls this, with the weights of `step` and their validation scores. It also gives
    both back with the temperature applied."""
    task, validation, probe = setup.task, setup.data.validation, {} if step else setup.state.probe
    if not setup.config.calibrate or not (probe or scores):
        return Calibration(), weights, scores
    with setup.holding(weights):
        calibration = _from_features(setup, step, probe, should_stop)
        apply_temperature(setup.model, calibration.temperature)
        weights = {key: each.to("cpu", copy=True) for key, each in setup.model.state_dict().items()}
    if validation is not None and calibration.temperature != 1:
        scores = setup.score(validation, weights, should_stop)
    if not task.has_classes:
        return calibration, weights, scores

    parts = [{**scores.columns, "labels": scores.labels}] if scores else []
    if probe:
        outputs = probe["outputs"] / calibration.temperature
        parts.append({**task.score(outputs, probe["labels"]), "labels": probe["labels"].numpy()})
    held_out = {name: np.concatenate([part[name] for part in parts]) for name in parts[-1]}
    threshold = setup.config.threshold
    is_stated = "threshold" in setup.state.stated or threshold != FIELDS["threshold"].default
    thresholds = None if is_stated else task.fit_thresholds(held_out, held_out["labels"])
    levels = precision_levels(held_out["confidence"], held_out["top1"])
    return replace(calibration, thresholds=thresholds, levels=levels), weights, scores


def _from_features(
    setup: TrainingSetup, step: int, probe: Mapping[str, Tensor], should_stop: Callable[[], bool]
) -> Calibration:
    """The temperature and the novelty score, of the model as it is now."""
    data, seed = setup.data, setup.config.seed
    try:
        is_linear = ends_in_its_head(setup.trained)
    except SettingsError as error:
        log.info(f"There is no temperature and no novelty score. {error}")
        return Calibration()

    def features(source: Source, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """And their labels. The images are read in the order in which they are stored."""
        stored = np.sort(rows)
        part = source if len(rows) == len(source) else source.subset(stored)
        valid, values = _features(setup, step, part, should_stop)
        found = stored.searchsorted(rows)
        found = found[valid[found]]
        return torch.from_numpy(values[found]), torch.from_numpy(source.labels[stored[found]])

    references = probe.get("references")
    if references is None:
        rows = novelty.reference_rows(data.train.labels, seed)
        references = novelty.as_references(features(data.train, rows)[0])
    score = novelty.Novelty(references)
    distances = [score.of_references()] if len(references) > 1 else []
    pairs = [(probe["outputs"], probe["labels"])] if probe else []
    if data.validation is not None:
        values, labels = features(
            data.validation, _sample(len(data.validation), MOST_HELD_OUT, seed)
        )
        distances.append(score(values))
        pairs.append((functional.linear(values, *head_weights(setup.model)), labels))
    outputs, labels = (torch.cat(parts) for parts in zip(*pairs))
    # Near-duplicates make the training images look closer than new ones are, so no set is pooled.
    cut = max(map(novelty.unknown_cut, distances), default=None)
    calibration = Calibration(
        temperature=setup.task.fit_temperature(outputs, labels) if is_linear else 1.0,
        unknown_above=cut if len(labels) >= novelty.FEWEST_FOR_A_CUT else None,
        references=references,
    )
    return setup.device.cluster.broadcast(calibration)


def _features(
    setup: TrainingSetup, step: int, source: Source, should_stop: Callable[[], bool]
) -> Features:
    if setup.config.linear_probe and not step:
        return setup.frozen.features(source, should_stop)
    uncached = replace(setup.trained, config=replace(setup.config, feature_cache=False))
    return features_of(setup.python_device, uncached, source, should_stop=should_stop)


def _sample(count: int, most: int, seed: int) -> np.ndarray:
    return np.sort(keys_for(np.arange(count), "held out", seed).argsort()[:most])
