"""Headrace against a plain torch loop, with the same recipe, from scratch on Fashion-MNIST.

apt-get install dataset-fashion-mnist
python benchmarks/accuracy.py
"""

from __future__ import annotations

import argparse
import gzip
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

import headrace


def write_folders(source: Path, target: Path) -> None:
    for split, prefix in (("train", "train"), ("validation", "t10k")):
        images, labels = (
            np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=offset)
            for path, offset in (
                (source / f"{prefix}-images-idx3-ubyte.gz", 16),
                (source / f"{prefix}-labels-idx1-ubyte.gz", 8),
            )
        )
        for i, (pixels, label) in enumerate(zip(images.reshape(-1, 28, 28), labels)):
            (target / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(target / split / str(label) / f"{i}.jpg", quality=100)


def with_headrace(data: Path, model: str, epochs: int, seed: int) -> float:
    command = [sys.executable, "-m", "headrace", "train", "--config", "cifar10", "--json"]
    command += ["--data-path", str(data), "--model", model, "--epochs", str(epochs)]
    command += ["--seed", str(seed), "--device", "cpu", "--validation-mode", "after"]
    with tempfile.TemporaryDirectory() as run:
        return json.loads(subprocess.check_output([*command, "--run-dir", run]))["validation"][
            "top1"
        ]


def with_plain_torch(data: Path, name: str, epochs: int, seed: int) -> float:
    recipe = headrace.load_config("cifar10")
    torch.manual_seed(seed)
    finish = [transforms.ToTensor(), transforms.Normalize(recipe.mean, recipe.std)]
    augment = [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.TrivialAugmentWide(),
    ]
    train, validation = (
        datasets.ImageFolder(str(data / split), transforms.Compose([transforms.Resize(32), *steps]))
        for split, steps in (("train", augment + finish), ("validation", finish))
    )
    loader = torch.utils.data.DataLoader(train, recipe.micro_batch_size, True, drop_last=True)
    model = timm.create_model(name, num_classes=10).to(memory_format=torch.channels_last)
    decayed = {"params": [p for p in model.parameters() if p.ndim > 1]}
    spared = {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0}
    optimizer = torch.optim.SGD(
        [decayed, spared], recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        batches = torch.utils.data.DataLoader(validation, 500)
        return sum(int((model(x).argmax(1) == y).sum()) for x, y in batches) / len(validation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--model", default="test_resnet")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_folders(arguments.source, Path(folder))
        for name, run in (("Headrace", with_headrace), ("plain torch", with_plain_torch)):
            job = Path(folder), arguments.model, arguments.epochs
            scores = [run(*job, seed) for seed in range(arguments.seeds)]
            spread = statistics.stdev(scores) if len(scores) > 1 else math.nan
            each = ", ".join(f"{score:.2%}" for score in scores)
            print(f"{name}: {statistics.mean(scores):.2%} ± {spread:.2%} ({each})", flush=True)


if __name__ == "__main__":
    main()
