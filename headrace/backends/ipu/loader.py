"""Batches through PopTorch's loader. A device call holds the GIL, so threads could not feed it."""

from __future__ import annotations

import contextlib
import shutil
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch

from headrace.backends.ipu import sdk
from headrace.backends.ipu.rows import PADDING, Chunk, Layout, Rows, already_batched, fill
from headrace.config.sections.loading import LoadingSpec
from headrace.datasets.loading.loader import BaseLoader, MicroBatch
from headrace.datasets.loading.sampler import BatchSampler
from headrace.datasets.loading.stream import Stream
from headrace.datasets.loading.threads import PREFETCH_BYTES, sample_bytes
from headrace.datasets.loading.updates import corruption_limit
from headrace.errors import HeadraceError, SettingsError, first_line

LARGEST_REBATCH = 1024
SHARED_MEMORY = "/dev/shm"


def replicas_of(options: Any) -> int:
    """Those that take different data, over all the instances."""
    local = options.replication_factor // options.input_group_size
    return local * options.Distributed.numProcesses


def layout_of(options: Any, micro_batch_size: int, length: int, drop_last: bool) -> Layout:
    step = micro_batch_size * options.Training.gradient_accumulation * replicas_of(options)
    rank, size = options.Distributed.processId, options.Distributed.numProcesses
    sampler = BatchSampler(step, micro_batch_size, rank, size, drop_last)
    return Layout(sampler, options.device_iterations, length)


class IpuLoader(BaseLoader):
    """A loader whose steps are host calls. Its workers run on into the next epoch, and are
    replaced only when another place is asked for, so they last until `close`."""

    def __init__(
        self, stream: Stream, spec: LoadingSpec, options: Any, drop_last: bool, asynchronous: bool
    ) -> None:
        if len(stream.plan.views) != 1 or stream.plan.multi_view:
            raise SettingsError(
                "An IPU takes one view of built-in steps, whose shape is known before compiling. "
                "Use the recipe's preprocessing settings, or another device."
            )
        self.options, self._asynchronous = options, asynchronous
        self.layout = layout_of(options, spec.micro_batch_size, len(stream.source), drop_last)
        super().__init__(
            stream,
            BatchSampler(self.layout.call_size, drop_last=drop_last),
            spec.workers if asynchronous else 0,
            corruption_limit(spec, train=stream.shuffle),
            spec.dataloader_rebatch_size,
        )
        self._started = contextlib.ExitStack()
        self._upcoming: tuple[int, int] | None = None
        weakref.finalize(self, self._started.close)

    @property
    def combinedBatchSize(self) -> int:
        return self.layout.rows

    def close(self) -> None:
        super().close()
        self._stop()

    def terminate(self) -> None:
        """PopTorch's name for `close`."""
        self.close()

    def host_calls(self, epoch: int, start: int = 0) -> Generator[MicroBatch, None, None]:
        """The inputs of each call at full size, which the next call's may overwrite. Padding is
        not valid, nor is a corrupt image that is not replaced."""
        epoch = epoch if self._stream.shuffle else 0
        positions = self.layout.calls(start)
        for position in positions:
            if self._upcoming != (epoch, position):
                self._start(epoch, position)
            self._upcoming = None
            with self._explaining():
                chunk = Chunk(*next(self._chunks))
            if not chunk.valid.all():
                own = self.layout.positions(position)
                rows = np.flatnonzero(~chunk.valid.numpy() & (own != PADDING))
                self._corruptions.record(fill(self._stream, epoch, own[rows], chunk, rows))
            self._upcoming = epoch, position + positions.step
            if position == positions[-1]:
                self._upcoming = epoch + self._stream.shuffle, 0
            yield MicroBatch(position, *chunk)

    def _iterate(self, epoch: int, start: int) -> Generator[tuple[Any, torch.Tensor], None, None]:
        for position, images, labels, valid in self.host_calls(epoch, start):
            self._position = min(position + self.layout.call_size, self.layout.length)
            yield images[valid], labels[valid]  # copies, which are the caller's to keep
        self._repeating = epoch == self._epoch

    def _start(self, epoch: int, position: int) -> None:
        self._stop()
        arguments = self._asynchronous_arguments() if self._asynchronous else {}
        with self._explaining():
            loader = sdk.load().DataLoader(
                self.options,
                Rows(self._stream, self.layout, epoch, position),
                batch_size=self.layout.sampler.unit,
                auto_distributed_partitioning=False,
                collate_fn=already_batched,
                **arguments,
            )
            self._started.callback(loader.terminate)
            self._chunks: Iterator[Any] = iter(loader)

    def _stop(self) -> None:
        self._upcoming, self._chunks = None, iter(())
        self._started.close()

    def _asynchronous_arguments(self) -> dict[str, Any]:
        modes, rows = sdk.load().DataLoaderMode, self.layout.rows
        usual = max(min(LARGEST_REBATCH, rows) // self.layout.sampler.world_size, 1)
        rebatch, size = min(self._chunk_size or usual, rows), sample_bytes(self._stream)
        buffers = 3 if rows * size <= PREFETCH_BYTES else 2
        ahead = 2 if self._workers * rebatch * size <= PREFETCH_BYTES else 1
        _require_shared_memory((buffers * rows + self._workers * ahead * rebatch) * size)
        # The default's fork server stays in our process group, and a SIGTERM to that would end it.
        spawned = sdk.load().SharingStrategy.SharedMemory
        arguments = {
            "mode": modes.Async,
            "async_options": {"buffer_size": buffers, "sharing_strategy": spawned},
        }
        if rows > 1:
            arguments.update(mode=modes.AsyncRebatched, rebatched_worker_size=rebatch)
        if self._workers:  # forked from PopTorch's fresh process, and not each importing torch
            arguments.update(
                num_workers=self._workers, prefetch_factor=ahead, multiprocessing_context="fork"
            )
        return arguments

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (AssertionError, sdk.load().Error) as error:
            raise HeadraceError(
                f"PopTorch's loading process stopped ({first_line(error)}); any cause is printed "
                "above. If memory ran out, lower workers or dataloader_rebatch_size. A script of "
                'your own needs an `if __name__ == "__main__":` guard.'
            ) from None


def _require_shared_memory(needed: int) -> None:
    """Running out would end a worker with a bus error."""
    with contextlib.suppress(OSError):
        free = shutil.disk_usage(SHARED_MEMORY).free
        if free < needed:
            raise HeadraceError(
                f"PopTorch's loader needs {needed / 1e6:,.0f} MB in {SHARED_MEMORY}, which has "
                f"{free / 1e6:,.0f} MB free. Enlarge it (a container's --shm-size), or lower "
                "workers or dataloader_rebatch_size."
            )
