"""A caller's own module without its weights, so that its checkpoints open on their own.

It is a pickle that may name only modules' classes and the plain types that they hold.
"""

from __future__ import annotations

import collections
import enum
import io
import logging
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from headrace.errors import HeadraceError, first_line

log = logging.getLogger(__name__)

PLAIN_TYPES = (collections.OrderedDict, set, frozenset, slice, range, torch.Size, torch.device)
PURE_FUNCTIONS = ("torch.nn.functional", "torch._C._nn")


def module_name(module: nn.Module) -> str:
    """What stands for it in the settings."""
    return f"{type(module).__module__}:{type(module).__name__}"


def describe_architecture(module: nn.Module) -> dict[str, Any] | None:
    """Tensors and plain values. None if the module holds more than this can rebuild."""
    file = io.BytesIO()
    pickler = _Pickler(file, module)
    try:
        pickler.dump(module)
        stored = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        description = {"pickle": stored, "tensors": pickler.tensors}
        _Unpickler(description, "meta").load()
    except Exception as error:  # pickling runs the module's own code
        log.info(
            f"The checkpoints hold only this model's weights ({first_line(error)}), so open them "
            "with load_model(path, module=...)."
        )
        return None
    return description


def rebuild_architecture(description: Mapping[str, Any] | None, origin: object) -> nn.Module:
    """With weights that are yet to be loaded."""
    cause = ""
    try:
        if description:
            return _Unpickler(description, "cpu").load()
    except (AttributeError, ImportError, pickle.UnpicklingError) as error:
        cause = f" ({first_line(error)})"
    raise HeadraceError(
        f"{origin} holds a module that was passed to `fit`, and cannot be rebuilt here{cause}. "
        "Build the module, and pass it: headrace.load_model(path, module=...)."
    )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, module: nn.Module) -> None:
        super().__init__(file, protocol=4)
        self._weights = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        self._numbers: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        """A weight's placeholder is a single zero, expanded to its shape."""

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            blank = torch.zeros((), dtype=value.dtype).expand(value.shape)
            is_weight = id(value) in self._weights
            self.tensors.append(blank if is_weight else value.detach().to("cpu", copy=True))
        return self._numbers[id(value)], isinstance(value, nn.Parameter)


class _Unpickler(pickle.Unpickler):
    def __init__(self, description: Mapping[str, Any], device: str) -> None:
        super().__init__(io.BytesIO(description["pickle"].numpy().tobytes()))
        self._stored, self._device = description["tensors"], device
        self._made: dict[int, torch.Tensor] = {}

    def persistent_load(self, key: Any) -> torch.Tensor:
        number, is_parameter = key
        if number not in self._made:
            layout = torch.contiguous_format
            tensor = self._stored[number].to(self._device, copy=True, memory_format=layout)
            trainable = tensor.is_floating_point()
            self._made[number] = nn.Parameter(tensor, trainable) if is_parameter else tensor
        return self._made[number]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if isinstance(found, type):
            is_plain = found in PLAIN_TYPES or issubclass(found, (nn.Module, enum.Enum))
        else:
            pure = getattr(found, "__module__", None) in PURE_FUNCTIONS
            is_plain = pure or isinstance(found, torch.dtype)
        if not is_plain:
            raise pickle.UnpicklingError(f"it holds {module}.{name}")
        return found
