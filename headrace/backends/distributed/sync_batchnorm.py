"""Batch norm over the micro-batches of all the ranks, on any device and either engine.

torch's own takes only GPUs and DDP, and would replace the model's layers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headrace.backends.distributed.cluster import Cluster


@contextlib.contextmanager
def synchronising(model: nn.Module, cluster: Cluster) -> Iterator[None]:
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        vars(norm)["forward"] = functools.partial(_forward, norm, cluster)
    try:
        yield
    finally:
        for norm in norms:
            vars(norm).pop("forward", None)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, cluster: Cluster) -> Tensor:
        context.cluster = cluster
        return cluster.sum(values.detach()) / cluster.size

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.cluster.sum(gradients[0].contiguous()) / context.cluster.size, None


def _forward(norm: Any, cluster: Cluster, images: Tensor) -> Tensor:
    """Every rank has as many images, so their moments weigh the same."""
    if not norm.training:
        return type(norm).forward(norm, images)
    x = images.float().movedim(1, -1)
    variance, own = torch.var_mean(x, tuple(range(x.ndim - 1)), unbiased=False)
    mean, square = _MeanOverRanks.apply(torch.stack([own, variance + own * own]), cluster)
    variance = (square - mean * mean).clamp_min(0)
    if norm.track_running_stats:
        _track(norm, mean, variance, count=cluster.size * x.numel() // x.shape[-1])
    scale = (variance + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    x = (x - mean) * scale + (0 if norm.bias is None else norm.bias)
    outputs = x.movedim(-1, 1).to(images.dtype)
    for layer in norm.children():  # timm folds a dropout and an activation into its norms
        outputs = layer(outputs)
    return outputs


@torch.no_grad()
def _track(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    norm.num_batches_tracked += 1
    share = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean, share)
    norm.running_var.lerp_(variance * count / (count - 1), share)
