"""Learning from a teacher: its view of the images, its classes, and unlabelled images."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec, size_text
from headrace.config.settings import names_in
from headrace.datasets.decode.pillow import decode
from headrace.datasets.sources.base import Source, with_pixels
from headrace.datasets.sources.duplicates import resembles
from headrace.datasets.sources.files import FileList
from headrace.datasets.sources.fingerprints import differences
from headrace.datasets.transforms.pipeline import parse_step
from headrace.errors import CorruptImage, DatasetError, SettingsError, some_of
from headrace.export.classifier import load_classifier
from headrace.export.optimized import OptimizedModel
from headrace.models.classifier import Classifier
from headrace.objectives.base import Objective
from headrace.objectives.distillation import Distillation
from headrace.tasks.base import Loss, Task
from headrace.train.supervision import Supervision

log = logging.getLogger(__name__)

MOST_DISTORTION = 1.35
"""Between the two models' aspect ratios. Rounding their sides to whole strides stays within it."""


def supervision_for(spec: ObjectiveSpec, has_own_loss: bool, runs_python: bool) -> Supervision:
    if not spec.teacher and (spec.unlabeled_path or spec.teacher_weight):
        raise SettingsError(
            "This needs a teacher. Give a run, a checkpoint or an export as --teacher PATH; or set "
            "--teacher-weight 0, with no unlabeled_path, to train without one."
        )
    if spec.teacher and has_own_loss:
        raise SettingsError("A teacher brings its own loss. Leave out loss and objective.")
    if spec.teacher and not runs_python:
        raise SettingsError(
            "A teacher needs Python between the updates, which an IPU runs on its own. "
            "Set device to cuda or cpu."
        )
    return Teacher(spec.teacher, spec) if spec.teacher else Supervision()


