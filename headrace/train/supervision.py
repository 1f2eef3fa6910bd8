"""What a model learns from. This base class is the training set's labels alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from headrace.backends.device import Device
from headrace.config.sections.data import DataSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.sources.base import Source
from headrace.evaluation.trained import Trained
from headrace.models.classifier import Classifier
from headrace.objectives.base import Objective
from headrace.objectives.supervised import Supervised
from headrace.tasks import task_for
from headrace.tasks.base import Loss, Task


class Supervision:
    models: Mapping[str, Trained] = {}
    """By role, the other models that the run learns from."""
    role = "model"
    """That of the run's own."""
    cautions: Sequence[str] = ()
    """Why the run's scores may be too high."""

    def settings(self, stated: Collection[str]) -> dict[str, Any]:
        """Those that it decides for a new run."""
        return {}

    def training_set(
        self, spec: DataSpec, device: Device, checkpoint: Mapping[str, Any] | None
    ) -> Source | None:
        """The run's images, if they came with no labels and it has labelled them itself."""
        return None

    def task(self, training_set: Source) -> Task:
        return task_for(training_set)

    def extend(
        self, labelled: Source, known: Sequence[Source], withheld: Callable[[], Sequence[Source]]
    ) -> Source:
        """The images to train on. `known` are the run's splits, and none may be `withheld`."""
        return labelled

    def decoded_size(self, spec: PreprocessingSpec) -> tuple[int, int]:
        """That of the training images, for a model that takes `spec`."""
        return spec.size

    def objective(
        self, loss: Loss, width: int, classifier: Classifier, spec: PreprocessingSpec
    ) -> Objective:
        return Supervised(classifier.model, width, loss)

    def fingerprints(self, checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
        """Its keys for a checkpoint, checked against the one that is being resumed."""
        return {}
