"""Exports of trained classifiers, which also carry their classes and preprocessing."""

from __future__ import annotations

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from headrace.config.recipes import from_stored
from headrace.errors import HeadraceError
from headrace.evaluation.calibration import Calibration
from headrace.evaluation.novelty import Novelty
from headrace.evaluation.trained import Trained, load_trained
from headrace.export import folder as folders
from headrace.export.inputs.samples import Data
from headrace.export.optimized import load_optimized
from headrace.export.options import Options
from headrace.export.scratch import scratch_folder
from headrace.export.trials import ClassifierFacts, run_trials
from headrace.models.checkpoint import preprocessing_of
from headrace.models.features import Embedder
from headrace.tasks import stored_task

log = logging.getLogger(__name__)


class _WithNovelty(nn.Module):
    def __init__(self, classifier: Any, in_label_units: nn.Module, references: Tensor) -> None:
        super().__init__()
        self.embedder, self.in_label_units = Embedder(classifier), in_label_units
        self.novelty = Novelty(references)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs, features = self.embedder.with_outputs(images)
        return self.in_label_units(outputs), self.novelty(features)


def export_classifier(
    trained: Trained, data: Data, options: Options, target: Path
) -> dict[str, Any]:
    preprocessing = preprocessing_of(trained.preprocessing, trained.config.as_dict())
    task, calibration = trained.task, trained.calibration
    facts = {
        **task.stored(),
        "calibration": calibration.facts(),
        # mean and std are inside the model, and must not tempt a reader to apply them.
        "preprocessing": {k: v for k, v in preprocessing.items() if k not in ("mean", "std")},
        "settings": trained.config.as_dict(),
        "dataset": trained.dataset,
        "validation_dataset": trained.validation_dataset,
    }
    metadata = {
        **{key: json.dumps(facts[key]) for key in ("classes", "preprocessing", "calibration")},
        "threshold": json.dumps(trained.threshold),
        "task": task.name,
        "activation": task.activation,
    }
    model, references = task.in_label_units(trained.classifier), calibration.references
    if references is not None:
        model = _WithNovelty(trained.classifier, task.in_label_units(nn.Identity()), references)
    with scratch_folder() as folder:
        shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / folders.SCRIPT)
        known = ClassifierFacts(task, calibration, facts, metadata)
        report = run_trials(model.eval(), data, options, folder, known)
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
    return Trained(
        optimized,
        config,
        task,
        manifest.get("dataset"),
        validation_dataset=manifest.get("validation_dataset"),
        calibration=Calibration.stored_in(manifest),
    )
