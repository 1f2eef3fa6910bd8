"""What the CPU and the GPUs share: all but the transfer and the choice of precision."""

from __future__ import annotations

import abc
import contextlib
import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.backends.determinism import InterpolatingOnHost
from headrace.backends.device import Device, Outputs
from headrace.backends.distributed.cluster import Cluster
from headrace.backends.distributed.sync_batchnorm import synchronising
from headrace.backends.optimizers import create_optimizer, load_optimizer_state, optimizer_state
from headrace.backends.resident import make_resident
from headrace.backends.snapshot import BufferSnapshot
from headrace.config.phases import phases_of
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.sections.ipu import IpuSpec
from headrace.config.sections.optimizer import OptimizerSpec
from headrace.config.settings import FIELDS, Config, names_in
from headrace.datasets.loading.loader import UpdateLoader
from headrace.datasets.loading.stream import Stream
from headrace.datasets.loading.updates import batch_sampler, make_loader
from headrace.datasets.order import shard
from headrace.errors import SettingsError
from headrace.hashing import derive
from headrace.models.recompute import kept_modules, recomputing
from headrace.objectives.program import Program

log = logging.getLogger(__name__)

GRAPHED_MODES = ("reduce-overhead", "max-autotune")


class TorchDevice(Device):
    layout = torch.channels_last

    def __init__(self, spec: ExecutionSpec, cluster: Cluster, device: torch.device) -> None:
        super().__init__(spec, cluster)
        self._device, self._spec = device, spec
        self._phase, self._loading = contextlib.ExitStack(), contextlib.ExitStack()
        self._epoch = contextlib.ExitStack()

    @abc.abstractmethod
    def _compute_type(self, training: bool) -> torch.dtype: ...

    def _announce_precision(self) -> None:
        """Say so, if the device does not compute as `precision` reads."""

    def _send(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return list(tensors)

    def _make_loader(self, spec: ExecutionSpec, stream: Stream, drop_last: bool) -> UpdateLoader:
        loader = make_loader(spec, stream, self.cluster.rank, self.cluster.size, drop_last)
        if self.capabilities.pinned_memory:
            loader.pin_memory()
        return loader

    def _seed(self, key: int) -> None:
        torch.default_generator.manual_seed(key)
        random.seed(key)
        np.random.seed(key % 2**32)

    def _autocast(self, compute: torch.dtype) -> Any:
        if compute == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, compute)

    def resolve(self, config: Config) -> Config:
        self._spec = config.spec(
            ExecutionSpec
        )  # a resumed run's own may have replaced the recipe's
        unused = [
            name for name in names_in(IpuSpec) if getattr(config, name) != FIELDS[name].default
        ]
        if unused:
            log.info(f"Not used off the IPU: {', '.join(unused)}.")
        config = replace(config, replicas=config.replicas or self.cluster.size)
        if config.sync_batchnorm and config.replicas != self.cluster.size:
            raise SettingsError(
                f"sync_batchnorm needs one process for each of the {config.replicas} replicas, and "
                f"this launch has {self.cluster.size}. Launch {config.replicas}. A new run gets "
                "the same statistics from fewer replicas and a micro_batch_size as much larger."
            )
        for phase in phases_of(config):
            if phase.config.micro_batches < self.cluster.size:
                raise SettingsError(
                    f"There are {self.cluster.size} processes, but an update has only "
                    f"{phase.config.micro_batches} micro-batches (gradient_accumulation "
                    f"{phase.config.gradient_accumulation} × replicas {config.replicas}). "
                    "Launch fewer processes, or raise one of those settings."
                )
        self._announce_precision()
        return config

    def start_phase(self, program: Program, spec: ExecutionSpec, stream: Stream) -> None:
        self._program, self._spec, self._model = program, spec, program.classifier.model
        self._move(program.train())
        self.cluster.broadcast_tensors(list(program.objective.state_dict().values()))
        kept = kept_modules(self._model, spec.recompute_mode, spec.recompute_checkpoints)
        self._phase.enter_context(recomputing(self._model, kept))
        if spec.sync_batchnorm and self.cluster.size > 1:
            self._phase.enter_context(synchronising(program, self.cluster))
        self._sync = self.cluster.gradient_sync(program)
        self._forward: Any = self._sync.module
        if spec.compile:
            mode = spec.compile if isinstance(spec.compile, str) else None
            self._forward = torch.compile(self._forward, mode=mode)
        self._optimizer = create_optimizer(
            program.objective, spec, self.capabilities.fused_optimizers
        )
        self._compute = self._compute_type(training=True)
        self._scaler = self._create_scaler(spec) if self._compute == torch.float16 else None
        self._buffers, self._is_stepping = BufferSnapshot(program.objective), False
        self._stream: Stream | None = None

    def start_epoch(self, stream: Stream, epoch: int, position: int) -> None:
        self._epoch.close()
        if stream is not self._stream:
            self._loading.close()
            self._stream, self._loader = stream, self._training_loader(stream)
            self._will_compile = bool(self._spec.compile)
        feed = self._feed(epoch, position, repeat=stream.source.format == "synthetic")
        self._inputs = self._epoch.enter_context(contextlib.closing(feed))

    def _training_loader(self, stream: Stream) -> Any:
        loader = self._loading.enter_context(self._make_loader(self._spec, stream, drop_last=True))
        if not self.capabilities.streams:
            return loader
        sampler = batch_sampler(self._spec, self.cluster.rank, self.cluster.size, drop_last=True)
        return make_resident(self._spec, stream, sampler, self._device, self._send) or loader

    def train(self, lr: float, loss_scale: float, stem_lr: float = 0.0) -> torch.Tensor:
        self._set_rates(lr, stem_lr)
        if not self._model.training:  # a callback has evaluated it
            self._program.train()
        total = self._spec.micro_batches
        count = len(shard(total, self.cluster.rank, self.cluster.size))
        losses = []
        self._buffers.take()
        for remaining in reversed(range(count)):
            key, inputs = next(self._inputs)
            self._seed(key)
            with self._sync.no_sync() if remaining else contextlib.nullcontext():
                losses.append(self._backpropagate(inputs, loss_scale))
            if remaining and len(losses) == 1 and self._spec.compile in GRAPHED_MODES:
                # These gradients are in a CUDA graph's memory, which its next pass overwrites.
                for parameter in self._program.parameters():
                    parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        self._sync.finish()
        self._is_stepping = True
        self._buffers.discard()
        self._step(loss_scale)
        self._is_stepping = False
        return torch.stack(losses).sum(0, keepdim=True) / total

    def _backpropagate(self, inputs: Any, loss_scale: float) -> torch.Tensor:
        """Returns a copy of the loss, which no CUDA graph will overwrite."""
        began = time.perf_counter()
        on_host = self._spec.deterministic and self._device.type != "cpu"
        with self._autocast(
            self._compute
        ), InterpolatingOnHost() if on_host else contextlib.nullcontext():
            loss = self._forward(*inputs)
        share = loss * (self.cluster.size / self._spec.micro_batches)  # ranks are then averaged
        (self._scaler.scale(share) if self._scaler else share * loss_scale).backward()
        if self._will_compile:
            self.compile_time += time.perf_counter() - began
            self._will_compile = False
        return loss.detach().clone()

    def _set_rates(self, lr: float, stem_lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = (stem_lr if group["is_stem"] else lr) * group["lr_factor"]
            for parameter in group["params"] if group["is_stem"] and not stem_lr else ():
                if parameter.requires_grad:  # the backward pass can now stop short of the stem
                    self._phase.callback(parameter.requires_grad_(False).requires_grad_, True)
                    self._will_compile = bool(self._spec.compile)

    def _step(self, loss_scale: float) -> None:
        groups, scaler = self._optimizer.param_groups, self._scaler
        used = [p for group in groups for p in group["params"] if p.grad is not None]
        if loss_scale != 1 and not scaler:
            torch._foreach_div_([p.grad for p in used], loss_scale)
        if self._spec.clip_grad:
            if scaler:
                scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(used, self._spec.clip_grad)
        if scaler:
            scaler.step(self._optimizer)
            scaler.update()
        else:
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)

    @torch.no_grad()
    def after_update(self, step: int, steps: int) -> None:
        self._program.objective.after_update(step, steps)

    def rewind(self) -> bool:
        self._buffers.restore()
        self._optimizer.zero_grad(set_to_none=True)
        return not self._is_stepping

    def _feed(self, epoch: int, start: int, repeat: bool) -> Any:
        """Each micro-batch's seed, and its inputs on the device."""
        with contextlib.closing(self._loader.micro_batches(epoch, start)) as batches:
            began = time.perf_counter()
            for position, images, labels, _ in batches:
                key = derive("dropout", self._spec.seed, epoch, position)
                views = list(images) if isinstance(images, (list, tuple)) else [images]
                mix = self._program.mixing.sample(epoch, position, len(labels), views[0])
                *views, labels, mix = self._send(*views, labels, mix)
                self.data_wait += time.perf_counter() - began
                inputs = views if isinstance(images, (list, tuple)) else views[0], labels, mix
                if repeat:
                    batches.close()
                    yield from itertools.repeat((key, inputs))
                yield key, inputs
                began = time.perf_counter()

    def weights(self) -> dict[str, torch.Tensor]:
        state = self._model.state_dict()
        layout = torch.contiguous_format
        return {
            key: value.to("cpu", copy=True, memory_format=layout) for key, value in state.items()
        }

    def set_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._model.load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        scaler = self._scaler and self._scaler.state_dict()
        return {**optimizer_state(self._optimizer), "scaler": scaler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "optimizer" not in state:
            log.warning("An IPU's optimizer state cannot be used here, so the optimizer restarts.")
            return
        load_optimizer_state(self._optimizer, state)
        if self._scaler and state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])

    def finish_phase(self) -> None:
        for stack in (self._epoch, self._loading, self._phase):
            stack.close()
        for name in (
            "_sync",
            "_forward",
            "_optimizer",
            "_loader",
        ):  # DDP's hooks go with its wrapper
            vars(self).pop(name, None)

    def infer(
        self, classifier: nn.Module, spec: ExecutionSpec, stream: Stream
    ) -> Iterator[Outputs]:
        home = next((parameter.device for parameter in classifier.parameters()), self._device)
        self._move(classifier)
        self.cluster.broadcast_tensors(list(classifier.buffers()))
        # Whole micro-batches are sharded, so each image has the same neighbours on any cluster.
        each_rank_one = replace(spec, replicas=self.cluster.size, gradient_accumulation=1)
        loader = self._make_loader(each_rank_one, stream, drop_last=False)
        modes = [(module, module.training) for module in classifier.modules()]
        classifier.eval()
        compute = self._compute_type(training=False)
        try:
            for position, images, labels, valid in loader.micro_batches(0):
                with torch.no_grad(), self._autocast(compute):
                    outputs = classifier(*self._send(images))
                yield Outputs(position, labels, valid, outputs.float().cpu())
        finally:
            classifier.to(home)
            for module, training in modes:
                module.training = training

    def serving(self, classifier: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        self._move(classifier.eval())
        compute = self._compute_type(training=False)

        def run(images: torch.Tensor) -> torch.Tensor:
            with torch.no_grad(), self._autocast(compute):
                return classifier(images.to(self._device)).float().cpu()

        return run

    def _move(self, module: nn.Module) -> None:
        module.to(self._device)
        for parameter in module.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=self.layout)

    def _create_scaler(self, spec: OptimizerSpec) -> Any:
        """It starts at the recipe's scale, if there is one, and adapts from there."""
        scale = spec.initial_loss_scaling or spec.loss_scaling
        start = 2.0**16 if scale == 1 else scale
        if hasattr(torch.amp, "GradScaler"):
            return torch.amp.GradScaler(self._device.type, start)
        return torch.cuda.amp.GradScaler(start)
