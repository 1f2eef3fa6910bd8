"""TensorRT in float32, with one optimisation profile from a batch of 1 to the largest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from headrace.export.runtimes import ONNX_FILE, BuildContext, Runner, Unavailable

FILE = "float32.engine"


def build(context: BuildContext) -> None:
    build_engine(context.folder / ONNX_FILE, context.folder / FILE, context)


def load(folder: Path, threads: int) -> Runner:
    return Engine(folder / FILE)


def import_with_gpu() -> Any:
    if not torch.cuda.is_available():
        raise Unavailable("torch finds no NVIDIA GPU")
    import tensorrt

    return tensorrt


def build_engine(source: Path, target: Path, context: BuildContext) -> None:
    """The network is strongly typed, so it computes in the types that `source` states."""
    trt = import_with_gpu()
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):
        raise RuntimeError("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
    profile = builder.create_optimization_profile()
    batches = 1, context.usual_batch, context.largest_batch
    for tensor in map(network.get_input, range(network.num_inputs)):
        profile.set_shape(tensor.name, *((batch, *tuple(tensor.shape)[1:]) for batch in batches))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and no more exact than float16
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise RuntimeError("TensorRT could not build an engine")
    target.write_bytes(bytes(engine))


class Engine:
    def __init__(self, file: Path) -> None:
        trt = self._trt = import_with_gpu()
        # TensorRT's objects must outlive those that are made from them.
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        engine = self._engine = self._runtime.deserialize_cuda_engine(file.read_bytes())
        if engine is None:
            raise RuntimeError("the engine was built for another GPU or TensorRT release")
        self._context = engine.create_execution_context()
        self._stream = torch.cuda.Stream()
        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        self._inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._largest_batch = engine.get_tensor_profile_shape(self._inputs[0], 0)[2][0]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        step = self._largest_batch
        starts = range(0, len(inputs[0]), step)
        parts = [self._run([array[i : i + step] for array in inputs]) for i in starts]
        return parts[0] if len(parts) == 1 else [np.concatenate(each) for each in zip(*parts)]

    def _run(self, inputs: list[Any]) -> list[Any]:
        with torch.cuda.stream(self._stream):
            tensors = {n: torch.from_numpy(array).cuda() for n, array in zip(self._inputs, inputs)}
            for name, tensor in tensors.items():
                if not self._context.set_input_shape(name, tuple(tensor.shape)):
                    raise RuntimeError(f"the engine refuses the shape {tuple(tensor.shape)}")
            for name in self._outputs:
                kind = self._trt.nptype(self._engine.get_tensor_dtype(name))
                shape = tuple(self._context.get_tensor_shape(name))
                dtype = torch.from_numpy(np.empty(0, kind)).dtype
                tensors[name] = torch.empty(shape, dtype=dtype, device="cuda")
            for name, tensor in tensors.items():
                self._context.set_tensor_address(name, tensor.data_ptr())
            if not self._context.execute_async_v3(self._stream.cuda_stream):
                raise RuntimeError("TensorRT could not run the engine")
            return [tensors[name].cpu().numpy() for name in self._outputs]
