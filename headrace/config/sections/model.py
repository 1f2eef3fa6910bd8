"""The model's architecture, and the weights that it starts from."""

from dataclasses import dataclass
from typing import Any, Optional, Union

from headrace.config.sections.preprocessing import ImageSize
from headrace.config.sections.setting import setting
from headrace.errors import SettingsError


def _parse_freeze(given: Any) -> Union[str, int]:
    text = str(given).strip().lower()
    if text in ("none", "null", "false", "no", "off", "0", ""):
        return "none"
    if text != "backbone" and not text.isdecimal():
        raise SettingsError(f"freeze must be none, backbone or a number of blocks, not '{given}'.")
    return text if text == "backbone" else int(text)


@dataclass(frozen=True)
class ModelSettings:
    model: str = setting(
        "resnet18", "a timm name, a Transformers name or folder, or module:function"
    )
    fallback_model: Optional[str] = setting(
        None, "the model to use where a Transformers one cannot be", free=True
    )
    pretrained: bool = setting(False, "start from the model hub's weights")
    weights: Optional[str] = setting(
        None, "start from a weights file, a checkpoint or a run's folder", free=True
    )
    linear_probe: bool = setting(
        False, "first fit the head alone, by logistic regression on the frozen model's features"
    )
    freeze: Union[str, int] = setting(
        "none",
        "what is not trained: none, backbone, or so many blocks from the input",
        parse=_parse_freeze,
    )
    norm_type: str = setting(
        "batch", "what stands where the model has batch norm", choices=("batch", "group", "none")
    )
    norm_num_groups: int = setting(32, "groups of a group norm", least=1)
    enable_fast_groupnorm: bool = setting(
        False, "group its channels by stride, which is faster on an IPU and needs other weights"
    )
    norm_eps: Optional[float] = setting(None, "the norms' epsilon; unset, the model's own", above=0)
    batchnorm_momentum: float = setting(0.1, "weight of the newest statistics", above=0, most=1)
    frozen_batchnorm: bool = setting(
        False, "normalise with the starting weights' statistics, and leave them as they are"
    )
    efficientnet_group_dim: int = setting(1, "channels per convolution group", least=1)
    efficientnet_expand_ratio: int = setting(6, "expansion inside each block", least=1)
    small_stem: bool = setting(False, "keep a ResNet from shrinking small images at its start")
    dropout: Optional[float] = setting(
        None, "dropout before the classifier; unset, the model's own", least=0, below=1
    )
    drop_path: Optional[float] = setting(
        None, "stochastic depth of the last block, likewise", least=0, below=1
    )
    hidden_dropout: Optional[float] = setting(
        None, "dropout after a ViT's embeddings, attention and MLPs, likewise", least=0, below=1
    )
    attention_dropout: Optional[float] = setting(
        None, "dropout on a ViT's attention weights, likewise", least=0, below=1
    )


@dataclass(frozen=True)
class ModelSpec(ModelSettings):
    """With the sizes that the model must take, and the seed of its fresh weights."""

    image_size: Optional[ImageSize] = None
    train_image_size: Optional[ImageSize] = None
    initial_image_size: Optional[int] = None
    half_res_training: bool = False
    seed: int = 0


ARCHITECTURE_SETTINGS = (
    "model",
    "norm_type",
    "norm_num_groups",
    "enable_fast_groupnorm",
    "norm_eps",
    "efficientnet_group_dim",
    "efficientnet_expand_ratio",
    "small_stem",
)
"""Those that a checkpoint's weights depend on."""
DROPOUTS = ("dropout", "drop_path", "hidden_dropout", "attention_dropout")
