"""How fast a recipe's input pipeline and its model are, each without the other."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from headrace.backends import open_device
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.model import ModelSpec
from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.config.settings import Config
from headrace.datasets import factory
from headrace.datasets.loading.stream import Stream
from headrace.datasets.loading.updates import make_loader
from headrace.models.classifier import Classifier
from headrace.models.factory import create_model
from headrace.objectives.mixing import Mixing
from headrace.objectives.program import Program
from headrace.objectives.supervised import Supervised
from headrace.tasks import task_for

HEADROOM = 1.2
MOST_MICRO_BATCHES = 2


def input_speed(spec: LoadingSpec, stream: Stream, seconds: float) -> float:
    """Images per second, with nothing consuming them."""
    with make_loader(spec, stream, 0, 1, drop_last=False) as loader:
        batches = itertools.chain.from_iterable(map(loader.micro_batches, itertools.count()))
        return _rate((len(batch.labels) for batch in batches), seconds)


def model_speed(config: Config, seconds: float) -> tuple[float, str]:
    """Images per second on one device that never waits for data, and that device's name."""
    config = replace(config, data="synthetic", data_path=None, replicas=1, iterations=1)
    with open_device(config.spec(ExecutionSpec)) as device:
        if device.capabilities.python:  # a whole update can take a CPU many minutes
            fewer = min(config.gradient_accumulation, MOST_MICRO_BATCHES)
            config = replace(config, gradient_accumulation=fewer)
        stream = factory.make_stream(config, factory.open_data(config).split("train"), train=True)
        classes = len(stream.source.classes)
        model = create_model(config.spec(ModelSpec), classes)
        spec = config.spec(ObjectiveSpec)
        loss = task_for(stream.source).loss(stream.source, spec, balance=False)
        objective = Supervised(model, classes, loss)
        classifier = Classifier(model, config.spec(PreprocessingSpec))
        mixing = Mixing.of(spec, config.seed)
        program = Program(objective, classifier, mixing, classes, (), config.frozen_batchnorm)
        device.start_phase(program, config.spec(ExecutionSpec), stream)
        device.start_epoch(stream, 0, 0)
        calls = (device.train(0.0, 1.0).cpu() for _ in itertools.count())
        return _rate((len(c) * config.global_batch_size for c in calls), seconds), device.name


def workers_needed(input_rate: float, busy_workers: int, model_rate: float) -> int:
    return max(math.ceil(HEADROOM * model_rate / (input_rate / max(busy_workers, 1))), 1)


def _rate(counts: Iterator[int], seconds: float) -> float:
    """After a warm-up of a fifth of the time."""
    for duration in (seconds / 5, seconds):
        began, total = time.perf_counter(), next(counts)
        while time.perf_counter() - began < duration:
            total += next(counts)
    return total / (time.perf_counter() - began)
