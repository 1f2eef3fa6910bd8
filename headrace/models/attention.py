"""Attention as two matrix products, for a CPU's bfloat16.

On an AMD Zen 4, torch's fused kernel takes nearly twice as long over a ViT's few hundred tokens.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MOST_TOKENS = 600
"""The scores of longer sequences take much memory, which the fused kernel spares."""


class UnfusedAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if function is functional.scaled_dot_product_attention and len(args) == 3:
            scale = options.pop("scale", None) or args[0].shape[-1] ** -0.5
            is_plain = not any(isinstance(each, Tensor) or each for each in options.values())
            query, key, value = args
            if is_plain and key.shape[-2] <= MOST_TOKENS:
                return ((query * scale) @ key.mT).softmax(-1) @ value
        return function(*args, **(kwargs or {}))
