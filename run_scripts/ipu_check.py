"""Check the IPU backend on a system with four IPUs, against the CPU. It needs no dataset.

python run_scripts/ipu_check.py
"""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import headrace

SETTINGS = {
    "model": f"{Path(__file__).absolute()}:small_model",
    "norm_type": "group",
    "norm_num_groups": 2,
    "data": "real",
    "iterations": 2,
    "image_size": 16,
    "micro_batch_size": 2,
    "gradient_accumulation": 3,
    "replicas": 2,
    "pipeline_splits": ["3"],
    "epochs": 2,
    "lr": 0.3,
    "momentum": 0.9,
    "loss_scaling": 128,
    "mixup_alpha": 0.2,
    "cutmix_lambda_high": 1.0,
    "workers": 0,
}


def small_model(num_classes: int) -> nn.Module:
    first = nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU()
    second = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)
    return nn.Sequential(*first, *second, *head)


def run(folder: Path, device: str, resume: bool = False, **settings: Any) -> Path:
    settings = {**SETTINGS, **settings, "device": device, "run_dir": str(folder)}
    headrace.fit(resume=resume, **settings)
    return folder


def weight_gap(*folders: Path) -> float:
    a, b = (torch.load(f / "checkpoints/last.pt", weights_only=True)["model"] for f in folders)
    return float(torch.stack([(a[name] - b[name]).abs().max().float() for name in a]).max())


def loss_gap(*folders: Path) -> float:
    a, b = (json.loads((f / "summary.json").read_text())["validation"]["loss"] for f in folders)
    return abs(a - b)


def checks(root: Path) -> Iterator[tuple[str, float, float]]:
    """Each check's name, the difference that it found, and the most that it allows."""
    cpu, ipu = run(root / "cpu", "cpu"), run(root / "ipu", "ipu", workers=2)
    yield "float32 weights against the CPU's", weight_gap(cpu, ipu), 1e-3
    yield "validation loss against the CPU's", loss_gap(cpu, ipu), 1e-3

    resumed = Path(shutil.copytree(ipu, root / "resumed"))
    min(resumed.glob("checkpoints/step-*.pt")).replace(resumed / "checkpoints/last.pt")
    yield "weights after a resume", weight_gap(ipu, run(resumed, "ipu", resume=True)), 1e-4

    for name, settings in {
        "16.32 with fast group norm": {"precision": "16.32", "enable_fast_groupnorm": True},
        "16.16 with batch norm": {"precision": "16.16", "norm_type": "batch", "replicas": 1},
    }.items():
        pair = (run(root / f"{name} on {device}", device, **settings) for device in ("cpu", "ipu"))
        yield f"{name}, weights against the CPU's", weight_gap(*pair), 2e-2


def main() -> int:
    failed = False
    with tempfile.TemporaryDirectory() as root:
        try:
            for name, gap, limit in checks(Path(root)):
                failed |= not gap <= limit
                verdict = "ok    " if gap <= limit else "FAILED"
                print(f"{verdict} {name}: {gap:.1e}, of at most {limit:.0e}", flush=True)
        except headrace.HeadraceError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
