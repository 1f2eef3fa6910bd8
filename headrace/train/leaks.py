"""Whether a model that a run learns from may have trained on the images that the run holds out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headrace.config.settings import Config
from headrace.datasets.sources.fingerprints import differences
from headrace.models.checkpoint import Trained
from headrace.models.weights import WeightsFile

SPLIT_SETTINGS = ("data_path", "holdout", "holdout_by", "group_column", "folds")


def cautions_about_holdout(
    config: Config,
    classes: Sequence[str],
    dataset: Mapping[str, Any],
    weights: WeightsFile | None,
    teacher: Trained | None,
) -> Iterator[str]:
    """`dataset` is the fingerprint of this run's training set."""
    earlier: list[tuple[str, Mapping[str, Any], Sequence[str], Mapping[str, Any] | None]] = []
    if weights and weights.settings:
        content = weights.content
        earlier.append((weights.path, weights.settings, content["classes"], content.get("dataset")))
    if teacher:
        earlier.append(("The teacher", vars(teacher.config), teacher.classes, teacher.dataset))
    for name, settings, known, trained_on in earlier:
        is_same = trained_on and "images" not in differences(trained_on, dataset)
        if {*known} & {*classes} and not is_same and _may_have_shifted(config, settings):
            yield (
                f"{name} was trained on another selection of images. If it saw some that are now "
                "held out, the score is too high. A val/ folder, or its own holdout and "
                "group_column, keeps them apart."
            )


def _may_have_shifted(config: Config, settings: Mapping[str, Any]) -> bool:
    """The same share of the same folder, held out by name, keeps its members."""
    is_same = all(settings.get(name) == getattr(config, name) for name in SPLIT_SETTINGS)
    return not (
        is_same and config.holdout_by == "name" and not config.folds and not config.group_column
    )
