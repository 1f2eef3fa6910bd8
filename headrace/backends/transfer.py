"""Copying micro-batches to a GPU while it computes."""

from __future__ import annotations

import itertools

import torch

SLOTS = 4


class PinnedTransfer:
    """Copies go through a ring of pinned buffers, on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._slots = itertools.cycle([({}, torch.cuda.Event()) for _ in range(SLOTS)])  # type: ignore[var-annotated]

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        buffers, copied = next(self._slots)
        copied.synchronize()  # waits for the copy that last used this slot, never for compute
        for i, tensor in enumerate(tensors):
            old = buffers.get(i)
            if old is None or (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
                buffers[i] = torch.empty_like(tensor, pin_memory=True)
            buffers[i].copy_(tensor)
        with torch.cuda.stream(self._stream):
            sent = [buffers[i].to(self._device, non_blocking=True) for i in range(len(tensors))]
            copied.record(self._stream)
        compute = torch.cuda.current_stream(self._device)
        compute.wait_event(copied)
        for tensor in sent:
            tensor.record_stream(compute)
        return sent
