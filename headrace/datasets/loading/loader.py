"""The loader: where in the run we are, and which batches come next."""

from __future__ import annotations

import contextlib
import itertools
import logging
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import torch

from headrace.config.launch import cores_per_process
from headrace.datasets.decode import native
from headrace.datasets.loading.batches import Batch, requests, select_rows
from headrace.datasets.loading.buffers import BufferPool, pinned_block
from headrace.datasets.loading.iteration import Iteration
from headrace.datasets.loading.processes import fill_with_processes
from headrace.datasets.loading.sampler import BatchSampler, Sampler
from headrace.datasets.loading.stream import CorruptionLog, Stream
from headrace.datasets.loading.threads import fill_with_threads, sample_bytes
from headrace.datasets.sources.base import with_pixels
from headrace.datasets.sources.map_style import as_source
from headrace.datasets.transforms.pipeline import Pipeline
from headrace.datasets.transforms.plan import Plan
from headrace.errors import SettingsError

log = logging.getLogger(__name__)

AnyLoader = TypeVar("AnyLoader", bound="BaseLoader")

BLOCK_BYTES = 16 << 20
CORRUPT_SHARES = {"raise": 0.0, "replace": 0.05, "skip": 1.0}


class MicroBatch(NamedTuple):
    position: int
    """Of its first sample, in the epoch."""
    images: Any
    """A tensor, a list with one for each view, or a Python pipeline's results, collated."""
    labels: torch.Tensor
    """int64 classes, or float32 rows: of 0 and 1 for multi-label data, or of regression targets."""
    valid: torch.Tensor
    """False for a corrupt image that was not replaced, whose row means nothing."""


class BaseLoader:
    """What every loader shares: its place in the run, and the iterations under way."""

    def __init__(
        self,
        stream: Stream,
        sampler: BatchSampler,
        workers: int | None,
        max_damaged: float,
        chunk_size: int | None = None,
    ) -> None:
        if not sampler.count(len(stream.source)):
            raise SettingsError(
                f"A batch of {sampler.step_size:,} is larger than the {len(stream.source):,} "
                f"images of {stream.source.path}. Use a smaller batch, or keep the short one."
            )
        native.warn_if_missing()
        stream.plan.say_if_not_native()
        self._stream, self._sampler, self._chunk_size = stream, sampler, chunk_size
        self._workers = cores_per_process() if workers is None else workers
        self._corruptions = CorruptionLog(stream, max_damaged)
        self._pool = BufferPool()
        self._running: weakref.WeakSet[Iteration[Any]] = weakref.WeakSet()
        self._epoch = self._position = 0
        self._resuming = self._repeating = False

    @property
    def plan(self) -> Plan:
        """Printing it shows what is stripped and what is fused."""
        return self._stream.plan

    @property
    def skipped(self) -> int:
        """How many different corrupt images this rank has met."""
        return len(self._corruptions.samples)

    def __len__(self) -> int:
        return self._sampler.count(len(self._stream.source))

    @property
    def sampler(self) -> BaseLoader:
        """Lightning calls `loader.sampler.set_epoch`, as it does for torch's loaders."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the augmentation. A loaded position in this epoch is kept."""
        if epoch != self._epoch or not self._resuming:
            self._epoch, self._position, self._resuming = int(epoch), 0, False
        self._repeating = False

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its samples all the ranks have handed out."""
        return {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration carry on from `state`."""
        length = len(self._stream.source)
        if "epoch" not in state or not 0 <= state.get("position", -1) <= length:
            raise SettingsError(
                f"{dict(state)} is not a place in a dataset of {length:,} images. "
                "Pass what state_dict() gave for the same dataset."
            )
        self._epoch, self._position = int(state["epoch"]), int(state["position"])
        self._resuming, self._repeating = True, False

    def close(self) -> None:
        """Stop the workers. Leaving a loop does so too."""
        for iterator in list(self._running):
            iterator.close()
        self._pool.clear()

    def __enter__(self: AnyLoader) -> AnyLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[tuple[Any, torch.Tensor]]:
        if self._repeating and self._stream.shuffle:
            log.warning(f"Repeating epoch {self._epoch} exactly. Call set_epoch for a new order.")
        if not self._resuming:
            self._position = 0
        self._resuming = self._repeating = False
        iterator = Iteration(self._iterate(self._epoch, self._position))
        self._running.add(iterator)
        return iterator

    def _iterate(self, epoch: int, start: int) -> Generator[tuple[Any, torch.Tensor], None, None]:
        steps, ahead = itertools.tee(self._sampler.steps(start, len(self._stream.source)))
        with contextlib.closing(self._fill(epoch, (span for span, _ in ahead))) as batches:
            for (_, end), (images, labels, valid, corruptions) in zip(steps, batches):
                self._corruptions.record(corruptions)
                if corruptions and not self._stream.replace_corrupt:
                    images, labels = select_rows([images, labels], valid)
                self._position = end
                yield images, labels
        self._repeating = epoch == self._epoch

    def _fill(self, epoch: int, spans: Iterable[range]) -> Generator[Batch, None, None]:
        stream = self._stream
        with contextlib.ExitStack() as stack:
            if stream.source.is_remote:
                spans = list(spans)
                upcoming = (each.indices for each in requests(stream, epoch, spans))
                stack.callback(stream.source.prefetch(upcoming).close)
                if stream.shuffle and not stream.source.shuffle_window:  # or requests are large
                    stack.callback(stream.source.download().close)
            yield from self._from_workers(epoch, spans)

    def _from_workers(self, epoch: int, spans: Iterable[range]) -> Generator[Batch, None, None]:
        stream = self._stream
        work = stream, epoch, requests(stream, epoch, spans), self._workers, self._chunk_size
        is_native = self.plan.views and stream.source.thread_safe
        return fill_with_threads(*work, self._pool) if is_native else fill_with_processes(*work)


