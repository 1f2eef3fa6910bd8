"""A classifier from class names alone: an image encoder under a head of embedded prompts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace.config.model_names import ZERO_SHOT_MODEL
from headrace.errors import SettingsError
from headrace.models import transformers_format
from headrace.models.labels import are_synsets, readable_names
from headrace.models.transformers_format import TransformersClassifier

PROMPT = "a photo of a {}."
PROMPTS_AT_ONCE = 64


class ZeroShot(nn.Module):
    """Its logits are the published model's `logits_per_image`, without the text encoder."""

    def __init__(self, published: Any, texts: torch.Tensor) -> None:
        super().__init__()
        self.num_classes = len(texts)
        encoder: Any = TransformersClassifier(published.vision_model, 1)
        encoder.head = getattr(published, "visual_projection", nn.Identity())
        self.encoder: nn.Module = encoder
        self.head = nn.Linear(texts.shape[1], len(texts))
        with torch.no_grad():
            self.head.weight.copy_(published.logit_scale.exp() * texts)
            self.head.bias.fill_(float(getattr(published, "logit_bias", 0.0)))

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(functional.normalize(self.encoder(images)))


@torch.no_grad()
def zero_shot_model(name: str, classes: Sequence[str]) -> ZeroShot:
    published, tokenizer = transformers_format.with_tokenizer(name)
    if not all(hasattr(published, part) for part in ("vision_model", "text_model", "logit_scale")):
        raise not_zero_shot(name)
    prompts = list(map(PROMPT.format, _in_words(classes)))
    # SigLIP reads its last position, so it must be padded as it was in training.
    length = published.config.text_config.max_position_embeddings
    padding = {"padding": "max_length", "max_length": length, "truncation": True}
    parts = []
    for start in range(0, len(prompts), PROMPTS_AT_ONCE):
        tokens = tokenizer(prompts[start : start + PROMPTS_AT_ONCE], return_tensors="pt", **padding)
        found = published.get_text_features(**tokens)
        parts.append(getattr(found, "pooler_output", found))  # Transformers 4 gives a tensor
    with torch.random.fork_rng(devices=[]):
        return ZeroShot(published, functional.normalize(torch.cat(parts)))


def not_zero_shot(name: str) -> SettingsError:
    return SettingsError(
        f"classes is for a model that reads text as well as images, and {name} is not one. Give "
        f"a SigLIP or CLIP model, such as {ZERO_SHOT_MODEL}, or leave classes out."
    )


def _in_words(classes: Sequence[str]) -> list[str]:
    """Folders' names as they would stand in a caption."""
    if are_synsets(classes):
        classes = [name.rpartition(" (")[0] or name for name in readable_names(classes)]
    return [re.sub(r"[_\s]+", " ", name).strip().lower() for name in classes]
