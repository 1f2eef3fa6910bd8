"""EfficientNet with any expansion ratio, and with grouped instead of depthwise convolutions."""

from __future__ import annotations

import functools
from typing import Any

from timm.models._efficientnet_builder import decode_arch_def, round_channels
from timm.models.efficientnet import EfficientNet
from torch import nn

EFFICIENTNET_SCALES = {
    # Width, depth and dropout, from the paper.
    "efficientnet_b0": (1.0, 1.0, 0.2),
    "efficientnet_b1": (1.0, 1.1, 0.2),
    "efficientnet_b2": (1.1, 1.2, 0.3),
    "efficientnet_b3": (1.2, 1.4, 0.3),
    "efficientnet_b4": (1.4, 1.8, 0.4),
    "efficientnet_b5": (1.6, 2.2, 0.4),
    "efficientnet_b6": (1.8, 2.6, 0.5),
    "efficientnet_b7": (2.0, 3.1, 0.5),
}
# Repeats, kernel, stride and channels of B0's stages after the first.
STAGES = (
    (2, 3, 2, 24),
    (2, 5, 2, 40),
    (3, 3, 2, 80),
    (3, 5, 1, 112),
    (4, 5, 2, 192),
    (1, 3, 1, 320),
)


def scaled_efficientnet(name: str, group_dim: int, expand_ratio: int, **options: Any) -> nn.Module:
    width, depth, dropout = EFFICIENTNET_SCALES[name]
    stages = [["ds_r1_k3_s1_e1_c16_se0.25"]]
    stages += [[f"ir_r{r}_k{k}_s{s}_e{expand_ratio}_c{c}_se0.25"] for r, k, s, c in STAGES]
    channels = functools.partial(round_channels, multiplier=width)
    model = EfficientNet(
        decode_arch_def(stages, depth),
        num_features=channels(1280),
        round_chs_fn=channels,
        act_layer=nn.SiLU,
        **{"drop_rate": dropout, "drop_path_rate": 0.2, **options},
    )
    for block in model.modules():
        if group_dim > 1 and hasattr(block, "conv_dw"):
            block.conv_dw = _grouped(block.conv_dw, group_dim)
    return model


def _grouped(depthwise: Any, group_dim: int) -> nn.Conv2d:
    """Where `group_dim` does not divide the channels, the largest size below it that does."""
    channels = depthwise.in_channels
    size = max(n for n in range(1, group_dim + 1) if channels % n == 0)
    shape = depthwise.kernel_size, depthwise.stride, depthwise.padding
    conv = nn.Conv2d(channels, channels, *shape, groups=channels // size, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv
