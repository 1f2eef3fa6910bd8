"""What a model's name says without building it."""

from __future__ import annotations

import re
from pathlib import Path

ZERO_SHOT_MODEL = "google/siglip-base-patch16-224"
SHORT_NAMES = {
    "resnext50": "resnext50_32x4d",
    "resnext101": "resnext101_32x8d",
    "mobilenet": "mobilenetv2_100",
    "mobilenet_v2": "mobilenetv2_100",
    "mobilenet_v3_small": "mobilenetv3_small_100",
    "mobilenet_v3_large": "mobilenetv3_large_100",
    "vit": "vit_base_patch16_224",
    "vit_b16": "vit_base_patch16_224",
}
EFFICIENTNET_SIZES = (224, 240, 260, 300, 380, 456, 528, 600)
HUB_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")


def is_user_model(name: str) -> bool:
    """Whether the name has the form module:function."""
    return ":" in name and not name.startswith(HUB_PREFIXES)


def is_transformers_model(name: str) -> bool:
    """Whether it names a publisher's model on the hub, or a folder, in the Transformers format."""
    if ":" in name or name.startswith("timm/"):
        return False
    return "/" in name or Path(name, "preprocessor_config.json").is_file()


def model_file(name: str) -> Path | None:
    """The file of a name such as models/net.py:build."""
    place = name.rpartition(":")[0]
    return Path(place) if is_user_model(name) and place.endswith(".py") else None


def timm_name(name: str) -> str:
    if ":" in name or is_transformers_model(name):
        return name
    architecture, dot, tag = re.sub("^timm/", "", name).partition(".")
    architecture = architecture.lower().replace("-", "_")
    return SHORT_NAMES.get(architecture, architecture) + dot + tag


def natural_size(name: str) -> int:
    """The input size that the architecture was designed for."""
    architecture = timm_name(name).partition(".")[0]
    scaled = re.fullmatch(r"(?:tf_)?efficientnet_b([0-7])", architecture)
    stated = re.search(r"_(192|224|240|256|336|384|448|512)$", architecture)
    return EFFICIENTNET_SIZES[int(scaled[1])] if scaled else int(stated[1]) if stated else 224
