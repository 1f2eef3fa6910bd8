"""A run's parts, put together from settings that are final before anything is built."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from headrace.backends.cpu import CpuDevice
from headrace.backends.device import Device
from headrace.config.checks import check_new_run, settings_for_task
from headrace.config.model_names import is_transformers_model, model_file
from headrace.config.phases import Phase, phases_of
from headrace.config.sections.data import SYNTHETIC_DATA, DataSpec
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.model import ModelSpec
from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.preprocessing import PreprocessingSettings, PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets.loading import updates
from headrace.datasets.loading.stream import Stream
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.correction_copies import with_earlier_copies
from headrace.datasets.transforms.plan import Plan
from headrace.datasets.transforms.presets import make_plan
from headrace.errors import SettingsError
from headrace.evaluation.calibration import Calibration, fit_calibration
from headrace.evaluation.frozen import FrozenModel
from headrace.evaluation.inference import evaluate
from headrace.evaluation.trained import Trained, starting_model
from headrace.models.architecture import describe_architecture
from headrace.models.checkpoint import restored_model
from headrace.models.classifier import Classifier
from headrace.models.layers import freeze
from headrace.models.module_paths import find_modules, freeze_before
from headrace.models.recompute import kept_modules
from headrace.models.transformers_format import TransformersClassifier
from headrace.models.weights import WeightsFile, open_weights, with_weights_preprocessing
from headrace.objectives.base import Objective, restore_objective
from headrace.objectives.mixing import Mixing
from headrace.objectives.program import Program
from headrace.objectives.supervised import Supervised
from headrace.tasks import stored_task
from headrace.tasks.base import Scores, Task
from headrace.train.checkpoint import resuming
from headrace.train.checkpoint.state import TrainState
from headrace.train.distillation import supervision_for
from headrace.train.schedule import Schedule, schedules_of
from headrace.train.setup.automatic import choose_settings, starting_settings
from headrace.train.setup.continuing import earlier_settings
from headrace.train.setup.data import RunData, open_run_data
from headrace.train.setup.initialisation import start_at_prior, whiten_stem
from headrace.train.setup.leaks import cautions_about_holdout
from headrace.train.setup.pipeline import adopt_pipeline
from headrace.train.setup.request import Overrides, Request
from headrace.train.supervision import Supervision

log = logging.getLogger(__name__)

PATH_SETTINGS = ("data_path", "weights", "continue_from", "run_dir", "unlabeled_path")
SIZE_MULTIPLE = 8


@dataclass(frozen=True)
class TrainingSetup:
    config: Config
    overrides: Overrides
    device: Device
    data: RunData
    task: Task
    supervision: Supervision
    trained_on: Source
    """The training set as the objective takes it, with any images that `supervision` adds."""
    schedules: Sequence[Schedule]
    model: nn.Module
    has_trained_head: bool
    objective: Objective
    provenance: Mapping[str, Any]
    """What every checkpoint says of the data and the architecture."""
    state: TrainState
    _streams: dict[object, Stream] = field(default_factory=dict)

    def image_size(self, schedule: Schedule, epoch: int) -> tuple[int, int]:
        return schedule.image_size(epoch, _size_multiple(self.model))

    def stream(self, schedule: Schedule, epoch: int) -> Stream:
        """The same object for as long as the image size stays."""
        phase, source = schedule.phase, self.trained_on
        spec = phase.config.spec(PreprocessingSpec)
        size = self.image_size(schedule, epoch)
        height, width = self.supervision.decoded_size(replace(spec, image_size=size))
        key = phase.name, height, width
        if key not in self._streams:
            if self.overrides.pipeline is not None and not phase.fine_tuning:
                plan = Plan(self.overrides.pipeline, source.applied_steps, spec.reduced_decode)
            else:
                sized = replace(spec, image_size=height if height == width else (height, width))
                plan = make_plan(sized, not phase.fine_tuning, source.applied_steps)
            loading = phase.config.spec(LoadingSpec)
            self._streams[key] = updates.make_stream(loading, source, plan, train=True)
        return self._streams[key]

    def start_phase(self, schedule: Schedule, epoch: int) -> None:
        phase, c = schedule.phase, schedule.phase.config
        frozen = freeze(self.model, c.freeze)
        if phase.fine_tuning and c.fine_tune_first_trainable_layer:
            frozen += freeze_before(self.model, c.fine_tune_first_trainable_layer)
        mixing = Mixing.of(c.spec(ObjectiveSpec), c.seed)
        columns = len(self.trained_on.classes) if mixing or not self.overrides.has_loss else None
        classifier = Classifier(self.model, c.spec(PreprocessingSpec))
        program = Program(self.objective, classifier, mixing, columns, frozen, c.frozen_batchnorm)
        self.device.start_phase(program, c.spec(ExecutionSpec), self.stream(schedule, epoch))

    @property
    def trained(self) -> Trained:
        """The model as it is now."""
        classifier = Classifier(self.model, self.config.spec(PreprocessingSpec))
        return Trained(classifier, self.config, self.task)

    @property
    def python_device(self) -> Device:
        """The run's own, if it can run any module."""
        if self.device.capabilities.python:
            return self.device
        return CpuDevice(self.config.spec(ExecutionSpec), self.device.cluster)

    @functools.cached_property
    def frozen(self) -> FrozenModel:
        """The model before any update."""
        return FrozenModel(self.python_device, self.trained, self.data.train)

    def score(
        self, source: Source, weights: Mapping[str, Tensor] | None, should_stop: Callable[[], bool]
    ) -> Scores:
        """Of these weights, or else of the model's own. Validation's are as once calibrated."""
        is_probe, calibrates = (
            self.config.linear_probe and not self.state.step,
            self.config.calibrate,
        )
        with self.holding(weights):
            if is_probe and self.device.capabilities.python:
                scores = self.frozen.evaluate(source, should_stop)
            else:
                scores = evaluate(self.device, self.trained, source, should_stop, calibrates)
        if calibrates and source is self.data.validation:
            return self.calibration(scores, self.state.step).applied_to(
                scores, self.config.threshold
            )
        return scores

    def calibration(self, scores: Scores | None, step: int, scales: bool = True) -> Calibration:
        """For the weights of `step`, which have these validation scores. Every rank calls this."""
        is_set = "threshold" in self.state.stated or self.config.threshold != Config.threshold
        probe = {} if step else self.state.probe
        return self.device.cluster.broadcast(
            fit_calibration(self.task, scores, probe, scales, is_set)
        )

    @contextlib.contextmanager
    def holding(self, weights: Mapping[str, Tensor] | None) -> Iterator[None]:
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


