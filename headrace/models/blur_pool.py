"""BlurPool (Zhang, arXiv 1904.11486): a low-pass filter before each downsampling."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

FEWEST_CHANNELS = 16
"""Blurring before the first convolution would only lose the image's detail."""


class BlurConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_blurred(input, self.get_buffer("blur"), 1))


class BlurMaxPool2d(nn.MaxPool2d):
    def forward(self, input: Tensor) -> Tensor:
        dense = functional.max_pool2d(input, self.kernel_size, 1, self.padding, self.dilation)
        return _blurred(dense, self.get_buffer("blur"), self.stride)


def add_blur_pool(model: nn.Module) -> bool:
    """Returns whether any layer changed. The state dict stays as it is."""
    taps, changed = torch.tensor([1.0, 2.0, 1.0]) / 4, False
    for layer in model.modules():
        if type(layer) is nn.MaxPool2d:
            layer.__class__ = BlurMaxPool2d
        elif type(layer) is nn.Conv2d and max(layer.stride) > 1:
            if layer.in_channels < FEWEST_CHANNELS:
                continue
            layer.__class__ = BlurConv2d
        else:
            continue
        layer.register_buffer("blur", taps[:, None] * taps, persistent=False)
        changed = True
    return changed


def _blurred(x: Tensor, kernel: Tensor, stride: int | tuple[int, ...]) -> Tensor:
    channels = x.shape[1]
    return functional.conv2d(x, kernel.repeat(channels, 1, 1, 1), None, stride, 1, groups=channels)
