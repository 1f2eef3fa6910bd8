"""The IPU device. Training and validation are separate programs, which take turns on the IPUs."""

from __future__ import annotations

import contextlib
import gc
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from headrace.backends.device import Capabilities, Device, Outputs
from headrace.backends.distributed.cluster import Cluster
from headrace.backends.ipu import sdk
from headrace.backends.ipu.checks import check_hardware, check_training
from headrace.backends.ipu.inference import Inference
from headrace.backends.ipu.instances import find_instances, join, under_poprun
from headrace.backends.ipu.training import Training
from headrace.config.checks import check_for_ipu
from headrace.config.launch import Launch
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.settings import Config
from headrace.datasets.loading.stream import Stream
from headrace.errors import HeadraceError, first_line
from headrace.models.classifier import Classifier
from headrace.objectives.program import Program

log = logging.getLogger(__name__)


class IpuDevice(Device):
    name = "ipu"
    capabilities = Capabilities(python=False)

    def __init__(self, spec: ExecutionSpec, cluster: Cluster) -> None:
        super().__init__(spec, cluster)
        self.updates_per_call, self.only_compiles = spec.device_iterations, spec.compile_only
        self._instances = find_instances()
        # A checkpoint's own count suited the machine that trained it. Only `resolve` raises this.
        self._replicas = self._instances.replicas if self._instances else 1
        self._is_running = False
        self._training: Training | None = None
        self._inference: Inference | None = None

    @classmethod
    def is_available(cls) -> bool:
        return sdk.is_installed() and (under_poprun() or sdk.has_ipus(1))

    @classmethod
    def select(cls, launch: Launch) -> None:
        sdk.load()
        join(launch)

    def resolve(self, config: Config) -> Config:
        self.updates_per_call = config.device_iterations
        self._replicas = config.replicas or self._replicas
        config = replace(config, replicas=self._replicas)
        check_for_ipu(config)
        check_training(config.spec(ExecutionSpec), self._instances)
        self.name = f"ipu ({self._replicas} replicas × {config.stages} stages)"
        if config.compile:
            log.info("compile is not used on an IPU, where PopTorch compiles every model.")
        if config.compile_only and not config.model_cache_path:
            log.info("There is no model_cache_path, so the compiled programs are not kept.")
        return config

    def start_phase(self, program: Program, spec: ExecutionSpec, stream: Stream) -> None:
        self.finish_phase()
        check_training(spec, self._instances)
        self.cluster.broadcast_tensors(list(program.classifier.model.state_dict().values()))
        began = time.perf_counter()
        with _explaining("compile the training program"):
            self._training = Training(program, spec, stream)
        self.compile_time += time.perf_counter() - began

    def start_epoch(self, stream: Stream, epoch: int, position: int) -> None:
        self._inputs = self._phase.inputs(epoch, position)

    def train(self, lr: float, loss_scale: float, stem_lr: float = 0.0) -> torch.Tensor:
        began = time.perf_counter()
        inputs = next(self._inputs)
        self.data_wait += time.perf_counter() - began
        with _explaining("run the training program"):
            if self._inference:
                self._inference.release()
            self._is_running = True
            losses = self._phase.run(inputs, lr, loss_scale) / self.cluster.size
        self._is_running = False
        return losses

    def rewind(self) -> bool:
        """Reading the IPUs takes every instance."""
        return self.cluster.size == 1 and not self._is_running

    def collect(self) -> None:
        if self._training:  # after the last phase, the model has the weights already
            self._training.collect()

    def weights(self) -> dict[str, torch.Tensor]:
        self.collect()
        return {name: tensor.clone() for name, tensor in self._phase.model.state_dict().items()}

    def set_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._phase.set_weights(weights)

    def state_dict(self) -> dict[str, Any]:
        return self._phase.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._phase.restore(state)

    def finish_phase(self) -> None:
        for program in (self._training, self._inference):
            if program:
                _discard(program)
        self._training = self._inference = None

    def abandon(self) -> None:
        """Destroying an executor reads the IPUs, which would wait for the other instances."""
        for loader in [each.loader for each in (self._training, self._inference) if each]:
            loader.close()
        self._training = self._inference = None
        vars(self).pop("_inputs", None)
        gc.collect()  # an executor and its optimizer refer to each other

    def infer(
        self, classifier: nn.Module, spec: ExecutionSpec, stream: Stream
    ) -> Iterator[Outputs]:
        assert isinstance(classifier, Classifier)
        spec = replace(spec, replicas=self._replicas)
        if spec.precision == "bfloat16":
            log.info("An IPU has no bfloat16, so it computes in float32.")
            spec = replace(spec, precision="32.32")
        if self._training:
            self._training.release()
        self.cluster.broadcast_tensors(list(classifier.buffers()))
        if self._inference and not self._inference.serves(classifier, spec, stream):
            _discard(self._inference)
            self._inference = None
        if not self._inference:
            check_hardware(spec, self._instances)
            with _explaining("compile the classifier"):
                self._inference = Inference(classifier, spec, stream)
        if not self.only_compiles:
            with _explaining("run the classifier"):
                yield from self._inference.classify(classifier)

    @property
    def _phase(self) -> Training:
        assert self._training, "no phase is under way"
        return self._training


def _discard(program: Training | Inference) -> None:
    program.loader.close()
    program.release()
    program.executor.destroy()


@contextlib.contextmanager
def _explaining(task: str) -> Iterator[None]:
    try:
        yield
    except sdk.load().Error as error:
        cure = "POPTORCH_LOG_LEVEL=DEBUG shows more, and `gc-monitor` shows who holds the IPUs."
        if "memory" in str(error).lower():
            cure = (
                "Halve micro_batch_size and double gradient_accumulation, set recompute_mode to "
                "auto, lower available_memory_proportion, or add pipeline_splits."
            )
        raise HeadraceError(f"PopTorch could not {task}: {first_line(error)}. {cure}") from None
