"""Cutting a model into pipeline stages, one per IPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import nn

from headrace.backends.ipu import sdk
from headrace.config.sections.preprocessing import ImageSize, height_width
from headrace.errors import SettingsError, some_of
from headrace.models.module_paths import find_modules


def split_into_stages(model: nn.Module, names: Sequence[str], image_size: ImageSize) -> None:
    """Whatever runs before the first split is on IPU 0."""
    paths = [_only_place(model, name) for name in names]
    called = _in_calling_order(model, paths, image_size) if paths else []
    for name, path in zip(names, paths):
        if paths.count(path) > 1:
            raise SettingsError(f"pipeline_splits names '{name}' twice. Remove one of them.")
        if called.count(path) != 1:
            raise SettingsError(
                f"pipeline_splits names '{name}', which the model calls {called.count(path)} "
                "times. Name a module that it calls once, such as a block."
            )
    if called != paths:
        order = ", ".join(names[paths.index(path)] for path in called)
        raise SettingsError(f"pipeline_splits must follow the model's order. Give them as {order}.")
    for ipu, path in enumerate(paths, 1):
        sdk.load().BeginBlock(model.get_submodule(path), path, ipu_id=ipu)


def _only_place(model: nn.Module, name: str) -> str:
    paths = find_modules(model, name, "pipeline_splits")
    if len(paths) > 1:
        raise SettingsError(
            f"pipeline_splits has '{name}', which matches {some_of(paths)}. Name one module."
        )
    return paths[0]


def _in_calling_order(model: nn.Module, paths: Sequence[str], image_size: ImageSize) -> list[str]:
    """A stage begins when its module is called, which only running the model shows."""
    called: list[str] = []

    def note(path: str, *_: object) -> None:
        called.append(path)

    modes = [(module, module.training) for module in model.modules()]
    hooks = [
        model.get_submodule(path).register_forward_pre_hook(functools.partial(note, path))
        for path in set(paths)
    ]
    with torch.no_grad():
        model.eval()(torch.zeros(1, 3, *height_width(image_size)))
    for hook in hooks:
        hook.remove()
    for module, training in modes:
        module.training = training
    return called
