"""From uploaded bytes to answers. Images are decoded side by side, and those that are waiting when
the model falls free go through it together, so a lone request waits for nothing."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.backends.device import Device
from headrace.config.launch import cores_per_process
from headrace.config.sections.pixels import PixelSpec
from headrace.datasets.decode import native
from headrace.datasets.decode.pillow import open_image
from headrace.datasets.sources.base import NO_BOXES
from headrace.datasets.transforms.pipeline import Pipeline
from headrace.datasets.transforms.plan import Plan
from headrace.datasets.transforms.presets import shaping_of
from headrace.datasets.transforms.steps import ToByte
from headrace.errors import CorruptImage
from headrace.evaluation.answers import Assessor, statuses
from headrace.evaluation.trained import Trained
from headrace.export.optimized import OptimizedModel
from headrace.tasks.metrics import finite

MOST_PIXELS = 120_000_000
"""A file of a few kilobytes can hold gigabytes of them."""


class TooManyPixels(CorruptImage):
    pass


class _Waiting(NamedTuple):
    pixels: np.ndarray
    least: float
    answer: asyncio.Future[dict[str, Any]]


class Batcher:
    def __init__(self, trained: Trained, device: Device, batch_size: int) -> None:
        self._trained, self._batch_size = trained, batch_size
        self._pixels, self._size = trained.config.spec(PixelSpec), trained.preprocessing.size
        self._plan = Plan(Pipeline([*shaping_of(trained.preprocessing).transforms, ToByte()]))
        model, self._assessor = trained.classifier, Assessor(trained)
        # A second batch under way keeps the cores busy while the first waits for a thread.
        self._callers = 2 if isinstance(model, OptimizedModel) and model.allow_two_callers() else 1
        self._run = device.serving(self._assessor)
        self._answers([np.zeros((*self._size, 3), np.uint8)], [0.0])  # a fault shows at the start
        self.images = self.batches = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._queue: asyncio.Queue[_Waiting] = asyncio.Queue()
        self._decoders = ThreadPoolExecutor(cores_per_process(), "decode")
        with self._decoders, ThreadPoolExecutor(self._callers, "model") as pool:
            callers = [asyncio.create_task(self._call(pool)) for _ in range(self._callers)]
            try:
                yield
            finally:
                for caller in callers:
                    caller.cancel()

    async def answer(self, data: bytes, least: float) -> dict[str, Any]:
        """`least` is the confidence that it needs. Raises CorruptImage, before it joins a batch."""
        loop = asyncio.get_running_loop()
        pixels = await loop.run_in_executor(self._decoders, self._decode, data)
        waiting = _Waiting(pixels, least, loop.create_future())
        self._queue.put_nowait(waiting)
        return await waiting.answer

    def _decode(self, data: bytes) -> np.ndarray:
        """The same pixels as validation's, so a large JPEG is not decoded at a reduced scale."""
        width = height = 0
        with contextlib.suppress(Exception):  # decoding says what is wrong
            width, height = open_image(data).size
        if width * height > MOST_PIXELS:
            raise TooManyPixels(f"it has {width} × {height} pixels, over {MOST_PIXELS:,}")
        out = np.empty((1, *self._size, 3), np.uint8)
        corrupt = self._plan.render([data], [NO_BOXES], np.zeros(1, np.uint64), self._pixels, [out])
        if corrupt:
            raise corrupt.pop(0)
        return out[0]

    async def _call(self, pool: ThreadPoolExecutor) -> None:
        loop, queue = asyncio.get_running_loop(), self._queue
        while True:
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), self._batch_size - 1))]
            self.images, self.batches = self.images + len(batch), self.batches + 1
            pixels, leasts, futures = zip(*batch)
            work = loop.run_in_executor(pool, self._answers, pixels, leasts)
            await asyncio.wait([work])
            for row, future in enumerate(futures):
                if future.cancelled():
                    continue
                if work.exception():
                    future.set_exception(work.exception())
                else:
                    future.set_result(work.result()[row])

    def _answers(self, pixels: Any, leasts: Any) -> list[dict[str, Any]]:
        trained, images = self._trained, torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
        outputs, novelty = self._assessor.split(self._run(images))
        predictions = trained.task.predictions(outputs.double()).numpy()
        cuts = np.array(leasts), trained.calibration.unknown_above
        if kernel := native.kernel():
            kernel.forget()  # its notes on each JPEG are for a next epoch, which never comes
        return [
            {**trained.task.reply(row, trained.threshold), "status": status, "novelty": finite(far)}
            for row, status, far in zip(
                predictions, statuses(predictions.max(axis=1), novelty, *cuts), novelty
            )
        ]
