"""Filling batches in torch's worker processes, for a transform or a dataset of the user's own."""

from __future__ import annotations

import collections
import multiprocessing
import pickle
import sys
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate

from headrace.datasets.loading.batches import Batch, Request, even_slices, select_rows
from headrace.datasets.loading.stream import Stream
from headrace.datasets.loading.user_code import no_early_end
from headrace.datasets.transforms.steps import ToByte
from headrace.errors import HeadraceError, SettingsError, first_line

CHUNK_SIZE = 16
CHUNKS_AHEAD_PER_WORKER = 4


class _Chunks(Dataset):
    def __init__(self, stream: Stream, epoch: int) -> None:
        self._stream, self._epoch = stream, epoch

    def __getitem__(self, request: Any) -> bytes:
        """Pickled by value, so no tensor needs shared memory, of which containers have little."""
        try:
            with no_early_end():
                prepare = self._fill if self._stream.plan.views else self._stream.transform
                return pickle.dumps(prepare(self._epoch, *request), protocol=4)
        except HeadraceError as error:
            return pickle.dumps(error)

    def _fill(self, epoch: int, positions: np.ndarray, indices: np.ndarray) -> tuple[Any, ...]:
        """One at a time, since a user's dataset gives whole decoded images."""
        out, corruptions = self._stream.allocate(len(indices)), []
        for row in (slice(i, i + 1) for i in range(len(indices))):
            request = epoch, positions[row], indices[row]
            corruptions += self._stream.fill(*request, self._stream.read(*request), out.rows(row))
        return [out.views], out, corruptions


def fill_with_processes(
    stream: Stream, epoch: int, requests: Iterator[Request], workers: int, chunk_size: int | None
) -> Generator[Batch, None, None]:
    ends: collections.deque[bool] = collections.deque()

    def cut() -> Iterator[Sequence[Any]]:
        for request in requests:
            count = len(request.positions)
            for rows in even_slices(count, chunk_size or CHUNK_SIZE) or [slice(0, 0)]:
                ends.append(rows.stop == count)
                yield _with_remote_bytes(stream, request.rows(rows))

    results = _start(_Chunks(stream, epoch), cut(), workers)
    samples, parts, corruptions = [], [], []
    try:
        for pickled in results:
            result = pickle.loads(pickled)
            if isinstance(result, HeadraceError):
                raise result
            samples += result[0]
            parts.append(result[1][1:])
            corruptions += result[2]
            if ends.popleft():
                labels, valid = (torch.from_numpy(np.concatenate(each)) for each in zip(*parts))
                images = (
                    _joined(stream, samples)
                    if stream.plan.views
                    else _collate(stream, samples, valid.tolist())
                )
                yield Batch(images, labels, valid, corruptions)
                samples, parts, corruptions = [], [], []
    finally:
        del results  # torch stops its workers when their iterator is freed


def _with_remote_bytes(stream: Stream, request: Request) -> Sequence[Any]:
    """Only this process has what was fetched ahead, so it hands that to the workers."""
    if not stream.source.is_remote or not len(request.indices):
        return request
    stored = stream.source.read(request.indices)
    return (*request, [bytes(each) if isinstance(each, memoryview) else each for each in stored])


def _start(chunks: _Chunks, requests: Iterator[Sequence[Any]], workers: int) -> Iterator[bytes]:
    options: dict[str, Any] = {}
    if workers:
        options["prefetch_factor"] = CHUNKS_AHEAD_PER_WORKER
        if sys.platform == "linux":  # forking lets a lambda or a notebook's function through
            options["multiprocessing_context"] = multiprocessing.get_context("fork")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        # Without a generator of its own, starting would draw from the global one.
        options["generator"] = torch.Generator()
        return iter(DataLoader(chunks, None, sampler=requests, num_workers=workers, **options))


def _joined(stream: Stream, chunks: list[list[np.ndarray]]) -> Any:
    views = [torch.from_numpy(np.concatenate(parts)).permute(0, 3, 1, 2) for parts in zip(*chunks)]
    return views if stream.plan.multi_view else views[0]


def _collate(stream: Stream, samples: list[Any], valid: list[bool]) -> Any:
    """Skipped rows repeat a sound sample, and an empty batch takes its shape from one."""
    sound = next((sample for sample, kept in zip(samples, valid) if kept), None)
    for index in range(len(stream.source) if sound is None else 0):
        sound = stream.transform(0, np.array([index]), np.array([index]))[0][0]
        if sound is not None:
            break
    if sound is None:
        return torch.empty(len(samples), 0)
    rows = [sample if kept else sound for sample, kept in zip(samples, valid)] or [sound]
    try:
        images = default_collate([ToByte()(r) if isinstance(r, Image.Image) else r for r in rows])
    except (RuntimeError, TypeError) as error:
        raise SettingsError(
            f"The transform's results cannot form a batch: {first_line(error)}. Make it return "
            "tensors of one size, for instance by ending with a crop and ToTensor()."
        ) from None
    return images if samples else select_rows(images, slice(0))
