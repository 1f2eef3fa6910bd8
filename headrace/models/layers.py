"""How far each parameter is from the input, for layer-wise learning rate decay and freezing."""

from __future__ import annotations

from torch import nn

from headrace.errors import SettingsError
from headrace.models.factory import head_of
from headrace.models.module_paths import blocks_of


def parameter_depths(model: nn.Module) -> dict[str, int]:
    """By parameter name: 0 in the stem, i in the i-th block, and one more after the last block.

    What lies between two blocks, such as a downsampling, belongs to the second.
    """
    head, blocks = head_parameters(model), _body_blocks(model)
    depths, passed = {}, 0
    for name, parameter in model.named_parameters():
        inside = next((i for i, block in enumerate(blocks, 1) if name.startswith(f"{block}.")), 0)
        passed = max(passed, inside)
        outside = passed + 1 if passed else 0
        depths[name] = len(blocks) + 1 if id(parameter) in head else inside or outside
    return depths


def freeze(model: nn.Module, extent: str | int) -> list[nn.Module]:
    """Stop training `none` of the model, its `backbone`, or its stem and that many blocks.

    Returns the modules to keep in eval mode.
    """
    if extent in ("none", 0):
        return []
    head, depths, count = head_parameters(model), parameter_depths(model), len(_body_blocks(model))
    if extent != "backbone" and int(extent) > count:
        raise SettingsError(
            f"freeze is {extent}, but the model has {count} blocks. Lower it, or give backbone."
        )
    for name, parameter in model.named_parameters():
        if id(parameter) not in head and (extent == "backbone" or depths[name] <= int(extent)):
            parameter.requires_grad_(False)
    return [
        module
        for module in model.modules()
        if {parameter.requires_grad for parameter in module.parameters()} == {False}
    ]


def head_parameters(model: nn.Module) -> set[int]:
    return {id(parameter) for layer in head_of(model) for parameter in layer.parameters()}


def stem_parameters(model: nn.Module) -> set[int]:
    depths = parameter_depths(model)
    return {id(parameter) for name, parameter in model.named_parameters() if not depths[name]}


def body_matrices(model: nn.Module) -> set[int]:
    """The weights of linear layers and convolutions, but for the head's. No embedding is one."""
    layers = (layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Conv2d)))
    return {id(layer.weight) for layer in layers} - head_parameters(model)


def _body_blocks(model: nn.Module) -> list[str]:
    """A model with no repeated units counts each of its layers as one."""
    head = head_parameters(model)

    def in_body(path: str) -> bool:
        return bool({id(each) for each in model.get_submodule(path).parameters()} - head)

    blocks = list(filter(in_body, blocks_of(model)))
    return blocks or [path for path, _ in model.named_children() if in_body(path)]
