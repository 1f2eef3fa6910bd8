"""Annotations, and the arithmetic in which an IPU differs from torch on a CPU."""

from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from ._machine import Error


@dataclass
class Trace:
    """What one forward pass did."""

    stages: list = field(default_factory=list)
    checkpoints: int = 0
    losses: list = field(default_factory=list)
    product_types: set = field(default_factory=set)
    """The types that convolutions and linear layers computed in."""


traces = [Trace()]


@dataclass
class _Block:
    user_id: str
    ipu_id: int

    def __call__(self, module, inputs):
        assert self.ipu_id is not None, f"no IPU was specified for block {self.user_id}"
        traces[-1].stages.append((self.user_id, self.ipu_id))


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if any(isinstance(hook, _Block) for hook in layer_to_call._forward_pre_hooks.values()):
        raise Error("module has already been assigned to a block.")
    layer_to_call.register_forward_pre_hook(_Block(user_id, ipu_id))
    return layer_to_call


class _Kept(torch.autograd.Function):
    """A checkpoint counts only if the backward pass goes through the tensor that was returned."""

    @staticmethod
    def forward(context, tensor):
        context.trace = traces[-1]
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        context.trace.checkpoints += 1
        return gradient


def recomputationCheckpoint(*tensors):
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError("All inputs must be tensors")
    kept = tuple(map(_Kept.apply, tensors))
    return kept[0] if len(kept) == 1 else kept


def identity_loss(x, reduction):
    assert reduction in ("sum", "mean", "none"), "Unsupported reduction type!"
    traces[-1].losses.append(x if reduction == "none" else getattr(x, reduction)())
    return traces[-1].losses[-1]


def _types(values):
    return {value.dtype for value in tree_flatten(values)[0] if isinstance(value, torch.Tensor)}


def _cast(values, old, new):
    """Some operators also take a type as an argument."""

    def cast(value):
        if getattr(value, "dtype", None) == old:
            return value.to(new)
        return new if value is old else value

    return tree_map(cast, values)


class Semantics(TorchFunctionMode):
    """Mixed types compute in float32, no value can steer Python, and groups may be strided."""

    def __init__(self, strided_groups):
        super().__init__()
        self._strided = strided_groups

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("item", "tolist", "__bool__", "__int__", "__float__"):
            raise Error("A tensor's value is not known when the model is compiled")
        if name == "scaled_dot_product_attention":
            raise Error("Unsupported op: scaled_dot_product_attention")
        if name in ("conv2d", "linear", "layer_norm", "group_norm"):
            if torch.float32 in _types((args, kwargs)):
                args, kwargs = _cast((args, kwargs), torch.float16, torch.float32)
            traces[-1].product_types.add(args[0].dtype)
        if name == "group_norm" and self._strided:
            return _strided_group_norm(*args, **kwargs)
        return func(*args, **kwargs)


def _strided_group_norm(input, num_groups, weight=None, bias=None, eps=1e-5):
    groups = input.float().reshape(len(input), -1, num_groups, input[0, 0].numel())
    variance, mean = torch.var_mean(groups, (1, 3), unbiased=False, keepdim=True)
    whitened = ((groups - mean) / (variance + eps).sqrt()).reshape(input.shape).to(input.dtype)
    return whitened * weight[:, None, None] + bias[:, None, None]


class Halves(TorchDispatchMode):
    """Where torch's CPU kernels lack float16, compute in float32 and round the result."""

    _lacking = set()  # noqa: RUF012

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_slow = "convolution" in func.__name__ or "batch_norm" in func.__name__
        if not ((is_slow or func in self._lacking) and torch.float16 in _types(args)):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if "Half" not in str(error):
                    raise
                self._lacking.add(func)
        wide = _cast(args, torch.float16, torch.float32)
        result = func(*wide, **_cast(kwargs, torch.float16, torch.float32))
        if func.__name__.startswith("native_batch_norm."):
            for running, updated in zip(args[3:5], wide[3:5]):
                running.data.copy_(updated)
            return (result[0].half(), *result[1:])
        if func._schema.is_mutable:
            return args[0].copy_(result)
        return _cast(result, torch.float32, torch.float16)
