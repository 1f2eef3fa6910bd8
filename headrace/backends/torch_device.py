"""The CPU and CUDA devices. They share all but the transfer and the choice of precision."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from headrace.backends.device import Device, Logits
from headrace.backends.distributed.cluster import Cluster
from headrace.backends.optimizers import create_optimizer, load_optimizer_state, optimizer_state
from headrace.backends.transfer import PinnedTransfer
from headrace.config.launch import Launch
from headrace.config.phases import phases_of
from headrace.config.sections.ipu import IpuSpec
from headrace.config.settings import FIELDS, Config, names_in
from headrace.datasets.loading.stream import Stream
from headrace.datasets.loading.updates import make_loader
from headrace.datasets.order import deal, derive
from headrace.errors import SettingsError
from headrace.models.recompute import kept_modules, recomputing
from headrace.objectives.classification import Objective

log = logging.getLogger(__name__)


class TorchDevice(Device):
    def __init__(
        self, config: Config, cluster: Cluster, device: torch.device, compute: torch.dtype
    ) -> None:
        super().__init__(config, cluster)
        self._device, self._compute = device, compute
        self._phase, self._epoch = contextlib.ExitStack(), contextlib.ExitStack()

    def _send(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return list(tensors)

    def _seed(self, key: int) -> None:
        torch.default_generator.manual_seed(key)

    def _autocast(self) -> Any:
        if self._compute == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._compute)

    def settle(self, config: Config) -> Config:
        unused = [
            name for name in names_in(IpuSpec) if getattr(config, name) != FIELDS[name].default
        ]
        if unused:
            log.info(f"Not used off the IPU: {', '.join(unused)}.")
        config = replace(config, replicas=config.replicas or self.cluster.size)
        for phase in phases_of(config):
            if phase.config.micro_batches < self.cluster.size:
                raise SettingsError(
                    f"There are {self.cluster.size} processes, but an update has only "
                    f"{phase.config.micro_batches} micro-batches (gradient_accumulation "
                    f"{phase.config.gradient_accumulation} × replicas {config.replicas}). "
                    "Launch fewer processes, or raise one of those settings."
                )
        return config

    def start_phase(
        self, objective: Objective, config: Config, stream: Stream, state: Mapping[str, Any] | None
    ) -> None:
        self._objective, self._config = objective, config
        self._place(objective.train())
        self._model = objective.classifier.model
        self.cluster.broadcast_tensors(list(self._model.state_dict().values()))
        kept = kept_modules(self._model, config.recompute_mode, config.recompute_checkpoints)
        self._phase.enter_context(recomputing(self._model, kept))
        self._sync = self.cluster.gradient_sync(objective)
        module = self._sync.module
        self._forward: Any = torch.compile(module) if config.compile else module
        self._optimizer = create_optimizer(self._model, config, self._device.type == "cuda")
        self._scaler = self._create_scaler(config) if self._compute == torch.float16 else None
        if state is not None and "optimizer" in state:
            load_optimizer_state(self._optimizer, state)
            if self._scaler and state.get("scaler"):
                self._scaler.load_state_dict(state["scaler"])
        elif state is not None:
            log.warning("An IPU's optimizer state cannot be used here, so the optimizer restarts.")
        loader = make_loader(config, stream, self.cluster.rank, self.cluster.size, drop_last=True)
        self._loader = self._phase.enter_context(loader)

    def start_epoch(self, epoch: int, position: int) -> None:
        self._epoch.close()
        self._inputs = self._epoch.enter_context(contextlib.closing(self._feed(epoch, position)))

    def train(self, rate: float, loss_scale: float) -> torch.Tensor:
        total = self._config.micro_batches
        count = len(deal(total, self.cluster.rank, self.cluster.size))
        losses = []
        for remaining in reversed(range(count)):
            key, inputs = next(self._inputs)
            self._seed(key)
            with self._sync.no_sync() if remaining else contextlib.nullcontext():
                with self._autocast():
                    loss = self._forward(*inputs)
                share = loss * (self.cluster.size / total)  # the exchange takes a mean over ranks
                (self._scaler.scale(share) if self._scaler else share * loss_scale).backward()
            losses.append(loss.detach())
        self._sync.finish()
        self._update(rate, loss_scale)
        return torch.stack(losses).sum(0, keepdim=True) / total

    def _update(self, rate: float, loss_scale: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_factor"]
        if self._scaler:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            if loss_scale != 1:
                gradients = [p.grad for p in self._model.parameters() if p.grad is not None]
                torch._foreach_div_(gradients, loss_scale)
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)

    def _feed(self, epoch: int, start: int) -> Any:
        """Each micro-batch's seed, and its inputs on the device."""
        with contextlib.closing(self._loader.micro_batches(epoch, start)) as batches:
            began = time.perf_counter()
            for position, images, labels, _ in batches:
                self.data_wait += time.perf_counter() - began
                key = derive("dropout", self._config.seed, epoch, position)
                inputs = self._send(images, labels, self._objective.draw(epoch, position, images))
                if self._config.data == "synthetic":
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

    def training_state(self) -> dict[str, Any]:
        scaler = self._scaler and self._scaler.state_dict()
        return {**optimizer_state(self._optimizer), "scaler": scaler}

    def finish_phase(self) -> None:
        self._epoch.close()
        self._phase.close()
        for name in ("_sync", "_forward", "_optimizer"):  # DDP's hooks go with its wrapper
            vars(self).pop(name, None)

    def classify(self, classifier: nn.Module, config: Config, stream: Stream) -> Iterator[Logits]:
        self._place(classifier)
        self.cluster.broadcast_tensors(list(classifier.buffers()))
        # Whole micro-batches are dealt, so each image has the same neighbours on any cluster.
        each_rank_one = replace(config, replicas=self.cluster.size, gradient_accumulation=1)
        loader = make_loader(each_rank_one, stream, self.cluster.rank, self.cluster.size, False)
        modes = [(module, module.training) for module in classifier.modules()]
        classifier.eval()
        try:
            for position, images, labels, valid in loader.micro_batches(0):
                with torch.no_grad(), self._autocast():
                    logits = classifier(*self._send(images))
                yield Logits(position, labels, valid, logits.float().cpu())
        finally:
            for module, training in modes:
                module.training = training

    def _place(self, module: nn.Module) -> None:
        module.to(self._device)
        for parameter in module.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)

    def _create_scaler(self, config: Config) -> Any:
        """It starts at the recipe's scale, if there is one, and adapts from there."""
        scale = config.initial_loss_scaling or config.loss_scaling
        start = 2.0**16 if scale == 1 else scale
        if hasattr(torch.amp, "GradScaler"):
            return torch.amp.GradScaler(self._device.type, start)
        return torch.cuda.amp.GradScaler(start)


