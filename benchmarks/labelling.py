"""How good the suggestions and the suspects are, from the features of a `probe` run's dataset.

headrace train --config probe --data-path DATASET --run-dir runs/probe
python benchmarks/labelling.py runs/probe
"""

from __future__ import annotations

import sys

import numpy as np
import torch

import headrace
from headrace.evaluation.frozen import FrozenModel
from headrace.evaluation.inference import device_for
from headrace.evaluation.selection import choose, probe_of
from headrace.tasks.logistic_regression import assign_folds


def suggestions(features: torch.Tensor, labels: np.ndarray, count: int, seed: int) -> list[float]:
    """Top-1 from 30 and 60 suggested labels, and from 60 and 90 random ones. The first `count`
    rows are the training images."""

    def fitted(rows: list[int]) -> tuple[float, torch.Tensor]:
        names, logits = probe_of(features, {row: str(labels[row]) for row in rows}, seed)
        return (np.array(names, int)[logits[count:].argmax(1)] == labels[count:]).mean(), logits

    pool = np.arange(len(labels)) < count
    first = choose(features, pool, [], None, 30, seed)
    early, logits = fitted(first)
    second = choose(features, pool, first, logits, 30, seed)
    drawn = np.random.default_rng(seed).permutation(count).tolist()
    return [early, *(fitted(rows)[0] for rows in (first + second, drawn[:60], drawn[:90]))]


def suspects(task, features: torch.Tensor, labels: np.ndarray, count: int, seed: int) -> list[int]:
    """With a tenth of the training labels changed: how many are among as many first suspects, how
    many suspects are called likely, how many are among those, and how many are listed at all."""
    chance, given, classes = np.random.default_rng(seed), labels.copy(), len(task.classes)
    flipped = chance.choice(count, count // 10, replace=False)
    given[flipped] = (given[flipped] + chance.integers(1, classes, len(flipped))) % classes
    folds = assign_folds(given[:count], None, chance.permutation(count))
    fit = task.fit_probe(features[:count], given[:count], folds, balance=True)
    outputs = torch.cat([fit.held_out, features[count:] @ fit.weight.T + fit.bias])
    rows, doubts = zip(*task.doubts(given, outputs))
    hits, likely = np.isin(rows, flipped), sum(each["likely"] for each in doubts)
    return [hits[: len(flipped)].sum(), likely, hits[:likely].sum(), len(rows)]


def main() -> None:
    trained = headrace.load_model(sys.argv[1]).trained
    splits = [headrace.open_dataset(trained.config.data_path, n) for n in ("train", "validation")]
    with device_for(trained, alone=True) as device:
        frozen = FrozenModel(device, trained, splits[0])
        features = torch.cat([torch.from_numpy(frozen.features(each).values) for each in splits])
    data = features, np.concatenate([each.labels for each in splits]), len(splits[0])
    scores = np.mean([suggestions(*data, seed) for seed in range(4)], axis=0)
    print("Suggested 30: {:.1%}, 60: {:.1%}. Random 60: {:.1%}, 90: {:.1%}.".format(*scores))
    counts = np.array([suspects(trained.task, *data, seed) for seed in range(8)]).T
    for name, row in zip(("Among the first", "Likely", "Among the likely", "Listed"), counts):
        print(f"{name}: {row.mean():.1f} ({row.min()} to {row.max()})")


if __name__ == "__main__":
    main()
