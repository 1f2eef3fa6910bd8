"""Names for places in a model: our module paths, and those that Graphcore's recipes use."""

from __future__ import annotations

import re

from torch import nn

from headrace.errors import SettingsError, some_of, suggest

_BLOCK_CLASS = re.compile(
    "Block$|Bottle[nN]eck|Residual|DepthwiseSeparable|(Basic|ConvNext(V2)?|Swin(v2)?)Layer$"
)
_MOBILENET_PARTS = {"first_block": "conv_stem", "last_block": "blocks.-1", "output": "classifier"}


def blocks_of(model: nn.Module) -> list[str]:
    """The paths of the model's repeated units, such as residual or transformer blocks."""
    modules = dict(model.named_modules())
    containers = (nn.Sequential, nn.ModuleList)
    members = [
        path
        for path, module in modules.items()
        if path
        and isinstance(modules[path.rpartition(".")[0]], containers)
        and not isinstance(module, containers)
        and next(module.parameters(), None) is not None
    ]
    named = [path for path in members if _BLOCK_CLASS.search(type(modules[path]).__name__)]
    paths = named or members
    return [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]


def find_modules(model: nn.Module, name: str, setting: str) -> list[str]:
    """The dotted paths of the modules that `name` stands for, in the model's order.

    A name is a path with slashes or dots, a regular expression over such paths, `add_N` for the
    block that ends in the traced graph's N-th residual sum, or a path in Graphcore's MobileNetV3.
    """
    modules = dict(model.named_modules())
    del modules[""]
    blocks = blocks_of(model)
    residual = [path for path in blocks if getattr(modules[path], "has_skip", True)]
    spellings = [(path.replace(".", "/"), path) for path in modules]
    spellings += [("avgpool", "global_pool")] if "global_pool" in modules else []
    for i, path in enumerate(residual):
        spellings += [(f"add_{i}", path), (f"add/{i}", path)] if i else [("add", path)]

    plain = re.sub(r"downsample_(\d)", r"downsample/\1", name.replace(".", "/")).strip("/")
    found = [path for spelling, path in spellings if spelling == plain]
    if not found and hasattr(model, "conv_head"):
        found = _in_mobilenet(model, plain, blocks)
    if not found and re.search(r"[*+?\[(|\\]", name):
        try:
            found = [path for spelling, path in spellings if re.fullmatch(name, spelling)]
        except re.error:
            found = []
    if not found:
        known = [spelling for spelling, _ in spellings]
        examples = some_of(path.replace(".", "/") for path in blocks or list(modules))
        hint = suggest(plain, known) or f" It has {examples}."
        raise SettingsError(f"{setting} names '{name}', which is not in the model.{hint}")
    return [path for path in modules if path in found]


def _in_mobilenet(model: nn.Module, name: str, blocks: list[str]) -> list[str]:
    """Graphcore numbers MobileNetV3's blocks straight through, where timm groups them by stage."""
    first, *rest = name.split("/")
    if first == "mb_block":
        number = int(rest[0]) if rest and rest[0].isdecimal() else 0
        return blocks[number : number + 1]
    last_stage = str(len(list(model.get_submodule("blocks").children())) - 1)
    return [_MOBILENET_PARTS[first].replace("-1", last_stage)] if first in _MOBILENET_PARTS else []


def freeze_before(model: nn.Module, name: str) -> list[nn.Module]:
    """Stop training whatever comes before a place. Returns the modules to keep in eval mode."""
    first = find_modules(model, name, "fine_tune_first_trainable_layer")[0]
    frozen = []
    for path, module in model.named_modules():
        if path == first:
            break
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
        if path and not first.startswith(f"{path}."):
            frozen.append(module)
    return frozen
