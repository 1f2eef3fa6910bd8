"""Copying micro-batches to a GPU while it computes."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

SLOTS = 8


class _Slot(NamedTuple):
    buffers: dict[int, torch.Tensor]
    in_flight: list[torch.Tensor]
    """Held until they are copied, or the loader would decode the next batch over them."""
    copied: torch.cuda.Event


class PinnedTransfer:
    """Copies run on a stream of their own. What is not pinned goes through a ring of buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._slots = itertools.cycle([_Slot({}, [], torch.cuda.Event()) for _ in range(SLOTS)])

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        sent = iter(self._copy([tensor for tensor in tensors if not tensor.is_cuda]))
        return [tensor if tensor.is_cuda else next(sent) for tensor in tensors]

    def _copy(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        buffers, in_flight, copied = next(self._slots)
        copied.synchronize()  # waits for the copy that last used this slot, never for compute
        in_flight[:] = tensors
        for i, tensor in enumerate(tensors):
            if not tensor.is_pinned():
                old = buffers.get(i)
                if old is None or (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
                    buffers[i] = torch.empty_like(tensor, pin_memory=True)
                in_flight[i] = buffers[i].copy_(tensor)
        with torch.cuda.stream(self._stream):
            sent = [tensor.to(self._device, non_blocking=True) for tensor in in_flight]
            copied.record(self._stream)
        compute = torch.cuda.current_stream(self._device)
        compute.wait_event(copied)
        for tensor in sent:
            tensor.record_stream(compute)
        return sent
