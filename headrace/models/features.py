"""Embeddings: what a model's head sees."""

from __future__ import annotations

import contextlib

import torch
from torch import nn

from headrace.errors import SettingsError
from headrace.models.attention import UnfusedAttention
from headrace.models.classifier import Classifier
from headrace.models.factory import head_of


class Embedder(nn.Module):
    """Images to (images, features). A device's `classify` runs it in place of its classifier."""

    def __init__(self, classifier: Classifier, bfloat16: bool = False) -> None:
        """`bfloat16` is for a CPU. Other devices choose their own precision."""
        super().__init__()
        self.classifier, self._bfloat16 = classifier, bfloat16
        logit_layers(classifier.model)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        attention = UnfusedAttention() if self._bfloat16 else contextlib.nullcontext()
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bfloat16), attention:
            return self.with_outputs(images, tta=False)[1]

    def with_outputs(
        self, images: torch.Tensor, tta: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The classifier's outputs, and the features of the image as it is."""
        classifier = self.classifier
        seen: dict[nn.Module, torch.Tensor] = {}
        layers = logit_layers(classifier.model)
        hooks = [
            layer.register_forward_pre_hook(lambda layer, inputs: seen.update({layer: inputs[0]}))
            for layer in layers
        ]
        try:
            outputs = classifier(images) if tta else classifier.logits(classifier.prepare(images))
        finally:
            for hook in hooks:
                hook.remove()
        if any(layer not in seen or seen[layer].shape[0] != images.shape[0] for layer in layers):
            raise SettingsError(
                f"{type(classifier.model).__name__} does not give its last linear layer a row for "
                "each image, so its features cannot be found. Name a layer with get_classifier()."
            )
        return outputs, torch.cat([_pooled(layer, seen[layer]) for layer in layers], dim=1)


def logit_layers(model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    """The last layer of each head. A distilled ViT has two heads, and averages them."""
    kinds = (nn.Linear, nn.Conv2d)
    heads = [[m for m in head.modules() if isinstance(m, kinds)] for head in head_of(model)]
    if not heads or not all(heads):
        raise SettingsError(
            f"{type(model).__name__} has no linear layer that gives its logits, so its features "
            "cannot be found. End it with nn.Linear, or give it a get_classifier() method."
        )
    return [layers[-1] for layers in heads]


def head_weights(model: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """On the host, the weight and the bias that take an embedding to its logits."""
    layers = logit_layers(model)
    weights = [layer.weight.detach().cpu() for layer in layers]
    weight = torch.cat([each.reshape(*each.shape[:2], -1).sum(dim=2) for each in weights], dim=1)
    biases = (layer.bias.detach().cpu() for layer in layers if layer.bias is not None)
    return weight / len(layers), sum(biases, torch.zeros(len(weight))) / len(layers)


def _pooled(layer: nn.Module, features: torch.Tensor) -> torch.Tensor:
    """A head that runs at every position sees, in effect, their mean."""
    if features.ndim == 2:
        return features
    if isinstance(layer, nn.Conv2d):
        return features.mean((2, 3))
    return features.flatten(1, -2).mean(1)
