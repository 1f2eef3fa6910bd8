"""Exports of trained classifiers, which also carry their classes and preprocessing."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from torch import nn

from headrace.config.recipes import from_stored
from headrace.errors import HeadraceError
from headrace.evaluation.trained import Trained, load_trained
from headrace.export import folder as folders
from headrace.export.inputs.samples import Data
from headrace.export.optimized import load_optimized
from headrace.export.options import Options
from headrace.export.scratch import scratch_folder
from headrace.export.trials import run_trials
from headrace.models.checkpoint import preprocessing_of
from headrace.tasks import stored_task

log = logging.getLogger(__name__)


def export_classifier(
    trained: Trained, data: Data, options: Options, target: Path
) -> dict[str, Any]:
    preprocessing = preprocessing_of(trained.preprocessing, trained.config.as_dict())
    facts = {
        **trained.task.stored(),
        # mean and std are inside the model, and must not tempt a reader to apply them.
        "preprocessing": {k: v for k, v in preprocessing.items() if k not in ("mean", "std")},
        "settings": trained.config.as_dict(),
        "dataset": trained.dataset,
        "validation_dataset": trained.validation_dataset,
    }
    with scratch_folder() as folder:
        model = trained.task.in_label_units(trained.classifier).eval()
        report = run_trials(model, data, options, folder, trained.task, facts)
        onnx = report["model_onnx"]
        if onnx["status"] == "rejected":
            raise HeadraceError(
                f"model.onnx does not reproduce the model, so nothing was written: {onnx['reason']}"
                ". If that is close enough, raise --tolerance; otherwise remove whatever the model "
                "does at random or by batch size."
            )
        if not onnx["verified"]:
            log.warning(f"model.onnx is not verified: {onnx['reason']}.")
        folders.install(folder, folders.read_manifest(folder), target)
    return report


def load_classifier(path: str | Path, module: nn.Module | None = None) -> Trained:
    """From an export, a checkpoint or a run's folder. `module` takes a checkpoint's weights."""
    if not folders.is_export(path):
        return load_trained(path, module)
    optimized = load_optimized(path)
    manifest = optimized.manifest
    if not {"classes", "settings"} <= manifest.keys():
        raise HeadraceError(
            f"{path} was saved from optimize_model, and so has no classes or preprocessing. "
            "Open it with headrace.load_optimized, or make a folder with `headrace export`."
        )
    config = from_stored(manifest["settings"])
    task = stored_task(manifest)
    optimized.register_forward_hook(lambda _, inputs, values: task.standardised(values))
    scored = manifest.get("validation_dataset")
    return Trained(optimized, config, task, manifest.get("dataset"), validation_dataset=scored)
