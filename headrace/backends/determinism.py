"""What `deterministic` needs on a GPU, beyond torch's own switch."""

from __future__ import annotations

from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode


class InterpolatingOnHost(TorchFunctionMode):
    """A ViT resamples its position embeddings, and CUDA has no deterministic gradient for that."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.interpolate and args[0].requires_grad:
            return function(args[0].cpu().float(), *args[1:], **kwargs).to(args[0])
        return function(*args, **(kwargs or {}))
