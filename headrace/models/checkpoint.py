"""The checkpoint format, which docs/formats.md describes."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import headrace
from headrace.config.sections.model import ModelSpec
from headrace.config.sections.pixels import DECODING_SETTINGS
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.transforms.presets import describe_validation
from headrace.errors import HeadraceError
from headrace.files import user_path
from headrace.models.architecture import rebuild_architecture
from headrace.models.factory import create_model
from headrace.models.transformers_format import TransformersClassifier, with_current_names
from headrace.storage import is_url
from headrace.storage.mirror import Mirror

CHECKPOINT_VERSION = 2
"""Only those with `label_statistics` have it. Others are written as 1."""
WEIGHTS_ENDINGS = (".pt", ".pth", ".safetensors", ".ckpt", ".pth.tar")
SETTINGS_TYPES = re.compile(
    r"argparse\.Namespace$|types\.SimpleNamespace$|(pathlib|numpy|omegaconf|typing)\.|"
    r"collections\.defaultdict$|builtins\.(dict|list|int)$|.*\.InterpolationMode$"
)
"""What timm's and torchvision's scripts, and Lightning, save beside the weights."""


class CorruptCheckpoint(HeadraceError):
    pass


def preprocessing_of(spec: PreprocessingSpec, settings: Mapping[str, Any]) -> dict[str, Any]:
    """For readers that know nothing of our settings."""
    return {**describe_validation(spec), **{name: settings[name] for name in DECODING_SETTINGS}}


def make_checkpoint(
    weights: Mapping[str, torch.Tensor], config: Config, **rest: Any
) -> dict[str, Any]:
    return {
        "format_version": CHECKPOINT_VERSION if rest["label_statistics"] else 1,
        "headrace_version": headrace.__version__,
        "model": dict(weights),
        "settings": config.as_dict(),
        "preprocessing": preprocessing_of(config.spec(PreprocessingSpec), config.as_dict()),
        **rest,
    }


def locate(path: str | Path) -> Path:
    """A run's folder means its best checkpoint, or its last if none has been judged yet."""
    names = ("checkpoints/best.pt", "checkpoints/last.pt", "best.pt", "last.pt")
    if is_url(path):
        return _downloaded(str(path), names)
    path = user_path(path)
    for candidate in (path, *(path / name for name in names)):
        if candidate.is_file():
            return candidate
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise HeadraceError(f"{path} {problem}. Give a checkpoint file, or a run's folder.")


def _downloaded(url: str, names: Sequence[str]) -> Path:
    mirror = Mirror(url, "models")
    for name in [""] if mirror.url.endswith(WEIGHTS_ENDINGS) else names:
        mirror.download([name])
        if (mirror.path / name).is_file():
            return mirror.path / name
    raise HeadraceError(
        f"{mirror.url} holds no checkpoint. Give a checkpoint file, or a run's folder."
    )


def read_file(path: Path) -> Any:
    """Any file of tensors and plain values. Nothing else in it is unpickled."""
    try:
        path.open("rb").close()  # the readers below would hide the cause
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch writes these checksums, but never checks them
                    raise zipfile.BadZipFile
        return _load_tensors(path)
    except PermissionError as error:
        raise _no_permission(path) from error
    except Exception:
        raise CorruptCheckpoint(
            f"{path} is corrupt, or holds more than tensors and plain values. "
            "Use another checkpoint, or a plain state dict."
        ) from None


class _Skipped:
    """Stands in for a trainer's settings. It takes whatever the pickle gives, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _load_tensors(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: Any = [(_Skipped, name) for name in named if SETTINGS_TYPES.match(name)]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)


def _no_permission(path: Path) -> HeadraceError:
    return HeadraceError(f"There is no permission to read {path}. Change it, as with `chmod +r`.")


def is_ours(content: Any) -> bool:
    return isinstance(content, dict) and {"format_version", "model", "settings"} <= set(content)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    file = locate(path)
    content = read_file(file)
    if not is_ours(content):
        raise CorruptCheckpoint(
            f"{file} is not a Headrace checkpoint. For plain weights, give --model and --weights."
        )
    if content["format_version"] > CHECKPOINT_VERSION:
        raise HeadraceError(
            f"{file} has checkpoint format {content['format_version']}, and this Headrace reads "
            f"up to {CHECKPOINT_VERSION}. Upgrade Headrace."
        )
    return content


def restored_model(
    spec: ModelSpec, content: Mapping[str, Any], origin: object, module: nn.Module | None = None
) -> nn.Module:
    """`module` takes the weights, in place of the model that the checkpoint describes."""
    weights, architecture, model = content["model"], content.get("architecture", {}), module
    if model is None and architecture is not None and "pickle" not in architecture:
        model = create_model(spec, len(content["classes"]), architecture=architecture)
    elif model is None:
        model = rebuild_architecture(architecture, origin)
    if isinstance(model, TransformersClassifier):
        weights = with_current_names(model, weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise HeadraceError(
            f"{origin} no longer fits {spec.model}: {' '.join(str(error).split())[:300]} "
            "Use the model's code as it was when the checkpoint was made."
        ) from None
    return model
