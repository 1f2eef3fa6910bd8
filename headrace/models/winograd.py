"""A 3 × 3 convolution of small, deep feature maps, as three matrix products.

This is Winograd's F(2 × 2, 3 × 3) (Lavin and Gray, arXiv 1509.09308), which takes 16
multiplications for four outputs in place of 36. cuDNN has its own, and a CPU's oneDNN has none.
"""

from __future__ import annotations

import torch
from torch import Tensor

INPUT = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)
FILTER = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
OUTPUT = (1, 0), (1, 1), (1, -1), (0, -1)
"""Each has a row for each of a tile's four products along one axis."""


def conv3x3(x: Tensor, weight: Tensor, size: tuple[int, int]) -> Tensor:
    """The top left `size` of the convolution with a padding of 1."""
    count, channels, height, width = x.shape
    into = _transform(INPUT, (height, width), size, padding=1)
    back = _transform(OUTPUT, size, size, padding=0).T
    taps = torch.tensor(FILTER)
    filters = torch.kron(taps, taps) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    # In two steps, so that the gradient is channels-last too. Batch norm is slow with any other.
    pixels = x.permute(0, 2, 3, 1).flatten().view(count, -1, channels).transpose(0, 1)
    tiles = into @ pixels.reshape(height * width, -1)
    products = tiles.view(16, -1, channels) @ filters.view(16, channels, -1)
    outputs = (back @ products.view(len(into), -1)).view(*size, count, -1)
    return outputs.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _transform(
    rows: tuple[tuple[int, ...], ...], sides: tuple[int, int], size: tuple[int, int], padding: int
) -> Tensor:
    """A row for each of the 16 products of each tile, and a column for each pixel."""
    axes = []
    for side, outputs in zip(sides, size):
        pixels = torch.eye(side + 4)[:, padding : padding + side]
        tiles = pixels.unfold(0, len(rows[0]), 2)[: (outputs + 1) // 2]
        axes.append(tiles @ torch.tensor(rows, dtype=torch.float32).T)
    return torch.einsum("ahi,bwj->ijabhw", *axes).reshape(-1, sides[0] * sides[1])
