"""Whether a model that a run learns from may have trained on the images that the run holds out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.fingerprints import differences
from headrace.evaluation.trained import Trained
from headrace.models.weights import WeightsFile

SPLIT_SETTINGS = ("data_path", "holdout", "holdout_by", "group_column", "folds")


def cautions_about_holdout(
    spec: DataSpec,
    classes: Sequence[str],
    dataset: Mapping[str, Any],
    weights: WeightsFile | None,
    models: Mapping[str, Trained],
) -> Iterator[str]:
    """`dataset` is the fingerprint of this run's training set."""
    earlier: list[tuple[str, Mapping[str, Any], Sequence[str], Mapping[str, Any] | None]] = []
    if weights and weights.settings:
        content = weights.content
        earlier.append((weights.path, weights.settings, content["classes"], content.get("dataset")))
    for role, model in models.items():
        if model.config.run_dir:  # and not a published model
            earlier.append((f"The {role}", vars(model.config), model.task.classes, model.dataset))
    for name, settings, known, trained_on in earlier:
        is_same = trained_on and "images" not in differences(trained_on, dataset)
        if {*known} & {*classes} and not is_same and _may_have_shifted(spec, settings):
            yield (
                f"{name} was trained on another selection of images. If it saw some that are now "
                "held out, the score is too high. A val/ folder, or its own holdout and "
                "group_column, keeps them apart."
            )


def _may_have_shifted(spec: DataSpec, settings: Mapping[str, Any]) -> bool:
    """The same share of the same folder, held out by name, keeps its members."""
    is_same = all(settings.get(name) == getattr(spec, name) for name in SPLIT_SETTINGS)
    return not (is_same and spec.holdout_by == "name" and not spec.folds and not spec.group_column)
