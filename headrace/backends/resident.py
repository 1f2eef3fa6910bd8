"""A small training set, decoded once and kept on the device, which then shifts and flips it.

The host still draws the order and each placement, so the batches are the loader's, bit for bit.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import Callable, Sequence

import numpy as np
import torch

from headrace.config.sections.loading import LoadingSpec
from headrace.datasets.loading.batches import requests
from headrace.datasets.loading.loader import MicroBatch, UpdateLoader
from headrace.datasets.loading.sampler import BatchSampler
from headrace.datasets.loading.stream import Stream
from headrace.datasets.order import SampleRng
from headrace.datasets.transforms import geometry, steps
from headrace.datasets.transforms.pipeline import Pipeline
from headrace.datasets.transforms.plan import Plan, View
from headrace.errors import CorruptImage

MOST_BYTES = 1 << 30
LARGEST_SIDE = 128
"""Larger images keep a device busy for long enough that the loader stays ahead."""
_MOVES = (steps.CenterCrop, steps.RandomCrop, steps.RandomHorizontalFlip)

Send = Callable[..., Sequence[torch.Tensor]]


class _OtherSize(Exception):
    pass


@dataclass(frozen=True, repr=False)
class _AsStored(steps.Sized):
    stages = (0,)

    def place(self, placements: np.ndarray, rng: SampleRng, boxes: Sequence[np.ndarray]) -> None:
        if (placements[:, geometry.SIZE] != self.frame).any():
            raise _OtherSize


class ResidentImages:
    def __init__(self, stream: Stream, sampler: BatchSampler, images: torch.Tensor, send: Send):
        """`images` are NHWC, with a last row and column of black."""
        self._stream, self._sampler, self._images, self._send = stream, sampler, images, send
        (self._view,) = stream.plan.views

    def micro_batches(self, epoch: int, start: int) -> Generator[MicroBatch, None, None]:
        """As the loader's, with the images on the device."""
        stream, unit = self._stream, self._sampler.unit
        updates = self._sampler.steps(start, len(stream.source))
        spans = (span[i : i + unit] for span, _ in updates for i in range(0, len(span), unit))
        for positions, indices in requests(stream, epoch, spans):
            places = indices, *self._origins(SampleRng(stream.keys(epoch, positions, indices)))
            chosen, rows, columns = self._send(*map(torch.from_numpy, places))
            images = self._images[chosen[:, None, None], rows[:, :, None], columns[:, None]]
            labels = torch.from_numpy(stream.source.labels[indices])
            labels = labels.long() if labels.ndim == 1 else labels.float()
            valid = torch.ones(unit, dtype=torch.bool)
            yield MicroBatch(int(positions[0]), images.permute(0, 3, 1, 2), labels, valid)

    def _origins(self, rng: SampleRng) -> list[np.ndarray]:
        view, size = self._view, (self._view.width, self._view.height)
        placements = geometry.whole_images(np.tile(size, (self._sampler.unit, 1)))
        for step in view.geometric:
            step.place(placements, rng, [])
        reflect = any(getattr(step, "padding_mode", "") == "reflect" for step in view.geometric)
        found = zip(geometry.origins(placements, size, reflect), size[::-1])
        return [np.where((lines < 0) | (lines >= side), side, lines) for lines, side in found]


def make_resident(
    spec: LoadingSpec, stream: Stream, sampler: BatchSampler, device: torch.device, send: Send
) -> ResidentImages | None:
    """None unless all the images are readable, of the model's size, and only shifted or flipped."""
    source, views = stream.source, stream.plan.views
    if stream.plan.multi_view or not views or not source.thread_safe or source.is_remote:
        return None
    height, width = views[0].height, views[0].width
    is_small = views[0].size <= LARGEST_SIDE and len(source) * height * width * 3 < MOST_BYTES
    if not is_small or not _only_moves(views[0]):
        return None
    plan = Plan(Pipeline([_AsStored((height, width)), steps.ToByte()]))
    images = torch.empty(len(source), height + 1, width + 1, 3, dtype=torch.uint8)
    in_order = BatchSampler(sampler.unit, sampler.unit)
    try:
        with UpdateLoader(Stream(source, plan), in_order, spec.workers, max_damaged=0) as loader:
            for first, batch, _, _ in loader.micro_batches(0):
                images[first : first + len(batch), :-1, :-1] = batch.permute(0, 2, 3, 1)
    except (_OtherSize, CorruptImage):
        return None
    images[:, -1] = images[:, :, -1] = 0
    return ResidentImages(stream, sampler, images.to(device), send)


def _only_moves(view: View) -> bool:
    """Given images of its own size."""
    unchanged = steps.Resize(min(view.height, view.width), view.interpolation)
    squashed = steps.Resize((view.height, view.width), view.interpolation)
    moves = (isinstance(step, _MOVES) or step in (unchanged, squashed) for step in view.geometric)
    return all(moves) and not view.photometric and view.table is None
