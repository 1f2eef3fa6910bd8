"""Permutations, per-sample random numbers and sharding: the arithmetic under every order.

All of it is a function of (seed, epoch, position), computed for many positions at once. Changing
any arithmetic here changes every run, including those that are waiting to resume. The kernel's
random.c has the same arithmetic.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from headrace.datasets.decode import native
from headrace.hashing import derive

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_ONE = np.uint64(1)
_SHUFFLE_ROUNDS = 48


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on a uint64 array."""
    values = (values ^ (values >> _SHIFTS[0])) * _MULTIPLIERS[0]
    values = (values ^ (values >> _SHIFTS[1])) * _MULTIPLIERS[1]
    return values ^ (values >> _SHIFTS[2])


def keys_for(positions: np.ndarray, *parts: object) -> np.ndarray:
    keys, kernel = positions.astype(np.uint64, "C"), native.kernel()
    if not kernel:
        return scramble(scramble(keys * _GOLDEN) ^ np.uint64(derive(*parts)))
    kernel.keys(keys, derive(*parts))
    return keys


def with_turns(keys: np.ndarray, indices: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """The last bit now follows the sample and not its position, and changes with each epoch."""
    return keys & ~_ONE | (keys_for(indices, "turn", seed) ^ np.uint64(epoch)) & _ONE


def shuffled(positions: np.ndarray, length: int, seed: int, epoch: int) -> np.ndarray:
    """The samples at `positions` of the epoch's permutation of `length` samples.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway: each round pairs the samples
    off and swaps each pair on a coin toss. It needs no table, whatever the length.
    """
    indices, kernel = positions.astype(np.int64, "C"), native.kernel()
    keys = keys_for(np.arange(_SHUFFLE_ROUNDS), "order", seed, epoch)
    if kernel:
        kernel.shuffle(indices, int(length), keys)
        return indices
    for key in keys:
        indices = _swap_or_not(indices, int(key) % length, length, key)
    return indices


def shuffled_apart(
    positions: np.ndarray, lengths: np.ndarray, groups: np.ndarray, seed: int, epoch: int
) -> np.ndarray:
    """As `shuffled`, where each position lies in a group with its own length and permutation."""
    indices, keys = positions.astype(np.int64), keys_for(groups, "group", seed, epoch)
    for _ in range(_SHUFFLE_ROUNDS):
        keys = scramble(keys + _GOLDEN)
        pivots = (keys % lengths.astype(np.uint64)).view(np.int64)
        indices = _swap_or_not(indices, pivots, lengths, keys)
    return indices


def _swap_or_not(indices: np.ndarray, pivot: Any, length: Any, key: Any) -> np.ndarray:
    partners = pivot - indices
    partners += (partners < 0) * length
    coins = scramble(np.maximum(indices, partners).view(np.uint64) * _GOLDEN + key)
    return np.where(coins.view(np.int64) < 0, partners, indices)


class SampleRng:
    """A separate sequence of random numbers for each of several samples.

    A step must ask for the same count whatever the images are, or else `fork`. Otherwise a
    sample's numbers would depend on its neighbours in the chunk.
    """

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = np.ascontiguousarray(keys)
        self._drawn = 0

    @classmethod
    def from_torch(cls) -> SampleRng:
        """For one sample outside a loader, where `torch.manual_seed` is expected to rule."""
        import torch

        return cls(torch.randint(2**62, (1,)).numpy().astype(np.uint64))

    def fork(self) -> SampleRng:
        """Other sequences for the same samples, from which any count may be drawn."""
        self._drawn += 1
        return SampleRng(scramble(self._keys ^ np.uint64(derive("fork", self._drawn))))

    def turns(self) -> np.ndarray:
        """0 or 1 for each sample. `with_turns` makes it alternate from epoch to epoch."""
        return self._keys & _ONE

    def uniform(self, *shape: int) -> np.ndarray:
        """Numbers in [0, 1), of shape (samples, *shape)."""
        drawn, kernel = self._drawn, native.kernel()
        self._drawn += math.prod(shape)
        if kernel:
            numbers = np.empty((len(self._keys), *shape))
            kernel.uniform(self._keys, drawn, numbers)
            return numbers
        counters = np.arange(drawn + 1, self._drawn + 1, dtype=np.uint64) * _GOLDEN
        bits = scramble(self._keys[:, None] + counters) >> np.uint64(11)
        return (bits * 2.0**-53).reshape(len(self._keys), *shape)


def shard(count: int, rank: int, world_size: int) -> range:
    """A rank's part of `count` things. Earlier ranks take one more where it does not divide."""
    each, extra = divmod(count, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))
