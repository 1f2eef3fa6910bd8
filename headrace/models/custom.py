"""A user's own model, named as module:function or file.py:function."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from headrace.config.model_names import model_file
from headrace.config.sections.preprocessing import ImageSize, height_width
from headrace.errors import SettingsError, first_line, suggest

log = logging.getLogger(__name__)

_folders: dict[str, str] = {}
"""Where each model file was last imported from, by its module's name."""


def find_builder(name: str) -> Callable[..., object]:
    place, _, function = name.rpartition(":")
    module = _import(name)
    build = getattr(module, function, None)
    if not callable(build):
        raise SettingsError(
            f"{place} has no function '{function}'.{suggest(function, dir(module))}"
        )
    return build


def build_custom(name: str, num_classes: int, image_size: ImageSize) -> nn.Module:
    build = find_builder(name)
    parameters = inspect.signature(build).parameters.values()
    by_name = any(p.name == "num_classes" or p.kind == p.VAR_KEYWORD for p in parameters)
    try:
        positional = [num_classes][: len(parameters)]
        model = build(num_classes=num_classes) if by_name else build(*positional)
        if isinstance(model, nn.Module):
            _fill_lazy_layers(model, image_size)
    except Exception as error:
        raise SettingsError(
            f"Cannot build {name}: {_describe(error)}. It is called with num_classes alone."
        ) from error
    if not isinstance(model, nn.Module):
        raise SettingsError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    vars(model).setdefault("num_classes", num_classes)  # as on timm's models; it marks the head
    return model


def _import(name: str) -> ModuleType:
    """By its plain name, so that worker processes can unpickle its classes."""
    place, named = name.rpartition(":")[0], model_file(name)
    file = _located(named) if named else None
    try:
        if file:
            return _import_file(file)
        _add_to_sys_path(os.getcwd())
        return importlib.import_module(place)
    except Exception as error:
        fix = "Fix or rename the file" if file else "Run from its folder, or set PYTHONPATH"
        raise SettingsError(
            f"Cannot import {place} for the model {name}: {_describe(error)}. {fix}."
        ) from error


def _located(file: Path) -> Path:
    if file.exists():
        return file
    if not Path(file.name).exists():
        raise SettingsError(
            f"Cannot import {file}, which does not exist. Check the path, or run from the folder "
            f"that now holds {file.name}."
        )
    log.warning(f"{file} does not exist, so ./{file.name} is used instead.")
    return Path(file.name)


def _import_file(file: Path) -> ModuleType:
    folder = str(file.absolute().parent)
    earlier = _folders.get(file.stem, folder)
    if earlier != folder:  # another model's file had this name
        sys.modules.pop(file.stem, None)
        if earlier in sys.path:
            sys.path.insert(sys.path.index(earlier), folder)
    _add_to_sys_path(folder)
    spec = importlib.util.find_spec(file.stem)
    found = spec and spec.origin
    if not (found and os.path.exists(found) and file.samefile(found)):
        raise ImportError(f"Python takes the name {file.stem} for {found or 'a package'}")
    _folders[file.stem] = folder
    return importlib.import_module(file.stem)


def _add_to_sys_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def _fill_lazy_layers(model: nn.Module, image_size: ImageSize) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    if any(
        isinstance(each, (nn.UninitializedParameter, nn.UninitializedBuffer)) for each in tensors
    ):
        modes = [(module, module.training) for module in model.modules()]
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, *height_width(image_size)))
        for module, training in modes:
            module.training = training


def _describe(error: Exception) -> str:
    """With the line of the user's code at which it began."""
    ours = (__file__, importlib.__file__, importlib.util.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = (f for f in frames if f.filename not in ours and not f.filename.startswith("<"))
    frame = next(theirs, None)
    return first_line(error) + (f" ({frame.filename}, line {frame.lineno})" if frame else "")
