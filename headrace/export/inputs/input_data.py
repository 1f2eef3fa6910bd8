"""Samples from the DataLoader or list that `optimize_model` is given."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.errors import HeadraceError, first_line
from headrace.export.inputs.samples import MOST_FOR_CALIBRATION, Data, Samples, divide
from headrace.export.nesting import flatten
from headrace.export.verification.original import NeedsBatchOfOne, as_array, describe

FORMS = "Give a DataLoader or a list, of tensors or of (input, label) pairs."


def read_input_data(
    model: nn.Module, input_data: Any, most_verified: int, may_be_fixed: bool = False
) -> Data:
    is_iterable = isinstance(input_data, (Iterable, torch.utils.data.Dataset))
    if not is_iterable or isinstance(input_data, (torch.Tensor, np.ndarray, str, bytes, Mapping)):
        raise HeadraceError(f"input_data is a {type(input_data).__name__}. {FORMS}")
    items = (_unpack(item, index) for index, item in enumerate(input_data))
    first = next(items, None)
    if first is None:
        raise HeadraceError(f"input_data is empty. {FORMS}")
    try:
        is_batched = _is_batch(model, *first, (2, 5))
    except NeedsBatchOfOne:
        if not may_be_fixed:
            raise
        is_batched = _is_batch(model, *first, (1,))
    parts: list[Samples] = []
    count = 0
    for index, (inputs, label) in enumerate(itertools.chain([first], items)):
        inputs = inputs if is_batched else [array[None] for array in inputs]
        parts.append(Samples(inputs, None if label is None else _labels(label, inputs, index)))
        _require_alike(parts[0], parts[-1], index)
        count += parts[-1].size
        if count >= most_verified + MOST_FOR_CALIBRATION:
            break
    labels = [part.labels for part in parts if part.labels is not None]
    whole = Samples(
        [np.concatenate(arrays) for arrays in zip(*(part.inputs for part in parts))],
        np.concatenate(labels) if labels else None,
    )
    return Data(*map(whole.rows, divide(count, most_verified)))


def _unpack(item: Any, index: int) -> tuple[list[np.ndarray], Any]:
    inputs, label = item, None
    if isinstance(item, (tuple, list)) and len(item) in (1, 2):
        inputs, label = item[0], item[1] if len(item) == 2 else None
    targets = label if isinstance(label, (tuple, list)) else [label]
    label = None if targets and isinstance(targets[0], Mapping) else label  # a detector's
    tensors = inputs if isinstance(inputs, (tuple, list)) and inputs is not item else [inputs]
    for tensor in tensors or [inputs]:
        if not isinstance(tensor, torch.Tensor):
            raise HeadraceError(
                f"Item {index} of input_data has a {type(tensor).__name__} as its input. {FORMS}"
            )
        if not tensor.ndim or not tensor.numel() or not tensor.isfinite().all():
            raise HeadraceError(
                f"Item {index} of input_data, of shape {tuple(tensor.shape)}, is a scalar, is "
                "empty or holds NaN or infinity. Give samples such as the model will be served."
            )
    return [as_array(tensor, f"Item {index} of input_data") for tensor in tensors], label


def _is_batch(
    model: nn.Module, inputs: list[np.ndarray], label: Any, sizes: tuple[int, ...]
) -> bool:
    """An item is a batch or one sample, whichever the model takes with a batch of any size."""
    readings = [True, False]
    if label is not None:
        is_single = isinstance(label, numbers.Number) or getattr(label, "ndim", 1) == 0
        readings = readings if len(inputs[0]) == 1 else [not is_single]
    reasons = []
    for is_batch in readings:
        rows = [array[:1] if is_batch else array[None] for array in inputs]
        try:
            for size in sizes:
                with torch.no_grad():
                    result = model(*(torch.from_numpy(row.repeat(size, 0)) for row in rows))
                outputs = flatten(result)[0].values()
                if size > 1 and not any(output.shape[:1] == (size,) for output in outputs):
                    raise ValueError("no output has a row for each sample")
            return is_batch
        except HeadraceError:
            raise
        except Exception as error:
            reasons.append(f"in a batch of {size}, {first_line(error)}")
    raise NeedsBatchOfOne(
        f"The model cannot take input_data's {describe(inputs)}: {reasons[0]}. Give batches of "
        "the shape and type that it expects, to a model that takes any batch size. For one that "
        "takes only a batch of 1, or whose outputs vary in number or length, give batch_sizes=[1]."
    )


def _labels(label: Any, inputs: list[np.ndarray], index: int) -> np.ndarray:
    try:
        labels = np.asarray(label.cpu() if isinstance(label, torch.Tensor) else label)
    except (TypeError, ValueError, RuntimeError):
        labels = np.empty(0, object)
    if labels.dtype.kind not in "iub" or labels.size != len(inputs[0]) or labels.min() < 0:
        raise HeadraceError(
            f"Item {index} of input_data has {len(inputs[0])} samples, but its label is "
            f"{describe([labels])}. Give a class number from 0 up for each sample, or no labels. "
            "Several inputs go in a tuple: ((first, second), label) or ((first, second),)."
        )
    return labels.reshape(-1).astype(np.int64)


def _require_alike(first: Samples, part: Samples, index: int) -> None:
    def form(samples: Samples) -> list[Any]:
        return [(array.dtype, array.shape[1:]) for array in samples.inputs]

    if form(part) != form(first) or any(len(array) != part.size for array in part.inputs):
        raise HeadraceError(
            f"Item {index} of input_data is {describe(part.inputs)}, and item 0 is "
            f"{describe(first.inputs)}. Make them differ only in batch size, which all the "
            "inputs of an item must share."
        )
    if (part.labels is None) != (first.labels is None):
        raise HeadraceError(
            f"Of items 0 and {index} of input_data, only one has a label. Label all, or none."
        )