class Inputs(NamedTuple):
    """The final settings, and what had to be opened to resolve them."""

    config: Config
    overrides: Overrides
    data: RunData
    task: Task
    supervision: Supervision
    weights: WeightsFile | None
    cautions: list[str]


def set_up(
    request: Request, overrides: Overrides, device: Device, checkpoint: Mapping[str, Any] | None
) -> TrainingSetup:
    """`checkpoint` is the one to resume, if there is one."""
    stated = [] if checkpoint else sorted(request.stated)
    state = TrainState(overrides=overrides.given(), stated=stated)
    if checkpoint:
        state.load_state_dict(checkpoint)
        resuming.require_same_overrides(overrides.given(), state.overrides)
    config, overrides, data, task, supervision, weights, cautions = resolve(
        request, overrides, device, checkpoint
    )

    trained_on = supervision.extend(task.targets(data.train), data.splits, data.withheld)
    schedules = _schedules(phases_of(config), trained_on, device.updates_per_call)
    provenance = {
        **resuming.fingerprints(
            data.train, data.validation, schedules[0].steps_per_epoch, checkpoint
        ),
        **supervision.fingerprints(checkpoint),
    }
    if cautions:
        state.cautions = cautions
    elif data.held_out and not checkpoint:
        seen = task.classes, provenance["dataset"], weights, supervision.models
        state.cautions = list(cautions_about_holdout(config.spec(DataSpec), *seen))
    for caution in (each for each in state.cautions if each not in cautions):
        log.warning(caution)

    spec, view = config.spec(ModelSpec), config.spec(PreprocessingSpec)
    model, has_head = overrides.model, bool(checkpoint)
    if checkpoint:
        model = restored_model(spec, checkpoint, f"The checkpoint in {config.run_dir}", model)
    elif model is None:
        model, has_head = starting_model(spec, task, weights)
        if not weights:
            whiten_stem(model, data.train, view)
        if config.bce_loss and not has_head:
            start_at_prior(model)
    provenance.update(_architecture(model, is_given=overrides.model is not None))
    # A misspelt module should fail now, and not when its phase begins.
    kept_modules(model, config.recompute_mode, config.recompute_checkpoints)
    if config.fine_tune_first_trainable_layer:
        find_modules(
            model, config.fine_tune_first_trainable_layer, "fine_tune_first_trainable_layer"
        )

    balance = config.class_balance == "loss"
    if overrides.has_loss:
        objective = _own_objective(overrides, model, task, config.label_smoothing, balance)
    else:
        loss = task.loss(data.train, config.spec(ObjectiveSpec), balance)
        objective = supervision.objective(loss, len(task.classes), Classifier(model, view), view)
    if checkpoint:
        restore_objective(objective, state.objective)
    return TrainingSetup(
        config,
        overrides,
        device,
        data,
        task,
        supervision,
        trained_on,
        schedules,
        model,
        has_head,
        objective,
        provenance,
        state,
    )


