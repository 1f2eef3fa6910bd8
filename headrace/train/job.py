"""A run's parts, put together: what the loop asks for its data, its program and its scores."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from headrace.backends.device import Device
from headrace.config.phases import Phase
from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets import factory
from headrace.datasets.loading import updates
from headrace.datasets.loading.stream import Stream
from headrace.datasets.sources.base import Source
from headrace.datasets.transforms.plan import Plan
from headrace.models.architecture import describe_architecture
from headrace.models.checkpoint import make_checkpoint
from headrace.models.classifier import Classifier
from headrace.models.layers import freeze
from headrace.models.module_paths import freeze_before
from headrace.models.transformers_format import TransformersClassifier
from headrace.objectives.base import Objective, state_beside_model
from headrace.objectives.mixing import Mixing
from headrace.objectives.program import Program
from headrace.train.callbacks.base import State
from headrace.train.data import RunData
from headrace.train.evaluation import evaluate
from headrace.train.meter import Diverged
from headrace.train.request import Parts
from headrace.train.resuming import storable
from headrace.train.schedule import Schedule
from headrace.train.scores import Scores
from headrace.train.teaching import shared_size

SIZE_MULTIPLE = 8


@dataclass
class Job:
    config: Config
    parts: Parts
    device: Device
    data: RunData
    model: nn.Module
    objective: Objective
    schedules: Sequence[Schedule]
    fingerprints: Mapping[str, Any]
    run_id: str
    has_trained_head: bool = False
    suspects: list[dict[str, Any]] = field(default_factory=list)
    """Training images whose labels the linear probe doubts, the most doubtful first."""
    cautions: Sequence[str] = ()
    """Why its validation scores may be too high."""
    _streams: dict[object, Stream] = field(default_factory=dict)

    @functools.cached_property
    def stored_config(self) -> Config:
        return replace(self.config, **{k: storable(v) for k, v in vars(self.config).items()})

    @property
    def reads_each_loss(self) -> bool:
        """For a user's callbacks, and so that a rank that outlives another has them all."""
        return bool(self.parts.callbacks) or not self.device.is_asynchronous

    def stream(self, schedule: Schedule, epoch: int) -> Stream:
        """The same object for as long as the image size stays."""
        phase, source = schedule.phase, self.data.trained_on
        height, width = schedule.image_size(epoch, _size_multiple(self.model))
        if self.parts.teacher:
            height, width = shared_size((height, width), phase.config, self.parts.teacher)
        key = phase.name, height, width
        if key not in self._streams:
            if self.parts.pipeline is not None and not phase.fine_tuning:
                plan = Plan(self.parts.pipeline, source.applied_steps, phase.config.reduced_decode)
                stream = updates.make_stream(phase.config.spec(LoadingSpec), source, plan, True)
            else:
                sized = replace(phase.config, image_size=height if height == width else key[1:])
                stream = factory.make_stream(sized, source, True, phase.fine_tuning)
            self._streams[key] = stream
        return self._streams[key]

    def program(self, phase: Phase) -> Program:
        c = phase.config
        frozen = freeze(self.model, c.freeze)
        if phase.fine_tuning and c.fine_tune_first_trainable_layer:
            frozen += freeze_before(self.model, c.fine_tune_first_trainable_layer)
        mixing = Mixing.of(c.spec(ObjectiveSpec), c.seed)
        takes_rows = mixing or (self.parts.objective is None and self.parts.loss is None)
        columns = len(self.data.train.classes) + (self.data.with_unlabelled is not None)
        classes = columns if takes_rows else None
        classifier = Classifier(self.model, c.spec(PreprocessingSpec))
        return Program(self.objective, classifier, mixing, classes, frozen, c.frozen_batchnorm)

    def classifier(self) -> Classifier:
        return Classifier(self.model, self.config.spec(PreprocessingSpec))

    def score(
        self,
        source: Source,
        weights: Mapping[str, torch.Tensor] | None,
        should_stop: Callable[[], bool],
    ) -> Scores:
        """Of these weights, or else of the model's own."""
        with self.holding(weights):
            return evaluate(self.device, self.classifier(), self.config, source, should_stop)

    @contextlib.contextmanager
    def holding(self, weights: Mapping[str, torch.Tensor] | None) -> Iterator[None]:
        if weights is None:
            yield
            return
        self.device.collect()
        own = {key: value.to("cpu", copy=True) for key, value in self.model.state_dict().items()}
        self.model.load_state_dict(weights)
        try:
            yield
        finally:
            self.model.load_state_dict(own)

    def checkpoint(
        self, weights: Mapping[str, torch.Tensor], state: State, scores: Scores | None
    ) -> dict[str, Any]:
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise Diverged(
                f"The weights, and so the next loss, are not finite at step {state.step:,}."
            )
        return make_checkpoint(
            weights,
            self.stored_config,
            self.data.train.classes,
            multi_label=self.data.train.multi_label,
            step=state.step,
            epoch=state.epoch,
            validation=scores and scores.summary(),
            **self._architecture,
            **self.fingerprints,
        )

    def training_state(self) -> dict[str, Any]:
        callbacks = {name: each.state_dict() for name, each in self.parts.named_callbacks().items()}
        return {
            "run_id": self.run_id,
            "objective": state_beside_model(self.objective),
            "callbacks": {name: state for name, state in callbacks.items() if state},
            "suspects": self.suspects,
            "cautions": list(self.cautions),
            "parts": self.parts.given(),
        }

    @functools.cached_property
    def _architecture(self) -> dict[str, Any]:
        """Settings describe any model but the caller's own module, and one from the model hub."""
        if isinstance(self.model, TransformersClassifier):
            return {"architecture": {"transformers": self.model.architecture}}
        if self.parts.model is None:
            return {}
        return {"architecture": describe_architecture(self.model)}


def _size_multiple(model: nn.Module) -> int:
    """A ViT takes whole patches, which its first layer cuts out."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    return max(first.stride[0], SIZE_MULTIPLE) if first else SIZE_MULTIPLE
