"""A 3 × 3 convolution of small, deep feature maps, as three matrix products.

This is Winograd's F(m × m, 3 × 3) (Lavin and Gray, arXiv 1509.09308), which takes (m + 2)²
multiplications for a tile of m² outputs, in place of 9 m². cuDNN has its own, and a CPU's oneDNN
has none.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

POINTS = 0, 1, -1, 2, -2, 0.5, -0.5
"""Where the polynomials are evaluated, beside infinity. Each further one adds to the rounding."""


def conv3x3(x: Tensor, weight: Tensor, size: tuple[int, int]) -> Tensor:
    """The top left `size` of the convolution with a padding of 1."""
    count, channels, height, width = x.shape
    largest = len(POINTS) - 1 if x.dtype == torch.float32 else 2
    tile = math.ceil(max(size) / math.ceil(max(size) / largest))
    taps, points = _powers(tile, 3).float(), (tile + 2) ** 2
    into = _transform(_powers(tile, tile + 2).inverse().T, (height, width), size, padding=1)
    back = _transform(_powers(tile, tile), size, size, padding=0).T
    filters = torch.kron(taps, taps) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    # In two steps, so that the gradient is channels-last too. Batch norm is slow with any other.
    pixels = x.permute(0, 2, 3, 1).flatten().view(count, -1, channels).transpose(0, 1)
    tiles = into @ pixels.reshape(height * width, -1)
    products = tiles.view(points, -1, channels) @ filters.view(points, channels, -1)
    outputs = (back @ products.view(len(into), -1)).view(*size, count, -1)
    return outputs.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _powers(tile: int, count: int) -> Tensor:
    """Evaluates a polynomial of `count` coefficients at each of a tile's points."""
    rows = [[point**power for power in range(count)] for point in POINTS[: tile + 1]]
    return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64)


def _transform(rows: Tensor, sides: tuple[int, int], size: tuple[int, int], padding: int) -> Tensor:
    """`rows` along both axes: a row for each product of each tile, and a column for each pixel."""
    axes, tile = [], len(rows) - 2
    for side, outputs in zip(sides, size):
        pixels = torch.eye(side + tile + 2, dtype=rows.dtype)[:, padding : padding + side]
        axes.append(pixels.unfold(0, rows.shape[1], tile)[: math.ceil(outputs / tile)] @ rows.T)
    return torch.einsum("ahi,bwj->ijabhw", *axes).reshape(-1, sides[0] * sides[1]).float()
