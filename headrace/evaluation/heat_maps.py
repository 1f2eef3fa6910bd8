"""Which parts of an image drove a prediction, in a CNN or a ViT.

Each block's map is its output times the gradient there, where that is positive, as in LayerCAM.
The maps are averaged, because a ViT's last blocks have spread what they know over every patch.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from headrace.datasets.transforms.presets import shaping_of
from headrace.errors import HeadraceError
from headrace.evaluation.trained import Trained
from headrace.models.classifier import Classifier
from headrace.models.module_paths import blocks_of

MOST_PREFIX_TOKENS = 8
LARGEST_STRIDE = 64
SPREAD = 0.6
"""Of each cell's Gaussian, in cells. A mark that lies across two then peaks between them."""


class NoHeatMap(HeadraceError):
    pass


class HeatMap(NamedTuple):
    image: Image.Image
    """As the model saw it."""
    heat: np.ndarray
    """From 0 to 1, for each of that image's pixels."""
    label: int

    def overlay(self) -> Image.Image:
        from matplotlib import colormaps

        colours = Image.fromarray(colormaps["inferno"](self.heat, bytes=True)[..., :3])
        return Image.blend(self.image.convert("L").convert("RGB"), colours, 0.55)


def explain(trained: Trained, image: Image.Image, label: int | None = None) -> HeatMap:
    """For class number `label`, or else for the likeliest."""
    classifier = trained.classifier
    if not isinstance(classifier, Classifier):
        raise NoHeatMap("Heat maps need a model's layers. Give a checkpoint, and not an export.")
    seen = shaping_of(trained.preprocessing)(image)
    pixels = torch.from_numpy(np.array(seen)).permute(2, 0, 1)[None]
    size = seen.height, seen.width
    with torch.enable_grad():
        logits, outputs = _traced(classifier, pixels)
        label = int(logits.argmax()) if label is None else label
        margin = trained.task.explained(logits, label)
        gradients = torch.autograd.grad(margin, outputs, allow_unused=True) if outputs else ()
    maps = []
    for output, gradient in zip(outputs, gradients):
        grid = None if gradient is None else _as_grid((output.detach() * gradient)[0].relu(), size)
        if grid is not None and grid.sum() > 0:
            down, across = map(_spreading, grid.shape, size)
            smooth = down @ grid.float().cpu() @ across.T
            maps.append(smooth / smooth.sum())
    if not maps:
        raise NoHeatMap(f"No layer of {trained.config.model} has a grid over the image.")
    heat = torch.stack(maps).mean(dim=0)
    heat -= heat.min()
    return HeatMap(seen, (heat / heat.max().clamp_min(1e-30)).numpy(), label)


def _spreading(cells: int, pixels: int) -> torch.Tensor:
    """The weight of each cell at each pixel, along one side."""
    gaps = (torch.arange(pixels)[:, None] + 0.5) * cells / pixels - (torch.arange(cells) + 0.5)
    return torch.exp(-((gaps / SPREAD) ** 2) / 2)


def _traced(
    classifier: Classifier, pixels: torch.Tensor
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    model, outputs = classifier.model, []

    def keep(module: Any, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, torch.Tensor) and output.requires_grad and output.ndim > 2:
            outputs.append(output)

    blocks = [model.get_submodule(path) for path in blocks_of(model)] or list(model.children())
    hooks = [block.register_forward_hook(keep) for block in blocks]
    try:
        classifier.to(next(model.parameters()).device)
        prepared = classifier.prepare(pixels.to(classifier.mean.device))
        return classifier.logits(prepared.requires_grad_())[0], outputs
    finally:
        for hook in hooks:
            hook.remove()


def _as_grid(values: torch.Tensor, size: tuple[int, int]) -> torch.Tensor | None:
    """One image's activations, summed over the channels, if they lie on a grid over it."""
    grids = [
        (rounded(size[0] / stride), rounded(size[1] / stride))
        for stride in range(1, LARGEST_STRIDE + 1)
        for rounded in (math.floor, math.ceil)
    ]
    if values.ndim == 3:
        channels_last = values.shape[:2] in grids and values.shape[1:] not in grids
        return values.sum(dim=2 if channels_last else 0)
    spare = {len(values) - h * w: (h, w) for h, w in reversed(grids) if h * w > 1}
    prefix = min((n for n in spare if 0 <= n <= MOST_PREFIX_TOKENS), default=None)
    return None if prefix is None else values[prefix:].sum(dim=1).reshape(spare[prefix])