def resolve(
    request: Request, overrides: Overrides, device: Device, checkpoint: Mapping[str, Any] | None
) -> Inputs:
    """Settings that the user left open come from, in turn: the run that is resumed, the
    supervision, the starting weights' pixel settings, the data, the caller's pipeline, the
    starting weights' preprocessing, and the device."""
    config = replace(request.config, **_absolute_paths(vars(request.config)))
    if checkpoint:
        config = resuming.continued_settings(config, request.stated, checkpoint)
        config = with_earlier_copies(config, Path(config.run_dir or ""))
    else:
        check_new_run(config)
    weights = None if checkpoint else request.weights or open_weights(config.weights)
    runs_python = device.capabilities.python
    supervision = supervision_for(
        config.spec(ObjectiveSpec), config.classes, overrides.has_loss, runs_python
    )
    if overrides.objective is not None and not runs_python:
        raise SettingsError(
            "An objective of your own needs Python between the updates, which an IPU runs on its "
            "own. Set device to cuda or cpu."
        )
    stated = {*request.stated, *getattr(overrides.train_set, "stated_pixels", ())}
    imposed = (
        {} if checkpoint else starting_settings(config.spec(ModelSpec), stated, overrides, weights)
    )
    imposed.update({} if checkpoint else supervision.settings(stated))
    cautions: list[str] = []
    if config.continue_from and weights:
        earlier, cautions = earlier_settings(config.spec(DataSpec), request.stated, weights)
        imposed.update(earlier)
    automatic = tuple(name for name in config.auto_settings if name not in imposed)
    config = replace(config, auto_settings=automatic, **imposed)

    # Synthetic data is as large as the model's input, and as long as so many updates.
    is_synthetic = config.data in SYNTHETIC_DATA
    sized = device.resolve(with_weights_preprocessing(config, weights)) if is_synthetic else config
    given = overrides.train_set
    if given is None and not config.earlier_data:
        given = supervision.training_set(config.spec(DataSpec), device, checkpoint)
    cautions += supervision.cautions
    for caution in cautions:  # before any error that they explain
        log.warning(caution)
    data = open_run_data(sized, replace(overrides, train_set=given), resuming=bool(checkpoint))
    task = supervision.task(data.train)
    start = checkpoint or (weights.content if weights and weights.settings else None)
    if start and config.continue_from and not config.teacher:  # its head keeps its units
        task = stored_task(start).with_baseline_of(data.train)
    data, found = data.aligned(task), dict(data.resolved)
    found.update(settings_for_task(task.name, vars(config), request.stated))
    if overrides.pipeline is not None:
        spec = config.spec(PreprocessingSettings)
        adopted, pipeline = adopt_pipeline(spec, request.stated, overrides.pipeline, data.train)
        overrides = replace(overrides, pipeline=pipeline)
        found.update(adopted)

    config = with_weights_preprocessing(replace(config, **found), weights, overrides.model)
    known = data.train, task, overrides, supervision, weights
    chosen = {} if checkpoint else choose_settings(config, *known)
    final = device.resolve(replace(config, auto_settings=(), fallback_model=None, **chosen))
    return Inputs(final, overrides, data, task, supervision, weights, cautions)


def _absolute_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """So that the run's checkpoints and config.yaml work from any folder."""
    local = [n for n in PATH_SETTINGS if settings[n] and ":" not in settings[n].split("/")[0]]
    # A table that is not here is inside the dataset, and such a teacher is on the model hub.
    maybe = "labels", "corrections", "teacher"
    local += [name for name in maybe if settings[name] and os.path.exists(settings[name])]
    model = settings["model"]
    if model_file(model) or (is_transformers_model(model) and os.path.isdir(model)):
        local.append("model")
    return {name: os.path.abspath(settings[name]) for name in local}


def _schedules(phases: Sequence[Phase], source: Source, updates_per_call: int) -> list[Schedule]:
    for phase in phases:
        if phase.config.epochs or phase.config.training_steps:
            updates.require_one_update(phase.config, source, updates_per_call)
    return schedules_of(phases, len(source), updates_per_call)


def _own_objective(
    overrides: Overrides, model: nn.Module, task: Task, smoothing: float, balance: bool
) -> Objective:
    unused = [
        name for name, on in (("label_smoothing", smoothing), ("class_balance", balance)) if on
    ]
    if unused:
        log.info(f"Not used with a loss of your own: {', '.join(unused)}.")
    if overrides.objective is None:
        assert overrides.loss is not None
        return Supervised(model, len(task.classes), overrides.loss)
    if not hasattr(overrides.objective, "model"):
        overrides.objective.model = model
    return overrides.objective


def _architecture(model: nn.Module, is_given: bool) -> dict[str, Any]:
    """Settings describe any model but the caller's own module, and one from the model hub."""
    if isinstance(model, TransformersClassifier):
        return {"architecture": {"transformers": model.architecture}}
    return {"architecture": describe_architecture(model)} if is_given else {}


def _size_multiple(model: nn.Module) -> int:
    """A ViT takes whole patches, which its first layer cuts out."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    return max(first.stride[0], SIZE_MULTIPLE) if first else SIZE_MULTIPLE
