"""The original model's answers, which every candidate has to reproduce."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.errors import HeadraceError, first_line
from headrace.export.inputs.samples import Samples
from headrace.export.nesting import flatten

VARYING_OUTPUTS = (
    "The model's outputs vary in number or length, as a detector's do. Give batch_sizes=[1], and "
    "it is traced and verified for one image at a time."
)


class NeedsBatchOfOne(HeadraceError):
    """The model cannot be exported for every batch size, but may be for a batch of 1."""


def as_array(tensor: torch.Tensor, what: str) -> np.ndarray:
    try:
        return tensor.detach().cpu().numpy().copy()
    except TypeError:
        raise HeadraceError(
            f"{what} is {tensor.dtype} ({tensor.layout}), which the runtimes cannot exchange. "
            "Use dense float32 for both the model and its data."
        ) from None


def describe(arrays: Sequence[Any]) -> str:
    return " and ".join(f"{array.dtype} {tuple(array.shape)}" for array in arrays)


def run_original(
    model: nn.Module, samples: Samples, batches: Sequence[np.ndarray]
) -> tuple[list[list[np.ndarray]], list[str], Any]:
    """Each batch's outputs, the outputs' names, and their layout."""
    answers, forms = [], []
    for rows in batches:
        inputs = samples.rows(rows).inputs
        try:
            with torch.no_grad():
                result = model(*map(torch.from_numpy, inputs))
        except Exception as error:
            raise NeedsBatchOfOne(
                f"The model fails on {describe(inputs)}: {first_line(error)}. It must take that "
                "shape and type, in a batch of any size unless batch_sizes is [1]."
            ) from error
        tensors, layout = flatten(result)
        forms.append((list(tensors), layout))
        if forms[-1] != forms[0]:
            raise NeedsBatchOfOne(
                VARYING_OUTPUTS
                if len(rows) > 1
                else "The model returns other outputs for other images. "
                "Make it always return the same tensors, if need be empty."
            )
        answers.append([as_array(tensor, f"Output {name}") for name, tensor in tensors.items()])
        if any(np.isnan(array).any() for array in answers[-1]):
            raise HeadraceError(
                "The model's own outputs hold NaN, so nothing can be verified against them. "
                "Use a model whose training did not diverge."
            )
    return (answers, *forms[0])
