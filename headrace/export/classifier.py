"""Exports of trained classifiers, which also carry their classes and preprocessing."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path
from typing import Any

from headrace.config.recipes import from_stored
from headrace.errors import HeadraceError
from headrace.export import folder as folders
from headrace.export.inputs.samples import Data
from headrace.export.optimized import load_optimized
from headrace.export.options import Options
from headrace.export.trials import run_trials
from headrace.models.checkpoint import Trained, preprocessing_of

log = logging.getLogger(__name__)


def export_classifier(
    trained: Trained, data: Data, options: Options, target: Path
) -> dict[str, Any]:
    preprocessing = preprocessing_of(trained.config)
    facts = {
        "classes": trained.classes,
        # mean and std are inside the model, and must not tempt a reader to apply them.
        "preprocessing": {k: v for k, v in preprocessing.items() if k not in ("mean", "std")},
        "settings": trained.config.as_dict(),
        "dataset": trained.dataset,
        "multi_label": trained.multi_label,
    }
    with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
        folder = Path(scratch)
        report = run_trials(trained.classifier.eval(), data, options, folder, facts)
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


def load_classifier(folder: str | Path) -> Trained:
    module = load_optimized(folder)
    manifest = module.manifest
    if not {"classes", "settings"} <= manifest.keys():
        raise HeadraceError(
            f"{folder} was saved from optimize_model, and so has no classes or preprocessing. "
            "Open it with headrace.load_optimized, or make a folder with `headrace export`."
        )
    config = from_stored(manifest["settings"])
    return Trained(
        module,
        config,
        manifest["classes"],
        manifest.get("dataset"),
        manifest.get("multi_label", False),
    )
