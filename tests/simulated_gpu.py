"""A torch device that computes on the CPU, and is as strict as a GPU.

It refuses mixed devices, `.numpy()` and, as Apple's GPU does, float64. It records each operation at
which a GPU would make the host wait. Importing this changes torch for good, so it needs a process
of its own. It then stands in for `cuda` and `mps`.
"""

import traceback

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from headrace.backends import DEVICES
from headrace.backends.mps import MpsDevice

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
READ_BACK = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

waits = []
"""For each, the operation and the line of Headrace that asked for it."""
operations = []


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        form = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(cls, host.shape, **form, dtype=host.dtype, device=DEVICE)
        self.host = host
        return self

    def __repr__(self):
        return f"OnGpu({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    @classmethod
    def __torch_dispatch__(cls, operation, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        operations.append(operation)
        leaves = (kwargs.get("device") or DEVICE).type == "cpu"
        _check(operation, args, kwargs, leaves)
        inputs, options = pytree.tree_map_only(cls, lambda each: each.host, (args, kwargs))
        outputs = operation(
            *inputs, **{**options, **({"device": "cpu"} if "device" in options else {})}
        )
        if leaves:
            return outputs
        if operation is aten.copy_.default:
            return args[0]
        outputs = pytree.tree_map_only(torch.Tensor, cls, outputs)
        return (
            None
            if outputs is None
            else return_and_correct_aliasing(operation, args, kwargs, outputs)
        )


def _check(operation, args, kwargs, leaves):
    if operation is aten.copy_.default:
        crosses = isinstance(args[0], OnGpu) != isinstance(args[1], OnGpu)
        is_queued = isinstance(args[0], OnGpu) and any(args[2:])
        blocks = crosses and not is_queued
    elif operation.overloadpacket in INDEXING:
        indices = [each for each in args[1] if each is not None]
        _require_on_device(operation, (args[0], args[2:]))
        blocks = any(each.dtype == torch.bool or not isinstance(each, OnGpu) for each in indices)
    else:
        _require_on_device(operation, (args, kwargs))
        is_copy = leaves and operation is aten._to_copy.default
        blocks = is_copy or any(tag in operation.tags for tag in READ_BACK)
    if blocks:
        ours = [frame for frame in traceback.extract_stack() if "/headrace/" in frame.filename]
        waits.append(f"{operation} in {ours[-1].name}: {ours[-1].line}" if ours else str(operation))


def _require_on_device(operation, values):
    for value in pytree.tree_leaves(values):
        if isinstance(value, torch.Tensor) and not isinstance(value, OnGpu) and value.ndim:
            raise RuntimeError(f"{operation} was given tensors on two devices.")


def _allocating(operation):
    return lambda *args, **options: OnGpu(operation(*args, **{**options, "device": "cpu"}))


_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
torch.simulated.manual_seed = lambda seed: None  # it draws from the CPU's generator
torch.simulated.get_amp_supported_dtype = lambda: [torch.float16]
# As on a GPU, moving a module must leave each parameter the same object.
torch.__future__.set_swap_module_params_on_conversion(True)
_library = torch.library.Library("aten", "IMPL")
for _each in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    _library.impl(_each, _allocating(_each), "PrivateUse1")


class LikeMps(MpsDevice):
    name = DEVICE.type

    @classmethod
    def is_available(cls):
        return True


class LikeCuda(LikeMps):
    layout = torch.channels_last

    def _send(self, *tensors):
        return [tensor.to(self._device, non_blocking=True) for tensor in tensors]


DEVICES.update(cuda=LikeCuda, mps=LikeMps)
