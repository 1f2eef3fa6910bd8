"""`continue_from`: an earlier run's data and classes, and whether its classes were forgotten."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.backends.device import Device
from headrace.config.sections.data import READING, SELECTING, DataSpec
from headrace.config.settings import FIELDS
from headrace.datasets.factory import Dataset, has_data, open_earlier
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.fingerprints import has_images
from headrace.errors import DatasetError, SettingsError, some_of
from headrace.evaluation.frozen import FrozenModel
from headrace.evaluation.inference import evaluate
from headrace.evaluation.trained import Trained, load_trained, stored_config
from headrace.models.checkpoint import locate as locate_checkpoint
from headrace.models.weights import WeightsFile
from headrace.storage import locate
from headrace.tasks import stored_task
from headrace.tasks.base import Scores
from headrace.urls import without_secrets

log = logging.getLogger(__name__)

MACHINE_SETTINGS = ("workers", "engine", "max_damaged", "feature_cache", "cache_size")


def earlier_settings(
    spec: DataSpec, stated: Collection[str], run: WeightsFile
) -> tuple[dict[str, Any], list[str]]:
    """The settings that the earlier `run` decides, and cautions about its data."""
    if not run.settings:
        raise SettingsError(
            f"continue_from takes a Headrace run or checkpoint, and {run.path} holds only weights. "
            "Give it as --weights."
        )
    then, task = stored_config(run.content, locate_checkpoint(run.path)), stored_task(run.content)
    if spec.task not in ("auto", task.name):
        raise SettingsError(
            f"{run.path} is a {task.name} run, and continue_from keeps its task. Leave out --task "
            f"{spec.task}, or give the run as --weights."
        )
    if "teacher_labels" in run.content:
        raise SettingsError(
            f"The images of {run.path} have only its teacher's labels, so there is no dataset to "
            "add to. Give the run as --weights, and labelled images as --data-path."
        )
    own = {n: v for n, v in then.as_dict().items() if n in SELECTING}
    own = {n: v for n, v in own.items() if getattr(then, n) != FIELDS[n].default}
    link = {**own, "earlier": then.earlier_data and json.loads(then.earlier_data)}
    found = {"task": task.name, "class_order": spec.class_order or then.class_order}
    reading = {n: getattr(then, n) for n in READING if n in own and n not in stated}
    if reading and has_data(spec):
        with contextlib.suppress(DatasetError, SettingsError):  # it is laid out in another way
            Dataset(replace(spec, task=task.name, **reading))
            found.update(reading)

    cautions, gone = [], _drop_missing(link, spec)
    if gone or not (has_data(then) or then.earlier_data):
        link["classes"] = task.classes
        where = f"is no longer at {some_of(gone)}" if gone else "was not read from a path"
        cautions.append(
            f"The data of {run.path} {where}, so this run neither trains nor scores on it. The "
            "model will forget some of what those images taught it, and all of any class that has "
            "no images now, and its score will not show that. Restore them, or add them to "
            "data_path."
        )
    elif then.folds or then.group_column or then.holdout_by != "name":
        earlier = open_earlier(link, spec)
        if (
            earlier
            and earlier.held_out
            and not has_images(run.content["dataset"], earlier.split("train"))
        ):
            raise DatasetError(
                f"{earlier.path} has changed since {run.path}, so its held-out images cannot be "
                "told from those it trained on. Restore it, and give the new images as data_path."
            )
    return {**found, "earlier_data": json.dumps(link, ensure_ascii=False)}, cautions


def _drop_missing(link: dict[str, Any] | None, spec: DataSpec) -> list[str]:
    """The paths that no longer exist, which are taken out of `link` and those before it."""
    if not link:
        return []
    gone = _drop_missing(link["earlier"], spec)
    if link.get("data_path") and not locate(link["data_path"], spec).exists():
        gone.append(link["data_path"])
        link.update(data="auto", data_path=None)
    return gone


def score_before(
    device: Device, run: str, now: Trained, train: Source, validation: Source
) -> dict[str, Any]:
    """The earlier model's score on the validation images that have only its classes."""
    earlier = load_trained(run)
    machine = {name: getattr(now.config, name) for name in MACHINE_SETTINGS}
    earlier.config = replace(earlier.config, **machine)
    indices = _with_only(earlier.task.classes, validation)
    if not len(indices):
        return {}
    images = earlier.task.align(validation.subset(indices))
    if now.config.linear_probe and device.capabilities.python:  # it needs these features anyway
        scores = FrozenModel(device, earlier, train).evaluate(images)
    else:
        scores = evaluate(device, earlier, images)
    name = without_secrets(run)
    return {"run": name, "classes": earlier.task.classes, "before": scores.summary()}


def with_score_after(
    earlier: Mapping[str, Any], validation: Source, scores: Scores
) -> dict[str, Any]:
    """`earlier` is what `score_before` gave."""
    indices = _with_only(earlier["classes"], validation)
    rows = np.isin(scores.columns["index"], indices)
    same = replace(
        scores,
        columns={name: values[rows] for name, values in scores.columns.items()},
        labels=scores.labels[rows],
        skipped_indices=np.flatnonzero(np.isin(indices, scores.skipped_indices)),
    )
    return {**earlier, "after": scores.task.narrowed(same, earlier["classes"]).summary()}


def _with_only(classes: Collection[str], source: Source) -> np.ndarray:
    is_new = ~np.isin(source.classes, list(classes))
    has_new = is_new[source.labels] if source.labels.ndim == 1 else source.labels[:, is_new].any(1)
    return np.flatnonzero(~has_new)
