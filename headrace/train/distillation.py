"""Learning from a teacher: its view of the images, its classes, and unlabelled images."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.backends.device import Device
from headrace.config.model_names import ZERO_SHOT_MODEL
from headrace.config.sections.data import DataSpec
from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec, size_text
from headrace.config.settings import Config, names_in
from headrace.datasets.sources.base import Source, relabelled
from headrace.datasets.sources.fingerprints import differences
from headrace.datasets.sources.pixel_range import resolve_pixels
from headrace.datasets.unlabelled import UnlabelledFolder, unlabelled_folder, with_unlabelled
from headrace.errors import DatasetError, SettingsError, some_of
from headrace.evaluation.inference import infer
from headrace.evaluation.trained import load_pretrained
from headrace.export.classifier import load_classifier
from headrace.export.optimized import OptimizedModel
from headrace.models.classifier import Classifier
from headrace.models.zero_shot import ZeroShot
from headrace.objectives.base import Objective
from headrace.objectives.distillation import Distillation
from headrace.tasks.base import Loss, Task
from headrace.train.supervision import Supervision

log = logging.getLogger(__name__)

MOST_DISTORTION = 1.35
"""Between the two models' aspect ratios. Rounding their sides to whole strides stays within it."""


def supervision_for(
    spec: ObjectiveSpec, classes: tuple[str, ...], has_own_loss: bool, runs_python: bool
) -> Supervision:
    """With `classes`, the teacher is a zero-shot model."""
    if classes and not spec.teacher:
        raise SettingsError(
            f"classes is for a zero-shot teacher, such as --teacher {ZERO_SHOT_MODEL}. Give one, "
            "or leave classes out: a dataset names its own."
        )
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
    return Teacher(spec.teacher, spec, classes) if spec.teacher else Supervision()


class Teacher(Supervision):
    role = "student"

    def __init__(self, path: str, spec: ObjectiveSpec, classes: tuple[str, ...] = ()) -> None:
        if classes:
            teacher = load_pretrained(Config(model=path, pretrained=True, classes=classes))
        else:
            teacher = load_classifier(path)
        device = "auto" if isinstance(teacher.classifier, Classifier) else "cpu"
        teacher.config = replace(teacher.config, device=device, workers=None)
        self._teacher, self._spec, self.models = teacher, spec, {"teacher": teacher}
        self._extended: Source | None = None
        self._labels: Tensor | None = None
        self._extra_path = spec.unlabeled_path

    def settings(self, stated: Collection[str]) -> dict[str, Any]:
        """One decode serves both models, so the student takes the teacher's pixels and framing."""
        own = {name: getattr(self._teacher.config, name) for name in names_in(PixelSpec)}
        own["resize_mode"] = self._teacher.preprocessing.resize_mode
        return {name: value for name, value in own.items() if name not in stated}

    def training_set(
        self, spec: DataSpec, device: Device, checkpoint: Mapping[str, Any] | None
    ) -> Source | None:
        path, task = unlabelled_folder(spec, self._extra_path), self._teacher.task
        if not path:
            return None
        images = UnlabelledFolder(path)
        images.pixels = resolve_pixels(images, spec)
        self._extra_path = self._extra_path if spec.data_path else None
        # Another device might answer otherwise, so a resumed run takes the answers that it stored.
        self._labels = (checkpoint or {}).get("teacher_labels")
        if self._labels is None or len(self._labels) != len(images):
            log.info(f"The teacher labels the {len(images):,} images of {images.path}.")
            _, found = infer(device, self._teacher, images, lambda o, _: {"": task.likeliest(o)})
            self._labels = torch.from_numpy(found[""])
        images.classes, images.task = list(task.classes), task.name
        images.labels = self._labels.numpy()
        if (images.labels == images.labels[:1]).all():
            raise DatasetError(
                f"The teacher gives every image of {path} the same label, so there is nothing to "
                "learn. Give other classes, or another teacher."
            )
        self.cautions = [
            "The labels are the teacher's own, so the score says how well the student agrees with "
            "it, and so does min_precision. To learn how often it is right, validate it on "
            "labelled images."
        ]
        return relabelled(images, task.classes, range(len(task.classes)))  # in a source's types

    def task(self, training_set: Source) -> Task:
        task = self._teacher.task
        if task.name != training_set.task:
            raise DatasetError(
                f"The teacher is for the task {task.name}, and not {training_set.task}. Give "
                f"--task {task.name}, or another teacher."
            )
        if missing := [name for name in training_set.classes if name not in task.classes]:
            raise DatasetError(
                f"The teacher does not know {some_of(missing)}. Give one that knows "
                f"{training_set.path}'s labels. If those folders are not classes, give the path "
                "as --unlabeled-path, with no --data-path."
            )
        return task.with_baseline_of(task.align(training_set))

    def extend(
        self, labelled: Source, known: Sequence[Source], withheld: Callable[[], Sequence[Source]]
    ) -> Source:
        if not self._extra_path:
            return labelled
        self._extended = with_unlabelled(labelled, self._extra_path, known, withheld())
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
        # A zero-shot head follows from the classes, and its last bits from the machine.
        model = getattr(module, "model", None)
        for tensor in (
            (model.encoder if isinstance(model, ZeroShot) else module).state_dict().values()
        ):
            digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
        images = self._extended and self._extended.fingerprint()["images"]
        now = {"weights": digest.hexdigest(), "unlabelled images": images}
        then = (checkpoint.get("teacher") or {"weights": None}) if checkpoint else now
        for what in differences(then, now):
            raise SettingsError(
                f"Cannot resume with a teacher that differs from the run's in its {what}. Give the "
                "original."
            )
        return {
            "teacher": now,
            **({} if self._labels is None else {"teacher_labels": self._labels}),
        }
