"""One phase's compiled training program, and the loader that feeds it."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from headrace.backends.ipu import sdk
from headrace.backends.ipu.loader import IpuLoader
from headrace.backends.ipu.modules import for_training
from headrace.backends.ipu.optimizers import create_optimizer
from headrace.backends.ipu.options import training_options
from headrace.backends.ipu.rows import blank_chunk
from headrace.config.sections.execution import ExecutionSpec
from headrace.datasets.loading.stream import Stream
from headrace.errors import SettingsError
from headrace.hashing import derive
from headrace.objectives.program import Program

log = logging.getLogger(__name__)


class Training:
    def __init__(self, program: Program, spec: ExecutionSpec, stream: Stream) -> None:
        self._mixing, self._spec = program.mixing, spec
        self.model = program.classifier.model
        """The host's plain float32 model. `collect` brings it up to date."""
        self._repeats_a_batch = stream.source.format == "synthetic"
        own = {id(buffer) for buffer in self.model.buffers()}
        constants = [buffer for buffer in program.objective.buffers() if id(buffer) not in own]
        options = training_options(spec, constants)
        self.loader = IpuLoader(stream, spec, options, True, asynchronous=spec.workers != 0)
        images, labels, _ = blank_chunk(stream, self.loader.layout.rows)
        self._unmixed = self._mix(0, 0, images)

        module = for_training(program, spec, (images.shape[-2], images.shape[-1]))
        self._compiled_model = module.program.classifier.model
        self._optimizer = create_optimizer(module.program.objective, spec)
        self.executor = sdk.load().trainingModel(module, options, self._optimizer)
        self.executor.compile(images, labels.zero_(), self._unmixed)
        self._collected = True
        self._seed: int | None = None

    def restore(self, state: Mapping[str, Any]) -> None:
        if "ipu_optimizer" not in state:
            log.warning("An IPU cannot use another device's optimizer state, so that restarts.")
            return
        # The fresh state's other half holds this program's rate and loss scale. The saved run's
        # would silently replace them.
        fresh, saved = self._optimizer.state_dict(), state["ipu_optimizer"]
        names = {_stored_name(name): name for name in fresh["ipu_state"]}
        saved = {names.get(name, name): tensor for name, tensor in saved.items()}
        if _forms(fresh["ipu_state"]) != _forms(saved):  # PopTorch copies the bytes unchecked
            log.warning(
                "The optimizer state is for another IPU program, so the optimizer restarts."
            )
            return
        self._optimizer.load_state_dict({**fresh, "ipu_state": dict(saved)})
        self.executor.setOptimizer(self._optimizer)

    def state(self) -> dict[str, Any]:
        tensors = self._optimizer.state_dict()["ipu_state"]
        return {
            "ipu_optimizer": {_stored_name(name): each.clone() for name, each in tensors.items()}
        }

    def inputs(self, epoch: int, start: int) -> Iterator[tuple[torch.Tensor, ...]]:
        c = self._spec
        if start % self.loader.layout.call_size:
            raise SettingsError(
                f"The checkpoint is {start // c.global_batch_size:,} updates into its epoch, which "
                f"device_iterations {c.device_iterations} does not divide. Resume with the "
                "device_iterations of the run that saved it, or with 1."
            )
        self._seed = derive("ipu", c.seed, epoch, start) >> 1
        for position, images, labels, _ in self.loader.host_calls(epoch, start):
            mix = self._mix(epoch, position, images) if self._mixing else self._unmixed
            if self._repeats_a_batch:
                batch = images.clone(), labels.clone(), mix
                self.loader.close()
                yield from itertools.repeat(batch)
            yield images, labels, mix

    def run(self, inputs: tuple[torch.Tensor, ...], lr: float, loss_scale: float) -> torch.Tensor:
        """Each update's mean loss on this instance."""
        # Attaching writes back the rate from before the detach, so the new one has to come after.
        if not self.executor.isAttachedToDevice():
            self.executor.attachToDevice()
        if self._seed is not None:
            self.executor.rng_state, self._seed = [self._seed], None
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._optimizer.loss_scaling = loss_scale
        self.executor.setOptimizer(self._optimizer)  # PopTorch sends only a change
        self._collected = False
        return self.executor(*inputs).float().reshape(self._spec.device_iterations, -1).mean(1)

    def collect(self) -> None:
        """Read the IPUs. Under poprun, every instance has to do so together."""
        if not self._collected:
            self.executor.copyWeightsToHost()
            self._optimizer.state_dict()
            self.model.load_state_dict(self._compiled_model.state_dict())
            self._collected = True

    def set_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.collect()
        self.model.load_state_dict(weights)
        self._compiled_model.load_state_dict(weights)
        if self.executor.isAttachedToDevice():  # attaching copies them anyway
            self.executor.copyWeightsToDevice()

    def release(self) -> None:
        self.collect()
        if self.executor.isAttachedToDevice():
            self.executor.detachFromDevice()

    def _mix(self, epoch: int, position: int, images: torch.Tensor) -> torch.Tensor:
        size = self._spec.micro_batch_size
        starts = [start for span in self.loader.layout.spans(position) for start in span[::size]]
        return torch.cat([self._mixing.sample(epoch, start, size, images) for start in starts])


def _stored_name(name: str) -> str:
    """PopTorch names state by its parameter's path in our wrappers. Checkpoints keep one path."""
    return re.sub(r"program\.(objective|classifier)\.model\.", "objective.classifier.model.", name)


def _forms(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
