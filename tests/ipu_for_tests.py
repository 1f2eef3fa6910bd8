"""Tiny runs, and the stand-in for the Poplar SDK for the length of one test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
STANDIN, SCRIPTS = TESTS / "ipu_standin", TESTS.parent / "run_scripts"

TINY = {
    "model": f"{TESTS / 'small_models.py'}:plain",
    "norm_type": "group",
    "norm_num_groups": 2,
    "image_size": 16,
    "micro_batch_size": 2,
    "gradient_accumulation": 3,
    "replicas": 2,
    "epochs": 2,
    "lr": 0.05,
    "momentum": 0.9,
    "weight_decay": 0.01,
    "log_every": 1,
    "workers": 0,
}
"""On `photos`, four updates an epoch, and a validation set that leaves a short last batch."""


@pytest.fixture(name="poptorch")
def standin(monkeypatch):
    monkeypatch.syspath_prepend(STANDIN)
    import poptorch

    yield poptorch
    for loader in poptorch._loader.created:
        loader.terminate()
    for name in list(sys.modules):
        if name.split(".")[0] in ("poptorch", "popdist", "popart"):
            del sys.modules[name]


def flags(**settings):
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", *map(str, value if isinstance(value, list) else [value]))


@pytest.fixture(name="train")
def trainer(cli, photos):
    """Trains into a folder, which is named after the device unless it is given."""

    def train(device, folder=None, *extra, status=0, **settings):
        settings = {**TINY, "data_path": photos, **settings, "run_dir": folder or device}
        return cli("train", *flags(device=device, **settings), *extra, status=status)

    return train


def launch(*command, **variables):
    """Run a program of a machine on which the stand-in is the SDK."""
    path = os.pathsep.join([str(STANDIN), str(Path(sys.executable).parent), os.environ["PATH"]])
    known = {**os.environ, "PATH": path, "PYTHONPATH": str(STANDIN), "OMP_NUM_THREADS": "1"}
    command = list(map(str, command))
    return subprocess.run(
        command, env={**known, **variables}, capture_output=True, text=True, timeout=300
    )


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoints/last.pt"), weights_only=True)


def weight_gap(first, second):
    a, b = checkpoint(first)["model"], checkpoint(second)["model"]
    assert {k: (v.shape, v.dtype) for k, v in a.items()} == {
        k: (v.shape, v.dtype) for k, v in b.items()
    }
    return float(torch.stack([(a[name] - b[name]).abs().max().float() for name in a]).max())


def metrics(folder, key):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def rewind(folder, step):
    """Leave a finished run as it was just after `step`."""
    checkpoints = Path(folder, "checkpoints")
    (checkpoints / f"step-{step:09d}.pt").replace(checkpoints / "last.pt")
    Path(folder, "summary.json").unlink()
