"""The end of a run: what held-out images show of its best weights, at a bounded cost."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.datasets.loading.stream import without_naming_corrupt_images
from headrace.datasets.order import keys_for
from headrace.datasets.sources.base import Source
from headrace.errors import SettingsError
from headrace.evaluation import novelty
from headrace.evaluation.calibration import Calibration, apply_temperature
from headrace.evaluation.features import Features, features_of
from headrace.evaluation.trained import Trained
from headrace.models.features import Embedder
from headrace.models.weights import open_weights
from headrace.tasks.base import Scores
from headrace.train.checkpoint.record import Record
from headrace.train.setup.training_setup import TrainingSetup

log = logging.getLogger(__name__)

MOST_HELD_OUT, MOST_STORED_OUTPUTS = 5000, 1_000_000


def probe_evidence(
    setup: TrainingSetup, features: Tensor, labels: np.ndarray, held_out: Tensor
) -> dict[str, Tensor]:
    """What calibrating a linear probe needs of its fit, in case no later weights are better.

    Out-of-fold outputs prove nothing if an earlier run may have trained on the same images.
    """
    start, seed = open_weights(setup.config.weights), setup.config.seed
    was_trained = start and start.settings and (start.content["step"] or start.settings["weights"])
    if was_trained or not setup.config.calibrate:
        return {}
    rows = _sample(len(labels), min(MOST_HELD_OUT, MOST_STORED_OUTPUTS // held_out.shape[1]), seed)
    return {
        "outputs": held_out[rows],
        "labels": torch.from_numpy(labels[rows]),
        "references": novelty.as_references(features[novelty.reference_rows(labels, seed)]),
    }


def calibrate(
    setup: TrainingSetup,
    record: Record,
    weights: Mapping[str, Tensor],
    best: Scores | None,
    last: Scores | None,
    should_stop: Callable[[], bool],
) -> tuple[Calibration, Calibration]:
    """Fit and store those of the best `weights` and of the last, from their validation scores.
    Every rank calls this. Only the best get a novelty score, which costs a pass."""
    step, own = record.best.step, setup.state.step
    probe = {} if step else setup.state.probe
    if not setup.config.calibrate or not (probe or best):
        return Calibration(), Calibration()
    with setup.holding(weights):
        try:
            scales = _scales_with_its_head(setup.trained)
        except SettingsError as error:
            log.info(f"There is no temperature and no novelty score. {error}")
            scales, unknowns = False, {}
        else:
            unknowns = _novelty(setup, step, probe, should_stop) if setup.config.novelty else {}
    found = replace(setup.calibration(best, step, scales), **unknowns)
    latest = found if step == own else setup.calibration(last, own, scales) if last else None
    record.store_calibrations(vars(found), vars(latest) if latest else None)
    if found.levels:
        count = found.levels[-1]["answered"]
        log.info(f"Calibrated on {count:,} held-out images: temperature {found.temperature:.2f}.")
    return found, latest or Calibration()


def novelty_images(trained_on: int, validated: int) -> int:
    """How many the novelty score sends through the model, unless the probe is the best."""
    return validated and min(trained_on, novelty.MOST_REFERENCES) + min(validated, MOST_HELD_OUT)


def _novelty(
    setup: TrainingSetup, step: int, probe: Mapping[str, Tensor], should_stop: Callable[[], bool]
) -> dict[str, Any]:
    """The references and the cut, for the model as it is now."""
    data, seed = setup.data, setup.config.seed

    def features(source: Source, rows: np.ndarray) -> Tensor:
        """The images are read in the order in which they are stored."""
        stored = np.sort(rows)
        part = source if len(rows) == len(source) else source.subset(stored)
        with without_naming_corrupt_images():
            valid, values = _features(setup, step, part, should_stop)
        found = stored.searchsorted(rows)
        return torch.from_numpy(values[found[valid[found]]])

    references = probe.get("references")
    if references is None:
        rows = novelty.reference_rows(data.train.labels, seed)
        references = novelty.as_references(features(data.train, rows))
    score, held_out = novelty.Novelty(references), len(references) if probe else 0
    distances = [score.of_references()] if len(references) > 1 else []
    if data.validation is not None:
        rows = _sample(len(data.validation), MOST_HELD_OUT, seed)
        distances.append(score(features(data.validation, rows)))
        held_out += len(distances[-1])
    # Near-duplicates make the training images look closer than new ones are, so no set is pooled.
    cut = max(map(novelty.unknown_cut, distances)) if held_out >= novelty.FEWEST_FOR_A_CUT else None
    return {"references": references, "unknown_above": cut}


def _features(
    setup: TrainingSetup, step: int, source: Source, should_stop: Callable[[], bool]
) -> Features:
    if setup.config.linear_probe and not step:
        return setup.frozen.features(source, should_stop)
    uncached = replace(setup.trained, config=replace(setup.config, feature_cache=False))
    return features_of(setup.python_device, uncached, source, should_stop=should_stop)


@torch.no_grad()
def _scales_with_its_head(trained: Trained) -> bool:
    """Whether dividing its last layer divides its logits. Halving and doubling are exact."""
    classifier: Any = trained.classifier
    embedder, home = Embedder(classifier).eval(), next(classifier.parameters()).device
    noise = np.random.RandomState(0).randint(256, size=(1, 3, *trained.preprocessing.size))
    images, found = torch.tensor(noise).byte().to(home), []
    for temperature in (2, 0.5):
        found.append(embedder.to(home).with_outputs(images, tta=False)[0].cpu())
        apply_temperature(classifier.model, temperature)
    expected, halved = map(trained.task.predictions, (found[0] / 2, found[1]))
    return torch.allclose(halved, expected, rtol=1e-3)


def _sample(count: int, most: int, seed: int) -> np.ndarray:
    return np.sort(keys_for(np.arange(count), "held out", seed).argsort()[:most])
