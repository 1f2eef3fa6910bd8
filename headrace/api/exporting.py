"""The images on which a classifier's export is calibrated and verified."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from headrace.api.splits import as_trained, dataset_for, holdout_has_shifted
from headrace.config.sections.data import SYNTHETIC_DATA, DataSpec
from headrace.datasets.sources.files import FileList
from headrace.datasets.unlabelled import unlabelled_folder
from headrace.evaluation.trained import Trained
from headrace.export.inputs.images import read_images
from headrace.export.inputs.samples import Data

log = logging.getLogger(__name__)

LABELLING = ("data_path", "labels", "label_pattern")


def verification_data(trained: Trained, stated: Mapping[str, Any], most: int) -> Data:
    config = trained.config
    if "data_path" in stated:
        path = unlabelled_folder(DataSpec(**{n: stated[n] for n in LABELLING if n in stated}), None)
    else:
        path = unlabelled_folder(config.spec(DataSpec), config.unlabeled_path)
    if path:
        return read_images(
            trained, as_trained(FileList([path]), trained), None, most, labelled=False
        )
    dataset = dataset_for(trained, stated)
    if holdout_has_shifted(trained, dataset, stated):
        log.warning(
            f"{dataset.path} holds out other images than in the run. They verify the export as "
            "well as any, but its scores may include images that the model trained on."
        )
    names = [name for name in ("train", "validation") if name in dataset.splits] or ["train"]
    first, scored = (as_trained(dataset.split(name), trained) for name in (names[0], names[-1]))
    labelled = dataset.spec.data not in SYNTHETIC_DATA
    if labelled:
        scored = trained.task.align(scored)
    else:
        log.warning("These images are synthetic. To verify on real ones, give --data-path.")
    if len(names) > 1:
        return read_images(trained, first, scored, most, labelled)
    return read_images(trained, scored, None, most, labelled)
