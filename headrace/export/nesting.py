"""Runtimes return a flat list. A layout, which is plain JSON, says how the model nested it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from headrace.errors import HeadraceError


def flatten(value: Any, name: str = "") -> tuple[dict[str, torch.Tensor], Any]:
    """The tensors under names such as `logits` or `1.boxes`, and their layout."""
    if value is None:
        return {}, None
    if isinstance(value, torch.Tensor):
        return {name or "output": value}, "tensor"
    if isinstance(value, Mapping) and all(isinstance(key, (str, int)) for key in value):
        kind, items = "dict", list(value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        kind, items = "namedtuple", list(zip(value._fields, value))
    elif isinstance(value, (tuple, list)):
        kind, items = "list" if isinstance(value, list) else "tuple", list(enumerate(value))
    else:
        raise HeadraceError(
            f"The model returns a {type(value).__name__}, which no runtime can. Make it return "
            "tensors, alone or in tuples, lists and dicts."
        )
    tensors, parts = {}, []
    for key, item in items:
        found, layout = flatten(item, f"{name}.{key}" if name else str(key))
        tensors.update(found)
        parts.append([key, layout])
    return tensors, {"kind": kind, "parts": parts}


def nest(tensors: Iterator[torch.Tensor], layout: Any) -> Any:
    if layout is None:
        return None
    if layout == "tensor":
        return next(tensors)
    parts = {key: nest(tensors, part) for key, part in layout["parts"]}
    if layout["kind"] == "namedtuple":
        return _named_tuple(tuple(parts))(*parts.values())
    if layout["kind"] == "dict":
        return parts
    return list(parts.values()) if layout["kind"] == "list" else tuple(parts.values())


@functools.lru_cache(maxsize=None)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", fields, rename=True)