class Loader(BaseLoader):
    """Batches of (images, labels) that depend only on the seed, the epoch and the position.

    `source` is from `open_dataset`, or is any map-style dataset of (image, label) pairs.
    `batch_size` is per rank. `workers=0` loads nothing ahead. A corrupt image raises an error,
    unless `on_damage` is "replace" (by another sample, for up to 5% of the dataset) or "skip".
    """

    def __init__(
        self,
        source: Any,
        pipeline: Any,
        batch_size: int = 64,
        shuffle: bool = False,
        seed: int = 0,
        workers: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        *,
        on_damage: str = "raise",
        reduced_decode: bool = False,
    ) -> None:
        source = as_source(source)
        numbers = {"batch_size": batch_size, "seed": seed, "rank": rank, "world_size": world_size}
        for name, value in {**numbers, "workers": workers or 0}.items():
            if not isinstance(value, Integral):
                raise SettingsError(f"A Loader's {name} must be a whole number, not {value!r}.")
        if source.transform is not None and source.transform is not pipeline:
            log.warning("A Loader runs its own pipeline, and not its source's transform.")
        if batch_size < 1 or (workers or 0) < 0 or not 0 <= rank < world_size:
            raise SettingsError(
                "A Loader needs batch_size ≥ 1, workers ≥ 0 and 0 ≤ rank < world_size, not "
                f"{batch_size=}, {workers=}, {rank=} and {world_size=}."
            )
        if on_damage not in CORRUPT_SHARES:
            raise SettingsError(
                f"on_damage is one of {', '.join(CORRUPT_SHARES)}, not {on_damage!r}."
            )
        if isinstance(pipeline, Pipeline) and pipeline.pixels:
            own = replace(source.pixels, **pipeline.pixels.non_default_pixels)
            source = source if own == source.pixels else with_pixels(source, own)
        plan = Plan(pipeline, source.applied_steps, reduced_decode)
        order = Sampler.of(source, int(seed)) if shuffle else None
        stream = Stream(source, plan, order, int(seed), replace_corrupt=on_damage == "replace")
        sampler = BatchSampler(batch_size * world_size, 1, rank, world_size, drop_last)
        super().__init__(stream, sampler, workers, CORRUPT_SHARES[on_damage])


class UpdateLoader(BaseLoader):
    """A loader whose steps are a recipe's updates, sharded among the ranks in micro-batches."""

    def pin_memory(self) -> None:
        """Decode later batches straight into pinned memory."""
        self._pool = BufferPool(pinned_block)

    def micro_batches(self, epoch: int, start: int = 0) -> Generator[MicroBatch, None, None]:
        """This rank's share of the epoch from position `start`, without ever holding a whole
        update. Passing `max_damaged` raises before the micro-batch that does so is handed out."""
        unit = self._sampler.unit
        size = unit * sample_bytes(self._stream)
        block = unit * max(BLOCK_BYTES // size, 1) if size else unit
        spans, ahead = itertools.tee(
            span[first : first + block]
            for span, _ in self._sampler.steps(start, len(self._stream.source))
            for first in range(0, len(span), block)
        )
        with contextlib.closing(self._fill(epoch, ahead)) as batches:
            for span, (*parts, corruptions) in zip(spans, batches):
                self._corruptions.record(corruptions)
                for first in range(0, len(span), unit):
                    rows = slice(first, first + unit)
                    own = parts if len(span) <= unit else select_rows(parts, rows)
                    yield MicroBatch(span[first], *own)
