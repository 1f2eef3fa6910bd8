"""How unlike the training images an image is: its features' cosine distance to the nearest few."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from headrace.datasets.order import keys_for

NEIGHBOURS = 3
MOST_REFERENCES, MOST_VALUES = 1500, 1_500_000
"""The training images whose features are kept, in float16."""
FLAGGED = 0.05
"""The share of real images that may be called unknown."""
Z_90 = 1.2816
FEWEST_FOR_A_CUT = 19
"""A new image is further than all of n others once in n + 1."""
HEADROOM = 1.01
"""So that rounding does not carry the held-out image that set the cut across it."""


class Novelty(nn.Module):
    """From (images, features) to (images,), from 0 to 2."""

    references: Tensor

    def __init__(self, references: Tensor) -> None:
        super().__init__()
        self.register_buffer("references", functional.normalize(references.float()).T.contiguous())

    def forward(self, features: Tensor) -> Tensor:
        return 1 - self._nearest(features, NEIGHBOURS).mean(dim=1)

    def of_references(self) -> Tensor:
        """Each one's, were it not among them."""
        return 1 - self._nearest(self.references.T, NEIGHBOURS + 1)[:, 1:].mean(dim=1)

    def _nearest(self, features: Tensor, count: int) -> Tensor:
        similarities = functional.normalize(features) @ self.references
        return similarities.topk(min(count, self.references.shape[1])).values


def reference_rows(labels: np.ndarray, seed: int) -> np.ndarray:
    """Images at random, taking the classes in turn, so that a rare class is not found foreign."""
    rows = keys_for(np.arange(len(labels)), "references", seed).argsort()
    if labels.ndim == 1:
        rows = rows[labels[rows].argsort(kind="stable")]
        turns = np.arange(len(rows)) - labels[rows].searchsorted(labels[rows])
        rows = rows[np.lexsort((keys_for(rows, "classes", seed), turns))]
    return rows[:MOST_REFERENCES]


def as_references(features: Tensor) -> Tensor:
    """As many of the first as may be stored."""
    return functional.normalize(features[: max(MOST_VALUES // features.shape[1], 2)]).half()


def unknown_cut(held_out: Tensor) -> float:
    """From the novelty of real images. Their quantile is only an estimate, so the cut lies where it
    is 90% sure to flag at most `FLAGGED` of new ones, or else above them all."""
    count = len(held_out)
    above = count * FLAGGED - Z_90 * math.sqrt(count * FLAGGED * (1 - FLAGGED)) - 0.5
    edge = held_out.sort(descending=True).values[max(math.floor(above), 0)]
    return HEADROOM * max(float(edge), 100 * torch.finfo(torch.float32).eps)
