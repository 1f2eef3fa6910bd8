"""A trained model, ready to use from Python."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from headrace.api.prediction import assess
from headrace.api.splits import as_trained
from headrace.api.trained import open_trained, with_stated
from headrace.api.validation import validate
from headrace.config.sections.pixels import PixelSpec
from headrace.config.values import parse_settings
from headrace.datasets.decode.pillow import APPLIED, like_its_file
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.map_style import MapSource
from headrace.datasets.transforms.pipeline import Pipeline
from headrace.datasets.transforms.presets import make_pipeline
from headrace.errors import CorruptImage, DatasetError, HeadraceError, SettingsError, counted
from headrace.evaluation import answers, inference
from headrace.evaluation.features import features_of
from headrace.evaluation.heat_maps import HeatMap, explain
from headrace.evaluation.trained import Trained
from headrace.models.classifier import Classifier


class Model:
    """`load_model` makes one. Its methods run in the calling process alone, even under a launcher.

    `images` is a list of paths, PIL images, uint8 arrays or encoded bytes; one of those; or a
    dataset from `open_dataset`. A corrupt one raises an error, so a row is never a guess; only
    `classify` has a status for it.
    """

    def __init__(self, trained: Trained) -> None:
        self.trained = trained
        self.task, self.classes = trained.task.name, list(trained.task.classes)
        self.multi_label = trained.task.stored()["multi_label"]
        threshold = trained.threshold
        self.threshold = np.array(threshold) if isinstance(threshold, list) else threshold

    @property
    def classifier(self) -> nn.Module:
        """From uint8 images, (N, 3, H, W), to logits or to a regression's predictions."""
        return self.trained.task.in_label_units(self.trained.classifier)

    @property
    def module(self) -> nn.Module:
        """From a stack of what `pipeline` gives to the same: the plain model, or an export."""
        own = self.trained.classifier
        return self.trained.task.in_label_units(own.model if isinstance(own, Classifier) else own)

    @property
    def pipeline(self) -> Pipeline:
        """Validation's preprocessing of a PIL image. An export normalises for itself."""
        spec = self.trained.preprocessing
        spec = replace(
            spec,
            eight_bit_io=not isinstance(self.trained.classifier, Classifier),
            normalization_location="none" if spec.normalization_location == "none" else "host",
            precision="32.32",
        )
        return replace(make_pipeline(spec, augment=False), pixels=self._pixels)

    def predict(self, images: Any) -> np.ndarray:
        """Probabilities, (images, classes). A multi-label model's need not add up to 1.

        For regression, (images, targets) in the labels' units.
        """
        source = self._source(images)
        if source is None:
            return np.zeros((0, len(self.classes)), np.float32)

        def predictions(outputs: Tensor, _: object) -> dict[str, np.ndarray]:
            return {"values": self.trained.task.predictions(outputs).numpy()}

        with inference.device_for(self.trained, alone=True) as device:
            _, found = inference.infer(device, self._strict, source, predictions)
        return found["values"]

    def classify(self, images: Any, min_precision: float | None = None) -> list[answers.Answer]:
        """Each image's likeliest `label`, its `confidence`, and a `status`: "unreadable", "unknown"
        if it is unlike the training images, "uncertain" if answers so confident are not shown to
        be right `min_precision` of the time, or else "ok"."""
        answers.require_classes(self.trained, "classify")
        least, source = answers.least_confidence(self.trained, min_precision), self._source(images)
        if source is None:
            return []
        found = assess(self.trained, source, least, alone=True)
        rows = zip(*(found[name].tolist() for name in ("label", "confidence", "status")))
        return [
            answers.Answer(None, None, status)
            if status == answers.UNREADABLE
            else answers.Answer(self.classes[label], confidence, status)
            for label, confidence, status in rows
        ]

    def novelty(self, images: Any) -> np.ndarray:
        """(images,): higher is less like the training images."""
        source = self._source(images)
        if source is None:
            return np.zeros(0, np.float32)
        found = assess(self._strict, source, 0.0, alone=True)["novelty"]
        if np.isnan(found).all():
            raise HeadraceError(f"This model has no novelty score. {answers.NOT_CALIBRATED}")
        return found

    def embed(self, images: Any) -> np.ndarray:
        """What the model's head sees, (images, features)."""
        source = self._source(images)
        if source is None:
            return self.embed(Image.new("RGB", (1, 1)))[:0]
        with inference.device_for(self.trained, alone=True, python=True) as device:
            return features_of(device, self._strict, source).values

    def heat_map(self, image: Any, label: str | None = None) -> HeatMap:
        """Which parts of one image drove the prediction of `label`, or else of the likeliest."""
        source = self._source(image)
        if source is None or len(source) != 1 or label not in (None, *self.classes):
            raise SettingsError("heat_map takes one image, and perhaps one of the model's classes.")
        return explain(
            self.trained, source[0][0], None if label is None else self.classes.index(label)
        )

    def evaluate(
        self,
        path: str | os.PathLike[str] | None = None,
        split: str = "validation",
        *,
        report: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """What `headrace validate --json` prints, for the dataset at `path` or the run's own."""
        stated = parse_settings({**settings, **({} if path is None else {"data_path": path})})
        trained = with_stated(self.trained, stated)
        return validate(trained, stated, None if split == "validation" else split, report).summary

    def __repr__(self) -> str:
        outputs = counted(len(self.classes), "output")
        return f"Model({self.trained.config.model}, {self.task}, {outputs})"

    @property
    def _pixels(self) -> PixelSpec:
        return self.trained.config.spec(PixelSpec)

    @property
    def _strict(self) -> Trained:
        return replace(self.trained, config=replace(self.trained.config, max_damaged=0.0))

    def _source(self, images: Any) -> Source | None:
        if isinstance(images, Source):
            return as_trained(images, self.trained) if len(images) else None
        is_pixels = isinstance(images, np.ndarray) and images.dtype == np.uint8
        is_one = isinstance(images, (str, bytes)) or (is_pixels and images.ndim < 4)
        given = [images] if is_one or not isinstance(images, Iterable) else images
        pairs = [(self._as_stored(image), 0) for image in given]
        return as_trained(MapSource(pairs), self.trained) if pairs else None

    def _as_stored(self, image: Any) -> Any:
        if isinstance(image, (str, os.PathLike)):
            image = os.path.expanduser(image)
            if os.path.isdir(image):
                raise DatasetError(
                    f"{image} is a folder. Give a list of its files, or headrace.open_dataset(it)."
                )
            if not os.path.exists(image):
                raise DatasetError(f"{image} does not exist. Check the path.")
        if isinstance(image, Image.Image) and APPLIED not in image.info:
            stored = like_its_file(image, self._pixels)
            return image if isinstance(stored, CorruptImage) else stored
        return image


def load_model(
    path: str | os.PathLike[str], *, module: nn.Module | None = None, **settings: Any
) -> Model:
    """Open a run's folder (its best weights), a checkpoint or an export.

    With `classes=[...]`, `path` names a SigLIP or CLIP model, which becomes a zero-shot classifier.

    Preprocessing is that stored with the weights. `settings` are those of `headrace predict`,
    such as `device`, `micro_batch_size` and `threshold`. `module` takes the weights of one
    that was given to `fit`, where the checkpoint cannot rebuild it.
    """
    return Model(open_trained(os.fspath(path) or ".", parse_settings(settings), module))