class Teacher(Supervision):
    role = "student"

    def __init__(self, path: str, spec: ObjectiveSpec) -> None:
        teacher = load_classifier(path)
        device = "auto" if isinstance(teacher.classifier, Classifier) else "cpu"
        teacher.config = replace(teacher.config, device=device, workers=None)
        self._teacher, self._spec, self.models = teacher, spec, {"teacher": teacher}
        self._extended: Source | None = None

    def settings(self, stated: Collection[str]) -> dict[str, Any]:
        """One decode serves both models, so the student takes the teacher's pixels and framing."""
        own = {name: getattr(self._teacher.config, name) for name in names_in(PixelSpec)}
        own["resize_mode"] = self._teacher.preprocessing.resize_mode
        return {name: value for name, value in own.items() if name not in stated}

    def task(self, training_set: Source) -> Task:
        task = self._teacher.task
        missing = [name for name in training_set.classes if name not in task.classes]
        if missing or task.name != training_set.task:
            problem = f"does not know {some_of(missing)}"
            if task.name != training_set.task:
                problem = f"is for the task {task.name}, and not {training_set.task}"
            raise DatasetError(
                f"The teacher {problem}. Give one that was trained on {training_set.path}'s labels."
            )
        return task.with_baseline_of(task.align(training_set))

    def extend(
        self, labelled: Source, known: Sequence[Source], withheld: Callable[[], Sequence[Source]]
    ) -> Source:
        if not self._spec.unlabeled_path:
            return labelled
        extra = with_pixels(FileList([self._spec.unlabeled_path]), labelled.pixels)
        unseen = _unseen(extra, known, withheld())
        self._extended = WithUnlabelled(labelled, unseen)
        return self._extended

    def decoded_size(self, spec: PreprocessingSpec) -> tuple[int, int]:
        """Large enough for both models, and then shrunk for each."""
        size, taught = spec.size, self._teacher.preprocessing.size
        if spec.resize_mode == "squash":
            return max(size[0], taught[0]), max(size[1], taught[1])
        scale = max(taught[0] / size[0], taught[1] / size[1], 1)
        return round(size[0] * scale), round(size[1] * scale)

    def objective(
        self, loss: Loss, width: int, classifier: Classifier, spec: PreprocessingSpec
    ) -> Objective:
        size, taught = spec.size, self._teacher.preprocessing.size
        stretch = size[0] * taught[1] / (size[1] * taught[0])
        if spec.resize_mode != "squash" and max(stretch, 1 / stretch) > MOST_DISTORTION:
            raise SettingsError(
                f"The student's image_size is {size_text(size)} and the teacher's "
                f"{size_text(taught)}, so with resize_mode {spec.resize_mode} the teacher would "
                "see distorted images. Give an image_size of the teacher's shape."
            )
        weight = 0.5 if self._spec.teacher_weight is None else self._spec.teacher_weight
        teacher, temperature = self._teacher.classifier, self._spec.teacher_temperature
        return Distillation(loss, width, classifier, teacher, (size, taught), weight, temperature)

    def fingerprints(self, checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
        module, digest = self._teacher.classifier, hashlib.sha256()
        if isinstance(module, OptimizedModel):
            digest.update(ascii(sorted(module.manifest["files"].items())).encode())
        for tensor in module.state_dict().values():
            digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
        images = self._extended and self._extended.fingerprint()["images"]
        now = {"weights": digest.hexdigest(), "unlabelled images": images}
        then = (checkpoint.get("teacher") or {"weights": None}) if checkpoint else now
        for what in differences(then, now):
            raise SettingsError(
                f"Cannot resume with a teacher that differs from the run's in its {what}. Give the "
                "original."
            )
        return {"teacher": now}


class WithUnlabelled(Source):
    """A training set and further images, which are marked by one more class or column."""

    def __init__(self, labelled: Source, unlabelled: Source) -> None:
        self._parts = labelled, unlabelled
        self.format, self.path = labelled.format, labelled.path
        self.classes = [*labelled.classes, "unlabelled"]
        self.pixels, self.thread_safe = labelled.pixels, labelled.thread_safe
        count, mark = len(unlabelled), len(labelled.classes)
        if labelled.labels.ndim == 2:
            self.labels = np.pad(labelled.labels, ((0, count), (0, 1)))
            self.labels[len(labelled) :, mark] = 1
        else:
            self.labels = np.pad(labelled.labels, (0, count), constant_values=mark)

    def name(self, index: int) -> str:
        first, second = self._parts
        return first.name(index) if index < len(first) else second.name(index - len(first))

    def read(self, indices: np.ndarray) -> list[Any]:
        first, second = self._parts
        is_first = indices < len(first)
        own = iter(first.read(indices[is_first]) if is_first.any() else ())
        others = iter(() if is_first.all() else second.read(indices[~is_first] - len(first)))
        return [next(own if each else others) for each in is_first]


class AsPacked(Source):
    """Original images after the steps that a pack's have had, so that the two can be compared."""

    def __init__(self, originals: Source, steps: Sequence[str]) -> None:
        self._originals, self._steps = originals, list(filter(None, map(parse_step, steps)))
        self.classes, self.labels = originals.classes, originals.labels

    def read(self, indices: np.ndarray) -> list[Any]:
        return list(map(self._packed, self._originals.read(indices)))

    def _packed(self, stored: Any) -> Any:
        try:
            image = decode(stored, self._originals.pixels)
        except CorruptImage as error:
            return error
        for step in self._steps:
            image = step(image)
        return np.asarray(image)


def _unseen(extra: Source, known: Sequence[Source], withheld: Sequence[Source]) -> Source:
    """Without the files of the dataset itself, and any that show one of the `withheld` images."""
    names = {
        os.path.realpath(source.name(index))
        for source in (*known, *withheld)
        for index in range(len(source))
    }
    new = extra.subset([os.path.realpath(extra.name(n)) not in names for n in range(len(extra))])
    leaks = np.zeros(len(new), bool)
    for steps in {source.applied_steps for source in withheld if len(new)}:
        alike = [source for source in withheld if source.applied_steps == steps]
        leaks |= resembles(AsPacked(new, steps) if steps else new, alike)
    log.info(
        f"{(~leaks).sum():,} unlabelled images join the training set. {len(extra) - len(new):,} "
        f"are in the dataset already, and {leaks.sum():,} duplicate images that it holds out."
    )
    return new.subset(~leaks)
