"""The small network of Keller Jordan's airbench (arXiv 2404.00498), as a timm model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn
from torch.nn import functional

from headrace.models import winograd

WIDTHS = (24, 64, 256, 256)
WHITENING_IMAGES, WHITENING_EPS = 5000, 5e-4

default_cfgs = generate_default_cfgs({"airbench94.untrained": {"input_size": (3, 32, 32)}})


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = _conv(inputs, outputs, padding=0), _norm(outputs)
        self.conv2, self.norm2 = _conv(outputs, outputs, padding=1), _norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.gelu(self.norm1(functional.max_pool2d(self._first(x), 2)))
        return functional.gelu(self.norm2(self._second(x)))

    def _first(self, x: Tensor) -> Tensor:
        """Pooling drops an odd side's last row or column, so that is not computed."""
        height, width = x.shape[2:]
        if self._suits_winograd(x):
            return winograd.conv3x3(x, self.conv1.weight, (height // 2 * 2, width // 2 * 2))
        return self.conv1(functional.pad(x, (1, 1 - width % 2, 1, 1 - height % 2)))

    def _second(self, x: Tensor) -> Tensor:
        """bfloat16 allows only tiles of two, which gain nothing on an odd side."""
        if self._suits_winograd(x) and x.dtype == torch.float32:
            return winograd.conv3x3(x, self.conv2.weight, (x.shape[2], x.shape[3]))
        return self.conv2(x)

    def _suits_winograd(self, x: Tensor) -> bool:
        return self.training and x.is_cpu and x.shape[1] >= 256 and x.shape[2] * x.shape[3] <= 64


class Airbench(nn.Module):
    def __init__(self, num_classes: int = 10, in_chans: int = 3) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.stem = nn.Conv2d(in_chans, WIDTHS[0], 2)
        self.stem.weight.requires_grad_(False)
        self.blocks = nn.Sequential(*map(Block, WIDTHS, WIDTHS[1:]))
        self.head = nn.Linear(WIDTHS[-1], num_classes, bias=False)
        self.head.weight.data /= self.head.weight.data.std()

    def forward(self, images: Tensor) -> Tensor:
        x = self.blocks(functional.gelu(self.stem(images)))
        return self.head(x.permute(0, 2, 3, 1).flatten(1, 2).max(dim=1).values / WIDTHS[-1])

    @torch.no_grad()
    def whiten(self, batches: Iterable[Tensor]) -> None:
        """Make the stem decorrelate the 2 × 2 patches of these normalised images."""
        moments, count = torch.zeros(()), 0
        for images in batches:
            patches = functional.unfold(images, 2).transpose(1, 2).flatten(0, 1).double()
            moments, count = moments + patches.T @ patches, count + len(patches)
        variances, directions = torch.linalg.eigh(moments / count)
        filters = (directions * (variances + WHITENING_EPS).rsqrt()).T
        self.stem.weight.copy_(torch.cat([filters, -filters]).view_as(self.stem.weight))


def _conv(inputs: int, outputs: int, padding: int) -> nn.Conv2d:
    """Its first filters start as the identity."""
    conv = nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False)
    nn.init.dirac_(conv.weight.data[:inputs])
    return conv


def _norm(channels: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(channels, eps=1e-12)
    norm.weight.requires_grad_(False)
    return norm


@register_model
def airbench94(pretrained: bool = False, **options: Any) -> nn.Module:
    return build_model_with_cfg(Airbench, "airbench94", pretrained, **options)
