"""What the training loop asks of a device.

The boundary is a whole update, and the device feeds itself, because an IPU compiles the loss, the
accumulation and the update together and has a loader of its own.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from headrace.backends.distributed.cluster import Cluster
from headrace.config.launch import Launch
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.settings import Config
from headrace.datasets.loading.stream import Stream
from headrace.objectives.program import Program


class Outputs(NamedTuple):
    """For consecutive samples, on the host."""

    position: int
    labels: torch.Tensor
    valid: torch.Tensor
    """False for a corrupt image, whose label and values mean nothing."""
    values: torch.Tensor


class Capabilities(NamedTuple):
    """What a kind of device can do. None needs float64, which only the host computes in."""

    python: bool = True
    """Whether it runs any module. If not, it compiles the built-in objectives and classifiers."""
    streams: bool = False
    """Whether it works while the host goes on, so that reading a result makes the host wait."""
    pinned_memory: bool = False
    fused_optimizers: bool = False


class Device(abc.ABC):
    name: str
    capabilities = Capabilities()
    updates_per_call = 1
    data_wait = 0.0
    """Seconds that `train` has spent waiting for images, in all."""
    compile_time = 0.0
    """Seconds spent compiling training programs, in all."""
    only_compiles = False
    """If so, `start_phase` and `infer` compile their programs, and nothing can be run."""

    def __init__(self, spec: ExecutionSpec, cluster: Cluster) -> None:
        self.cluster = cluster

    @classmethod
    @abc.abstractmethod
    def is_available(cls) -> bool: ...

    @classmethod
    @abc.abstractmethod
    def select(cls, launch: Launch) -> None:
        """Take this process's share of the hardware, or say why there is none."""

    @abc.abstractmethod
    def resolve(self, config: Config) -> Config:
        """The settings with `replicas` decided. Refuses those that this device cannot train."""

    @abc.abstractmethod
    def start_phase(self, program: Program, spec: ExecutionSpec, stream: Stream) -> None: ...

    @abc.abstractmethod
    def start_epoch(self, stream: Stream, epoch: int, position: int) -> None:
        """`stream` is the phase's own, unless the image size has changed."""

    @abc.abstractmethod
    def train(self, lr: float, loss_scale: float, stem_lr: float = 0.0) -> torch.Tensor:
        """Take the next `updates_per_call` updates. Returns a value for each, which summed over
        the ranks is its mean loss, and need not have been computed yet. `stem_lr` is for a phase
        with `stem_epochs`, and 0 freezes the stem."""

    def after_update(self, step: int, steps: int) -> None:  # noqa: B027
        """Call the objective's hook of this name."""

    def rewind(self) -> bool:
        """After an error: undo any update that was cut short. Returns whether this rank alone can
        now give the weights and the state of the last whole one."""
        return False

    def collect(self) -> None:  # noqa: B027
        """Every rank calls this before one of them alone asks for the weights and the state."""

    @abc.abstractmethod
    def weights(self) -> dict[str, torch.Tensor]:
        """A copy on the host of the plain model's state dict, in float32."""

    @abc.abstractmethod
    def set_weights(self, weights: Mapping[str, torch.Tensor]) -> None: ...

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state and the loss scale, as tensors and plain values."""

    @abc.abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """After `start_phase`. The state is from within that phase, perhaps on another device."""

    @abc.abstractmethod
    def finish_phase(self) -> None:
        """Leave the trained weights in the model, and free the rest. Safe to call at any time."""

    def abandon(self) -> None:
        """`finish_phase` after an error, when the other ranks cannot be counted on."""
        self.finish_phase()

    @abc.abstractmethod
    def infer(
        self, classifier: nn.Module, spec: ExecutionSpec, stream: Stream
    ) -> Iterator[Outputs]:
        """This rank's share of `stream`, under rank 0's weights. The classifier may share its
        model with the phase under way."""

    def serving(self, classifier: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        """From any batch on the host to its outputs there, on a device that runs Python."""
        raise NotImplementedError
