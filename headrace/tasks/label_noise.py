"""How many labels are wrong, judged from logits that have not seen them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

SHARPNESSES = [2 ** (power / 4) for power in range(-2, 9)]
RATES = torch.logspace(-3, -0.4, 27, dtype=torch.float64)
MOST_FITTED = 2000
WORTH_A_LOOK = 0.25
"""The least probability that a label is wrong."""


def under_label_shares(logits: Tensor, labels: np.ndarray) -> Tensor:
    """Log-probabilities under which each class is about as common as its label. Those of a balanced
    fit would cast doubt on the labels of the large classes."""
    counts = torch.from_numpy(np.bincount(labels, minlength=logits.shape[1])).clamp_min(1)
    logs = logits.log_softmax(dim=1)
    for _ in range(2):
        logs = logs.add_(counts.log() - logs.logsumexp(dim=0)).log_softmax(dim=1)
    return logs


def count_wrong_labels(logits: Tensor, labels: np.ndarray) -> int:
    """Each label is taken to be drawn from the softmax, or at some rate to be a random other class.

    Wrong labels also flatten the logits, so the likeliest rate is sought together with a factor on
    them. Bayes' rule then gives each label's probability of being wrong.
    """
    own, step = torch.from_numpy(labels.astype(np.int64))[:, None], -(-len(labels) // MOST_FITTED)

    def right_and_wrong(rows: slice, sharpness: float, rates: Tensor) -> tuple[Tensor, Tensor]:
        probability = (logits[rows] * sharpness).softmax(dim=1).gather(1, own[rows]).double()
        return (1 - rates) * probability, rates * (1 - probability) / (logits.shape[1] - 1)

    tried = (right_and_wrong(slice(None, None, step), each, RATES) for each in SHARPNESSES)
    likelihoods = torch.stack([(right + wrong).log().sum(dim=0) for right, wrong in tried])
    sharpness, rate = divmod(int(likelihoods.argmax()), len(RATES))
    right, wrong = right_and_wrong(slice(None), SHARPNESSES[sharpness], RATES[rate])
    return int((wrong > WORTH_A_LOOK * (right + wrong)).sum())
