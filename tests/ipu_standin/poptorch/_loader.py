"""PopTorch's loader. The asynchronous modes pickle the dataset into another process, which runs on
into the next epoch, and they hand out buffers that are overwritten later."""

import atexit
import multiprocessing
import pickle

import torch
from torch.utils import data

from ._machine import Error
from ._options import DataLoaderMode, Options

ASYNC_OPTIONS = {
    "buffer_size",
    "miss_sleep_time_in_ms",
    "load_indefinitely",
    "early_preload",
    "sharing_strategy",
}

created = []
"""Every loader, for tests to look at."""


class DataLoader:
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        batch_sampler=None,
        **kwargs,
    ):
        assert isinstance(options, Options) and set(async_options or ()) <= ASYNC_OPTIONS
        assert batch_sampler is None, "the stand-in has no batch samplers"
        options._freeze()
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            assert not isinstance(dataset, data.IterableDataset)
            count = len(dataset) // options.Distributed.numProcesses
            first = options.Distributed.processId * count
            dataset = data.Subset(dataset, range(first, first + count))
        each = options.replication_factor * options.Training.gradient_accumulation
        self.combinedBatchSize = size = batch_size and batch_size * options.device_iterations * each
        self.mode, self.num_workers, self.worker_batch_size = mode, num_workers, size
        rebatch = None
        if mode == DataLoaderMode.AsyncRebatched or (mode and not drop_last and (size or 0) > 1):
            if rebatched_worker_size is not None:
                assert rebatched_worker_size <= size, "rebatched_worker_size is too large"
                self.worker_batch_size = rebatched_worker_size
            assert size is None or size > 1, "rebatched_size must be None or greater than 1"
            rebatch = size
        if persistent_workers is None:
            persistent_workers = num_workers > 0
        self._plain = data.DataLoader(
            dataset,
            self.worker_batch_size,
            bool(shuffle),
            num_workers=num_workers,
            drop_last=drop_last and not rebatch,
            persistent_workers=persistent_workers,
            **kwargs,
        )
        self.process, self.async_options = None, async_options
        created.append(self)
        if mode != DataLoaderMode.Sync:
            self._start(rebatch, drop_last)

    def _start(self, rebatch, drop_last):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["headrace.backends"])  # only to start sooner
        self._pipe, theirs = context.Pipe()
        work = self._plain, rebatch, drop_last, theirs
        self.process = context.Process(target=_fetch, args=work)
        self.process.start()
        theirs.close()
        atexit.register(self.terminate)
        try:
            self._next = self._pipe.recv_bytes()
        except (EOFError, ConnectionError):
            raise Error("AsynchronousDataAccessor worker thread failed to start") from None
        self._buffers = [tensor.contiguous().clone() for tensor in pickle.loads(self._next)]
        self._mid_epoch = False

    def terminate(self):
        if self.process is not None:
            self._pipe.close()
            self.process.join()

    def __iter__(self):
        return iter(self._plain) if self.process is None else self._receive()

    def _receive(self):
        assert not self._mid_epoch, "the stand-in cannot restart an unfinished epoch"
        self._mid_epoch = True
        while True:
            try:
                batch, self._next = pickle.loads(self._next or self._pipe.recv_bytes()), None
                self._pipe.send_bytes(b"more")
            except (EOFError, OSError):
                raise AssertionError("An error occurred in the data fetcher") from None
            if batch is None:
                self._mid_epoch = False
                return
            yield [buffer[: len(new)].copy_(new) for buffer, new in zip(self._buffers, batch)]


def _fetch(loader, rebatch, drop_last, pipe):
    shapes = None
    try:
        while True:
            for batch in _rebatched(loader, rebatch, drop_last) if rebatch else loader:
                assert all(isinstance(each, torch.Tensor) for each in batch), "a flat container"
                shapes = shapes or [tensor.shape for tensor in batch]
                if not rebatch:  # a short batch is fatal, unless it is of one, which is repeated
                    batch = [tensor.expand(shape) for tensor, shape in zip(batch, shapes)]
                pipe.send_bytes(pickle.dumps([tensor.clone() for tensor in batch]))
                pipe.recv_bytes()
            pipe.send_bytes(pickle.dumps(None))
            pipe.recv_bytes()
    except (EOFError, ConnectionError):
        pass


def _rebatched(loader, size, drop_last):
    held = None
    for batch in loader:
        held = list(batch) if held is None else [torch.cat(pair) for pair in zip(held, batch)]
        if len(held[0]) >= size:
            yield [tensor[:size] for tensor in held]
            held = [tensor[size:] for tensor in held]
    if held and len(held[0]) and not drop_last:
        yield held
