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
        "resnet18", "a timm model, a Transformers model or folder, or module:function"
    )
    fallback_model: Optional[str] = setting(
        None, "model to use when the Transformers model is unavailable", free=True
    )
    pretrained: bool = setting(False, "load pretrained weights from the Hugging Face Hub")
    weights: Optional[str] = setting(
        None, "load weights from a file, a checkpoint or a run folder", free=True
    )
    continue_from: Optional[str] = setting(
        None,
        "a run whose weights, classes and data are the start; data_path holds what is added",
        free=True,
    )
    earlier_data: Optional[str] = setting(
        None, "that run's data settings, as JSON; continue_from fills it in", verbatim=True
    )
    linear_probe: bool = setting(
        False, "first fit the head alone, as a linear model of the frozen backbone's features"
    )
    probe_amp: bool = setting(
        True,
        "compute the probe's features in bfloat16 on a CPU that has it, if they stay accurate",
        released=False,
    )
    feature_cache: bool = setting(
        True, "keep each image's features on disk, for probes, embed and suggest", free=True
    )
    freeze: Union[str, int] = setting(
        "none", "freeze the whole backbone, or its first N blocks", parse=_parse_freeze
    )
    norm_type: str = setting(
        "batch", "layer that replaces the model's batch norms", choices=("batch", "group", "none")
    )
    norm_num_groups: int = setting(32, "number of groups in each group norm", least=1)
    enable_fast_groupnorm: bool = setting(
        False, "strided group norm: faster on an IPU, but its weights are not interchangeable"
    )
    norm_eps: Optional[float] = setting(None, "norm epsilon (default: the model's)", above=0)
    batchnorm_momentum: float = setting(0.1, "batch norm momentum, as in PyTorch", above=0, most=1)
    frozen_batchnorm: bool = setting(
        False, "keep batch norm in eval mode, with the loaded running statistics"
    )
    efficientnet_group_dim: int = setting(1, "channels per group in EfficientNet's convs", least=1)
    efficientnet_expand_ratio: int = setting(6, "expansion ratio of EfficientNet's blocks", least=1)
    small_stem: bool = setting(False, "CIFAR-style ResNet stem, with no downsampling")
    blur_pool: bool = setting(False, "BlurPool: anti-alias max-pools and strided convolutions")
    dropout: Optional[float] = setting(
        None, "dropout before the classifier (default: the model's)", least=0, below=1
    )
    drop_path: Optional[float] = setting(
        None, "stochastic depth rate (default: the model's)", least=0, below=1
    )
    hidden_dropout: Optional[float] = setting(
        None, "dropout on a ViT's hidden states (default: the model's)", least=0, below=1
    )
    attention_dropout: Optional[float] = setting(
        None, "dropout on a ViT's attention weights (default: the model's)", least=0, below=1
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
    "blur_pool",
)
"""Those that a checkpoint's weights depend on."""
DROPOUTS = ("dropout", "drop_path", "hidden_dropout", "attention_dropout")
