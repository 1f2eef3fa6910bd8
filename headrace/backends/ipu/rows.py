"""The dataset that PopTorch's loader reads: one instance's samples, epoch after epoch.

It has no end. PopTorch starts on the next epoch early, in a process that `set_epoch` cannot reach,
so the epoch has to follow from the row's number.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from headrace.datasets.loading.sampler import BatchSampler
from headrace.datasets.loading.stream import Corruption, Stream

ENDLESS = 1 << 60
PADDING = -1


@dataclass(frozen=True)
class Layout:
    """Where the samples of a host call lie: its iterations in turn, each in `share` rows."""

    sampler: BatchSampler
    """Of one iteration."""
    iterations: int
    length: int

    @property
    def share(self) -> int:
        return self.sampler.step_size // self.sampler.world_size

    @property
    def rows(self) -> int:
        return self.share * self.iterations

    @property
    def call_size(self) -> int:
        """Samples of all the instances."""
        return self.sampler.step_size * self.iterations

    def calls(self, start: int) -> range:
        """The position at which each call begins, for the rest of an epoch."""
        last = self.length - (self.call_size if self.sampler.drop_last else 1)
        return range(start, last + 1, self.call_size)

    def spans(self, call: int) -> list[range]:
        """This instance's positions in each iteration. Where they run out, rows are padding."""
        steps = self.sampler.steps(call, self.length)
        return [next(steps, (range(0), 0))[0] for _ in range(self.iterations)]

    def positions(self, call: int) -> np.ndarray:
        positions = np.full((self.iterations, self.share), PADDING)
        for row, span in zip(positions, self.spans(call)):
            row[: len(span)] = np.arange(span.start, span.stop)
        return positions.reshape(-1)


class Chunk(NamedTuple):
    """Nothing but tensors with a row per sample can pass through PopTorch's buffers."""

    images: torch.Tensor
    labels: torch.Tensor
    valid: torch.Tensor
    """A worker also clears it for a row that met corruption or an error. The trainer's process
    fills that row again, and so learns the cause."""


class Rows(Dataset):
    def __init__(self, stream: Stream, layout: Layout, epoch: int, start: int) -> None:
        self._stream, self._layout, self._epoch, self._start = stream, layout, epoch, start
        self._owner = os.getpid()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if os.getpid() != self._owner:
            # A request to stop is for the trainer, which needs this process until it has saved.
            os.setpgid(0, 0)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, row: int) -> Chunk:
        return Chunk(*(tensor[0] for tensor in self.__getitems__([row])))

    def __getitems__(self, rows: Sequence[int]) -> Chunk:
        chunk = blank_chunk(self._stream, len(rows))
        numbers, offsets = np.divmod(np.asarray(rows), self._layout.rows)
        for number in np.unique(numbers).tolist():
            epoch, call = self._place(number)
            own = np.flatnonzero(numbers == number)
            positions = self._layout.positions(call)[offsets[own]]
            own, positions = own[positions != PADDING], positions[positions != PADDING]
            try:
                corrupt = [each.sample for each in fill(self._stream, epoch, positions, chunk, own)]
            except Exception:  # PopTorch would report it as an AssertionError with no cause
                chunk.valid.numpy()[own] = False
                continue
            if corrupt:
                indices = self._stream.indices(epoch, positions)
                chunk.valid.numpy()[own] = ~np.isin(indices, corrupt)
        return chunk

    def _place(self, number: int) -> tuple[int, int]:
        """The epoch and the position of a host call."""
        first, whole = self._layout.calls(self._start), self._layout.calls(0)
        if number < len(first):
            return self._epoch, first[number]
        epochs, index = divmod(number - len(first), len(whole))
        return self._epoch + 1 + epochs, whole[index]


def blank_chunk(stream: Stream, count: int) -> Chunk:
    ((_, height, width, channels), dtype), *_ = stream.shapes(count)
    images = torch.from_numpy(np.zeros((count, channels, height, width), dtype))
    return Chunk(images, *map(torch.from_numpy, stream.allocate(count)[1:]))


def fill(
    stream: Stream, epoch: int, positions: np.ndarray, chunk: Chunk, rows: np.ndarray
) -> list[Corruption]:
    """PopTorch takes only dense NCHW, and would otherwise convert in the trainer's process."""
    if not len(positions):
        return []
    indices = stream.indices(epoch, positions)
    out = stream.allocate(len(positions))
    corruptions = stream.fill(
        epoch, positions, indices, stream.read(epoch, positions, indices), out
    )
    chunk.images.numpy()[rows] = out.views[0].transpose(0, 3, 1, 2)
    chunk.labels.numpy()[rows], chunk.valid.numpy()[rows] = out.labels, out.valid
    return corruptions


def already_batched(chunk: Chunk) -> tuple[torch.Tensor, ...]:
    return tuple(chunk)
