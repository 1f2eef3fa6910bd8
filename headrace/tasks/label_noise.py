"""Which labels are wrong, and how many, judged from logits that have not seen them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

SHARPNESSES = [2 ** (power / 4) for power in range(-2, 9)]
RATES = torch.logspace(-3, -0.4, 27, dtype=torch.float64)
MOST_FITTED, CHUNK = 2000, 1024
WORTH_A_LOOK = 0.25
"""The least probability that a label is wrong."""


def judge_labels(logits: Tensor, labels: np.ndarray) -> tuple[Tensor, int]:
    """The log of the odds against each label, and how many of the labels are worth a look.

    Each label is taken to be drawn from the softmax, or at some rate to be a random other class.
    Wrong labels also flatten the logits, so the likeliest rate is sought together with a factor on
    them. Bayes' rule then gives each label's probability of being wrong.
    """
    given = torch.from_numpy(labels.astype(np.int64))[:, None]
    shift, sample = _prior_shift(logits, given), slice(None, None, -(-len(given) // MOST_FITTED))

    def logs(sharpness: float, rows: slice = slice(None)) -> Tensor:
        chunks = zip(logits[rows].split(CHUNK), given[rows].split(CHUNK))
        own = [((part + shift) * sharpness).log_softmax(1).gather(1, n) for part, n in chunks]
        return torch.cat(own).double()

    def right_and_wrong(own: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        return (1 - rates) * own.exp(), rates * (1 - own.exp()) / (logits.shape[1] - 1)

    tried = (right_and_wrong(logs(each, sample), RATES) for each in SHARPNESSES)
    likelihoods = torch.stack([(right + wrong).log().sum(dim=0) for right, wrong in tried])
    sharpness, rate = divmod(int(likelihoods.argmax()), len(RATES))
    right, wrong = right_and_wrong(logs(SHARPNESSES[sharpness]), RATES[rate])
    own = logs(1.0)[:, 0]
    return torch.log1p(-own.exp()) - own, int((wrong > WORTH_A_LOOK * (right + wrong)).sum())


def _prior_shift(logits: Tensor, given: Tensor) -> Tensor:
    """What makes each class about as likely as its label is common. A balanced fit would otherwise
    cast doubt on the labels of the large classes."""
    counts = given[:, 0].bincount(minlength=logits.shape[1]).clamp_min(1)
    shift = logits.new_zeros(logits.shape[1])
    for _ in range(2):
        expected = [(part + shift).softmax(dim=1).sum(dim=0) for part in logits.split(CHUNK)]
        shift += (counts / torch.stack(expected).sum(dim=0).clamp_min(1e-3)).log()
    return shift