class CpuDevice(TorchDevice):
    name = "cpu"

    def __init__(self, config: Config, cluster: Cluster) -> None:
        super().__init__(config, cluster, torch.device("cpu"), torch.float32)
        if config.precision != "32.32":
            log.info(f"Precision {config.precision} runs as float32 on the CPU.")

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def claim(cls, launch: Launch) -> None:
        pass


class CudaDevice(TorchDevice):
    def __init__(self, config: Config, cluster: Cluster) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        compute = {"32.32": torch.float32, "bfloat16": torch.bfloat16}.get(config.precision)
        if compute == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
            log.info("This GPU has no bfloat16, so it computes in float16 with a loss scaler.")
            compute = None
        if config.precision == "16.16":
            log.info("Precision 16.16 keeps float32 master weights on a GPU, as 16.32 does.")
        super().__init__(config, cluster, device, compute or torch.float16)
        self.name = f"cuda ({torch.cuda.get_device_name(device)})"
        self._transfer = PinnedTransfer(device)
        torch.backends.cudnn.benchmark = not config.deterministic
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    @classmethod
    def is_available(cls) -> bool:
        return torch.cuda.is_available()

    @classmethod
    def claim(cls, launch: Launch) -> None:
        if not cls.is_available():
            raise SettingsError(
                f"device is cuda, but torch {torch.__version__} finds no GPU. Check `nvidia-smi` "
                "and that torch is a CUDA build, or use --device cpu."
            )
        count = torch.cuda.device_count()
        # Slurm, or a wrapper under mpirun, may show each process only a GPU of its own.
        masked = launch.launcher == "slurm" or "CUDA_VISIBLE_DEVICES" in os.environ
        bound = count == 1 and masked and launch.launcher != "torchrun"
        if launch.local_size > count and not bound:
            raise SettingsError(
                f"This machine runs {launch.local_size} processes but has {count} GPUs. "
                "Launch one process per GPU."
            )
        torch.cuda.set_device(launch.local_rank % count)

    def _send(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self._transfer(*tensors)

    def _seed(self, key: int) -> None:
        super()._seed(key)
        torch.cuda.manual_seed(key)
