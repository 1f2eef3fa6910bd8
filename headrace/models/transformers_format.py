"""Backbones in the Transformers format, from the model hub or a folder, under a linear head."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from PIL import Image
from torch import nn

from headrace.config.sections.model import ModelSpec
from headrace.config.sections.preprocessing import ImageSize, height_width
from headrace.errors import HeadraceError, SettingsError, first_line, some_of
from headrace.extras import import_extra

_DROPOUTS = {
    "drop_path": ("drop_path_rate",),
    "hidden_dropout": ("hidden_dropout_prob",),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
}
"""What Transformers' configs call our settings."""


class TransformersClassifier(nn.Module):
    """A ViT's head takes the class token and the mean patch token; others, the pooled output."""

    def __init__(self, backbone: Any, num_classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.backbone, self.num_classes = backbone, num_classes
        self.prefix_tokens = _prefix_tokens(backbone)
        """How many tokens come before the patches."""
        self._takes = set(inspect.signature(backbone.forward).parameters)
        self._mask_ratio = getattr(backbone.config, "mask_ratio", 0.0)
        """0, unless a checkpoint's architecture says otherwise. Only training ever masks."""
        _drop_unused(backbone, pooler=bool(self.prefix_tokens))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(self._width(), num_classes)
        self.train()

    @property
    def architecture(self) -> str:
        """JSON that builds the backbone again with no model hub."""
        return self.backbone.config.to_json_string(use_diff=False)

    def get_classifier(self) -> nn.Module:
        return self.head

    def features(self, images: torch.Tensor) -> torch.Tensor:
        output = self.backbone(**self._inputs(images))
        hidden = output.last_hidden_state
        if self.prefix_tokens:
            return torch.cat([hidden[:, 0], hidden[:, self.prefix_tokens :].mean(1)], dim=1)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        return hidden.mean((2, 3) if hidden.ndim == 4 else 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.dropout(self.features(images)))

    def _inputs(self, images: torch.Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = {"pixel_values": images}
        if "interpolate_pos_encoding" in self._takes:
            inputs["interpolate_pos_encoding"] = True
        config, count = self.backbone.config, images.shape[0]
        is_mae = "noise" in self._takes and self.prefix_tokens
        if not (is_mae or "spatial_shapes" in self._takes):
            return inputs
        side = config.patch_size
        rows, columns = images.shape[2] // side, images.shape[3] // side
        places = torch.arange(rows * columns, device=images.device).expand(count, -1)
        if is_mae:  # it sorts the patches by their noise, even if it keeps them all
            config.mask_ratio = self._mask_ratio if self.training else 0.0
            return inputs if config.mask_ratio else {**inputs, "noise": places.float()}
        # NaFlex takes a sequence of patches.
        grid = images[..., : rows * side, : columns * side].reshape(
            -1, 3, rows, side, columns, side
        )
        mask = "pixel_attention_mask" if "pixel_attention_mask" in self._takes else "attention_mask"
        return {
            "pixel_values": grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2),
            "spatial_shapes": torch.tensor([rows, columns]).expand(count, -1),
            mask: torch.ones_like(places),
        }

    def _width(self) -> int:
        if self.prefix_tokens:
            return 2 * self.backbone.config.hidden_size
        with torch.no_grad():
            return self.eval().features(_example(self.backbone.config)).shape[1]


def build(
    spec: ModelSpec, num_classes: int, from_hub: bool, architecture: str | None = None
) -> TransformersClassifier:
    library = _library(spec.model)
    config = _config(spec.model, architecture)
    _set_dropouts(getattr(config, "vision_config", config), spec)
    if hasattr(config, "mask_ratio") and not architecture:
        config.mask_ratio = 0.0
    with _quiet(library), _taking_images(spec.model):
        if from_hub:
            whole, missing = _download(library.AutoModel, spec.model, config)
        else:
            whole, missing = library.AutoModel.from_config(config, dtype=torch.float32), []
    if spec.pretrained:  # loading unfreezes fixed positions, and a resumed run must agree
        whole.requires_grad_(True)
    backbone = getattr(whole, "vision_model", whole)
    if "pixel_values" not in inspect.signature(backbone.forward).parameters:
        raise SettingsError(f"{spec.model} does not take images. Choose a vision model.")
    with _taking_images(spec.model):
        model = TransformersClassifier(backbone, num_classes, spec.dropout or 0.0)
        if not architecture:
            _try_out(model, spec.image_size)
    absent = [key for key in missing if key in whole.state_dict()]
    if absent:
        raise HeadraceError(f"The weights of {spec.model} lack {some_of(absent, 3)}.")
    return model


def _try_out(model: TransformersClassifier, size: ImageSize | None) -> None:
    """Some backbones join a batch into one sequence, or drop patches at random."""
    with torch.no_grad():
        twins = model.eval().features(_example(model.backbone.config, size).repeat(2, 1, 1, 1))
    if len(twins) != 2 or not torch.allclose(twins[0], twins[1], rtol=1e-2, atol=1e-3):
        raise ValueError("two copies of an image do not each get the same features")
    model.train()


@contextlib.contextmanager
def _taking_images(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise SettingsError(
            f"{name} does not work on a plain batch of images: {first_line(error)}. Choose another "
            "model or image_size, or give a module that feeds it as --model file.py:function."
        ) from error


def with_current_names(
    model: TransformersClassifier, weights: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Transformers renames parameters between its releases, and converts names as it loads."""
    start = "backbone."
    stored = {key[len(start) :]: value for key, value in weights.items() if key.startswith(start)}
    backbone = model.backbone
    if stored.keys() == backbone.state_dict().keys():
        return dict(weights)
    with _quiet(_library("This checkpoint")):
        converted, report = type(backbone).from_pretrained(
            None,
            config=backbone.config,
            state_dict=stored,
            output_loading_info=True,
            dtype=torch.float32,
        )
    found = {k: v for k, v in converted.state_dict().items() if k not in report["missing_keys"]}
    rest = {key: value for key, value in weights.items() if not key.startswith(start)}
    return {**{start + key: value for key, value in found.items()}, **rest}


def load_published_head(model: TransformersClassifier, name: str) -> bool:
    """Returns whether the model now gives the logits that the published classifier gives."""
    library = _library(name)
    with _quiet(library):
        published = _download(library.AutoModelForImageClassification, name)[0].eval()
    layer = [module for module in published.modules() if isinstance(module, nn.Linear)][-1]
    unused = model.head.in_features - layer.in_features  # a ViT's may see the class token alone
    images = _example(model.backbone.config)
    with torch.no_grad():
        head = {"weight": nn.functional.pad(layer.weight, (0, unused)), "bias": layer.bias}
        ours = nn.functional.linear(model.eval().features(images), head["weight"], head["bias"])
        agrees = torch.allclose(ours, published(pixel_values=images).logits, atol=1e-3)
    if agrees:
        model.head.load_state_dict(head)
    model.train()
    return agrees


def with_tokenizer(name: str) -> tuple[Any, Any]:
    """The whole published model, and its tokenizer if it reads text."""
    library, config = _library(name), _config(name, None)
    with _quiet(library):
        whole, missing = _download(library.AutoModel, name, config)
        if not hasattr(config, "text_config"):
            return whole, None
        if missing:
            raise HeadraceError(f"The weights of {name} lack {some_of(missing, 3)}.")
        if config.model_type == "siglip":
            for module in ("sentencepiece", "google.protobuf"):
                import_extra(module, "transformers", f"The tokenizer of {name}")
        with _fetching(name):
            return whole.eval(), library.AutoTokenizer.from_pretrained(name)


def published_labels(name: str) -> list[str]:
    config = _published_config(name)
    if not any("ForImageClassification" in kind for kind in config.architectures or ()):
        return []
    return [config.id2label[label] for label in sorted(config.id2label)]


@functools.lru_cache(maxsize=None)
def published_preprocessing(name: str) -> dict[str, Any]:
    """Our settings for what the model's image processor does."""
    library = _library(name)
    _published_config(name)  # its error says more about a wrong name
    with _quiet(library), _fetching(name):
        processor = library.AutoImageProcessor.from_pretrained(name).to_dict()
    size, crop = processor.get("size") or {}, processor.get("crop_size") or {}
    resized = size.get("shortest_edge") or size.get("height") or 224
    if processor.get("max_num_patches") and not size:
        resized = math.isqrt(processor["max_num_patches"]) * processor["patch_size"]
    side, ratio = resized, processor.get("crop_pct") or 1.0
    crops = bool(processor.get("do_center_crop") and crop)
    if crops:
        side, ratio = crop["height"], crop["height"] / resized
    # ConvNeXt's processor, which ResNets use too, stops cropping at 384 pixels.
    warps = "crop_pct" in processor and side >= 384
    normalizes = processor.get("do_normalize", True)
    bilinear = processor.get("resample") == Image.Resampling.BILINEAR
    return {
        "image_size": side,
        "resize_mode": "squash" if warps or not (crops or size.get("shortest_edge")) else "crop",
        "interpolation": "bilinear" if bilinear else "bicubic",
        "crop_ratio": 1.0 if warps else min(ratio, 1.0),
        "mean": tuple(processor["image_mean"]) if normalizes else (0.0,) * 3,
        "std": tuple(processor["image_std"]) if normalizes else (1.0,) * 3,
    }


def patch_size(name: str, architecture: str | None = None) -> int | None:
    """None for a model that does not cut images into patches for attention."""
    config = _config(name, architecture)
    config = getattr(config, "vision_config", config)
    attends = hasattr(config, "num_attention_heads")
    return getattr(config, "patch_size", None) if attends else None


def _config(name: str, architecture: str | None) -> Any:
    if architecture:
        return _library(name).AutoConfig.for_model(**json.loads(architecture))
    return copy.deepcopy(_published_config(name))


def _library(name: str) -> Any:
    return import_extra("transformers", "transformers", name)


@functools.lru_cache(maxsize=None)
def _published_config(name: str) -> Any:
    library = _library(name)
    with _quiet(library), _fetching(name):
        return library.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _download(kind: Any, name: str, config: Any = None) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack."""
    with _fetching(name):
        model, report = kind.from_pretrained(
            name, config=config, output_loading_info=True, dtype=torch.float32
        )
    return model, sorted(report["missing_keys"])


@contextlib.contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise HeadraceError(
            f"Cannot load the Transformers model {name}: {first_line(error)}. Check the name and "
            "the connection to huggingface.co, or give --model a folder with its config.json, "
            "preprocessor_config.json and weights."
        ) from None


@contextlib.contextmanager
def _quiet(library: Any) -> Iterator[None]:
    """Its progress bars, and its tables of the published head's unused weights."""
    logging = library.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _set_dropouts(config: Any, spec: ModelSpec) -> None:
    for setting, keys in _DROPOUTS.items():
        rate = getattr(spec, setting)
        key = next((key for key in keys if hasattr(config, key)), None)
        if rate and not key:
            raise SettingsError(f"{spec.model} has no {setting}. Remove that setting.")
        if rate is not None and key:
            setattr(config, key, rate)


def _prefix_tokens(backbone: Any) -> int:
    names = ("cls_token", "distillation_token", "register_tokens")
    tokens = [getattr(getattr(backbone, "embeddings", None), name, None) for name in names]
    return sum(token.shape[1] for token in tokens if token is not None)


def _drop_unused(backbone: Any, pooler: bool) -> None:
    """A parameter that never gets a gradient would stall DDP's gradient sync."""
    if pooler and hasattr(backbone, "pooler"):
        backbone.pooler = None
    if hasattr(getattr(backbone, "embeddings", None), "mask_token"):
        backbone.embeddings.mask_token = None


def _example(config: Any, size: ImageSize | None = None) -> torch.Tensor:
    shape = height_width(size or getattr(config, "image_size", 64))
    return torch.randn(1, 3, *shape, generator=torch.Generator().manual_seed(0))
