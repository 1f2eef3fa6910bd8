"""What the two ways of filling batches have in common: requests in, batches out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.datasets.loading.stream import Corruption, Stream

ORDER_BLOCK = 4096


class Request(NamedTuple):
    positions: np.ndarray
    indices: np.ndarray

    def rows(self, rows: slice) -> Request:
        return Request(self.positions[rows], self.indices[rows])


class Batch(NamedTuple):
    images: Any
    labels: torch.Tensor
    valid: torch.Tensor
    corruptions: list[Corruption]


def requests(stream: Stream, epoch: int, spans: Iterable[range]) -> Iterator[Request]:
    """Look up the order for many spans at once, as it costs nearly the same for one."""
    block: list[np.ndarray] = []
    count = 0
    for span in spans:
        block.append(np.arange(span.start, span.stop))
        count += len(span) + 1
        if count >= ORDER_BLOCK:
            yield from _look_up(stream, epoch, block)
            block, count = [], 0
    if block:
        yield from _look_up(stream, epoch, block)


def _look_up(stream: Stream, epoch: int, block: list[np.ndarray]) -> Iterator[Request]:
    indices = stream.indices(epoch, np.concatenate(block))
    for positions, end in zip(block, itertools.accumulate(map(len, block))):
        yield Request(positions, indices[end - len(positions) : end])


def even_slices(count: int, most: int) -> list[slice]:
    """The fewest slices of at most `most` that cover `count`, as equal as they can be."""
    pieces = -(-count // most)
    return [slice(i * count // pieces, (i + 1) * count // pieces) for i in range(pieces)]


def select_rows(images: Any, rows: Any) -> Any:
    """Index every tensor of a batch, however the transform nested them."""
    if isinstance(images, dict):
        return {key: select_rows(value, rows) for key, value in images.items()}
    if isinstance(images, (list, tuple)):
        return [select_rows(each, rows) for each in images]
    return images[rows]
