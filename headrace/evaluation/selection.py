"""Which images are most worth labelling, by their features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.datasets.order import keys_for
from headrace.tasks.classification import Classification
from headrace.tasks.logistic_regression import assign_folds

SHORTLIST = 4
"""How many uncertain images there are to choose from, for each that is chosen."""
MOST_CLUSTERED, MOST_AVOIDED, DIMENSIONS = 20_000, 1000, 64
ITERATIONS, TRIES, MOST_TRIED_CENTRES = 20, 8, 1000
FAR = 4.0
"""No two unit vectors are this far apart."""


def probe_of(
    features: Tensor, known: Mapping[int, str], seed: int
) -> tuple[list[str], Tensor | None]:
    """The classes of the `known` rows; and if there are several, every row's logits."""
    classes, rows = sorted({*known.values()}), np.array(list(known))
    if len(classes) < 2:
        return classes, None
    labels = np.searchsorted(classes, list(known.values()))
    folds = assign_folds(labels, None, keys_for(rows, "probe", seed))
    fit = Classification(classes).fit_probe(features[rows], labels, folds, balance=True)
    return classes, functional.linear(features, fit.weight, fit.bias)


def choose(
    features: Tensor,
    valid: np.ndarray,
    done: Sequence[int],
    logits: Tensor | None,
    count: int,
    seed: int,
) -> list[int]:
    """Up to `count` rows that are not `done`, each the middle of a cluster, the largest first.

    With a model's `logits`, only the least certain rows are clustered. Without, all are, around
    those that are done.
    """
    chance = torch.Generator().manual_seed(seed)
    rest = torch.from_numpy(np.setdiff1d(np.flatnonzero(valid), done))
    if logits is None:
        rows = rest[torch.randperm(len(rest), generator=chance)[: max(MOST_CLUSTERED, count)]]
    else:
        margins = Classification([]).margins(logits)[rest]
        rows, done = rest[margins.argsort(stable=True)[: SHORTLIST * count]], []
    if len(rows) <= count:
        return rows.tolist()
    points = _projected(features[[*rows.tolist(), *done[:MOST_AVOIDED]]])
    points, fixed = points[: len(rows)], points[len(rows) :]
    taken = _nearest(points, fixed)[0] if len(fixed) else torch.full((len(rows),), FAR)
    repeats = range(max(1, min(TRIES, MOST_TRIED_CENTRES // count)))
    tries = (_k_means(points, taken, count, chance) for _ in repeats)
    _, centres, sizes = min(tries, key=lambda each: each[0])
    chosen: list[int] = []
    for centre in centres[sizes.argsort(descending=True, stable=True)]:
        nearness = points @ centre
        nearness[chosen] = -torch.inf
        chosen.append(int(nearness.argmax()))
    return rows[chosen].tolist()


def _projected(features: Tensor) -> Tensor:
    """Unit vectors along the main axes."""
    centred = features - features.mean(dim=0)
    axes = torch.linalg.svd(centred[:1024], full_matrices=False).Vh[:DIMENSIONS]
    return functional.normalize(centred @ axes.T)


def _k_means(
    points: Tensor, taken: Tensor, count: int, chance: torch.Generator
) -> tuple[float, Tensor, Tensor]:
    """The summed squared distances, the centres and their clusters' sizes, from a k-means++ start.
    `taken` is each point's distance from the nearest centre that is there already."""
    centres, gaps = points.new_empty(count, points.shape[1]), taken
    for number in range(count):
        centres[number] = points[torch.multinomial(gaps.square() + 1e-12, 1, generator=chance)]
        gaps = gaps.minimum((points - centres[number]).norm(dim=1))
    for _ in range(ITERATIONS):
        gaps, nearest = _nearest(points, centres)
        is_free = gaps < taken
        sizes = nearest[is_free].bincount(minlength=count)
        sums = torch.zeros_like(centres).index_add_(0, nearest[is_free], points[is_free])
        centres = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centres)
    return float(gaps.minimum(taken).square().sum()), centres, sizes


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's distance from the nearest centre, and that centre's number."""
    gaps, numbers = zip(*(torch.cdist(part, centres).min(dim=1) for part in points.split(2048)))
    return torch.cat(gaps), torch.cat(numbers)
