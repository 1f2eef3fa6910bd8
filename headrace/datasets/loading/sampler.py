"""Which sample comes at each position of an epoch, and which rank takes that position.

Like `datasets.order`, all of it is a function of (seed, epoch, position), and changing any
arithmetic here changes the runs that are waiting to resume.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headrace.datasets import order
from headrace.datasets.sources.base import Source

BLOCKS_PER_WINDOW = 64
SMALLEST_BLOCK = 16
_GOLDEN_FRACTION = 0x9E3779B97F4A7C15


class Sampler:
    """A shuffled order of `length` positions.

    An epoch has one slot for each sample. Balancing gives a rare sample several slots and a common
    one perhaps none. The slots are then shuffled, as a whole or within windows, and with `repeats`
    each is used at that many consecutive positions until the epoch is full.
    """

    def __init__(
        self,
        length: int,
        seed: int,
        *,
        balanced_by: np.ndarray | None = None,
        window: int | None = None,
        block_starts: np.ndarray | None = None,
        repeats: int = 1,
    ) -> None:
        """`balanced_by` is the labels. `block_starts` is the first sample of each run that storage
        can only read whole."""
        self._length, self._seed, self._repeats = length, seed, repeats
        self._balance = None if balanced_by is None else _Balance(balanced_by)
        self._window = window if window and window < length else None
        self._block_starts = block_starts
        self._latest: tuple[int, np.ndarray | None, _Windows | None] = (-1, None, None)

    @classmethod
    def of(cls, source: Source, seed: int, balanced: bool = False, repeats: int = 1) -> Sampler:
        return cls(
            len(source),
            seed,
            balanced_by=source.labels if balanced else None,
            window=source.shuffle_window,
            block_starts=source.block_starts,
            repeats=repeats,
        )

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        samples, windows = self._tables(epoch)
        turns = positions // self._repeats
        if windows:
            slots = windows.slots(turns)
        else:
            slots = order.shuffled(turns, self._length, self._seed, epoch)
        return slots if samples is None else samples[slots]

    def _tables(self, epoch: int) -> tuple[np.ndarray | None, _Windows | None]:
        latest, samples, windows = self._latest
        if latest != epoch:
            samples = self._balance.samples(self._seed, epoch) if self._balance else None
            if self._window:
                starts = self._slot_blocks(self._window, samples)
                windows = _Windows(starts, self._length, self._window, self._seed, epoch)
            self._latest = epoch, samples, windows
        return samples, windows

    def _slot_blocks(self, window: int, samples: np.ndarray | None) -> np.ndarray:
        if self._block_starts is None:
            size = max(window // BLOCKS_PER_WINDOW, min(SMALLEST_BLOCK, window // 4), 1)
            return np.arange(0, self._length, size)
        starts = self._block_starts
        starts = np.union1d([0], starts if samples is None else samples.searchsorted(starts))
        return starts[starts < self._length].astype(np.int64)


class _Balance:
    """Systematic sampling, so a sample has within one of its expected number of slots, and so has
    a class. A multi-label sample takes its share from each of its classes."""

    def __init__(self, labels: np.ndarray) -> None:
        if labels.ndim == 1:
            _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
            weights = 1 / counts[classes]
        else:
            rows, classes = np.nonzero(labels)
            weights = np.zeros(len(labels))
            np.add.at(weights, rows, 1 / np.bincount(classes)[classes])
            weights[weights == 0] = 1 / len(labels)  # images of no class are never made commoner
            classes = np.unique(weights, return_inverse=True)[1]
        self._by_class = np.argsort(classes, kind="stable")
        totals = np.cumsum(weights[self._by_class])
        self._edges = totals[:-1] * (len(labels) / totals[-1])

    def samples(self, seed: int, epoch: int) -> np.ndarray:
        """The sample in each slot, in the dataset's order."""
        # Stepping the offset by the golden ratio visits a large class evenly over the epochs.
        offset = (order.derive("balance", seed) + epoch * _GOLDEN_FRACTION) % 2**64 / 2**64
        marks = np.arange(len(self._by_class)) + offset
        return np.sort(self._by_class[self._edges.searchsorted(marks, "right")])


class _Windows:
    """Blocks of consecutive slots are shuffled and grouped into windows, and each window's slots
    are shuffled. So a block is needed during one window only."""

    def __init__(self, starts: np.ndarray, length: int, window: int, seed: int, epoch: int) -> None:
        self._seed, self._epoch = seed, epoch
        keys = order.keys_for(np.arange(len(starts)), "blocks", seed, epoch)
        blocks = np.argsort(keys, kind="stable")
        sizes = np.diff(starts, append=length)[blocks]
        self._starts, self._offsets = starts[blocks], np.cumsum(sizes) - sizes
        # The windows are equal, as a short last one would hold few classes.
        count = -(-length // window)
        _, firsts = np.unique(self._offsets * count // length, return_index=True)
        self._bounds = np.append(self._offsets[firsts], length)

    def slots(self, turns: np.ndarray) -> np.ndarray:
        windows = self._bounds.searchsorted(turns, "right") - 1
        firsts, sizes = self._bounds[windows], self._bounds[windows + 1] - self._bounds[windows]
        mixed = firsts + order.shuffled_apart(
            turns - firsts, sizes, windows, self._seed, self._epoch
        )
        blocks = self._offsets.searchsorted(mixed, "right") - 1
        return self._starts[blocks] + mixed - self._offsets[blocks]


@dataclass(frozen=True)
class BatchSampler:
    """How an epoch is cut into steps, and each step sharded among the ranks in whole units."""

    step_size: int
    unit: int = 1
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False

    def count(self, length: int) -> int:
        return length // self.step_size if self.drop_last else -(-length // self.step_size)

    def steps(self, start: int, length: int) -> Iterator[tuple[range, int]]:
        """From position `start` on: this rank's positions in each step, and where the step ends."""
        for step in range(self.count(length - start)):
            first = start + step * self.step_size
            end = min(first + self.step_size, length)
            units = order.shard(-(-(end - first) // self.unit), self.rank, self.world_size)
            low, high = (min(first + u * self.unit, end) for u in (units.start, units.stop))
            yield range(low, high), end
