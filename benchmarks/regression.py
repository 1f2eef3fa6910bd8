"""`probe` and `finetune` on numeric labels, beside scikit-learn's ridge on a frozen DINOv2.

    python benchmarks/regression.py TABLE --label-column 2 [--contenders ridge probe probe:ordinal]

A seeded shuffle picks 600 training and 300 validation images. Recipes are scored on their last
weights, so that no contender chooses by those images. Kappa rounds to the labels' values.
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from finetuning import frozen_features
from sklearn import metrics
from sklearn.linear_model import RidgeCV

import headrace

SIZES = {"train": 600, "val": 300}


def cut(source: headrace.Source, seed: int, folder: Path) -> Path:
    order = random.Random(seed).sample(range(len(source)), sum(SIZES.values()))
    splits = [split for split, size in SIZES.items() for _ in range(size)]
    rows = ["image,label,split"]
    folder.mkdir(parents=True, exist_ok=True)
    for index, split in zip(order, splits):
        name = f"{index}{Path(source.name(index)).suffix}"
        (folder / name).write_bytes(source.read(np.array([index]))[0])
        rows.append(f"{name},{float(source.labels[index, 0])},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def predictions(name: str, table: Path, held: headrace.Source, runs: Path) -> np.ndarray:
    train = headrace.open_dataset(table, task="regression")
    if name == "median":
        return np.full(len(held), np.median(train.labels))
    if name == "ridge":
        ridge = RidgeCV(np.logspace(-2, 5, 29)).fit(frozen_features(train), train.labels[:, 0])
        return ridge.predict(frozen_features(held))
    recipe, _, task = name.partition(":")
    settings = {"task": task or "regression", "validation_mode": "after"}
    run = headrace.fit(recipe, data_path=table, run_dir=runs / name.replace(":", "-"), **settings)
    model = headrace.load_model(run.path / "checkpoints/last.pt")
    found = model.predict(held)
    return np.array(model.classes, float)[found.argmax(axis=1)] if task else found[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--label-column", default=())
    parser.add_argument("--contenders", nargs="+", default=["median", "ridge", "probe", "finetune"])
    parser.add_argument("--seed", type=int, default=0, help="of the shuffle")
    parser.add_argument("--keep", type=Path, help="a folder for the cut and the runs")
    a = parser.parse_args()
    whole = headrace.open_dataset(a.table, task="regression", label_column=a.label_column)
    grades = np.unique(whole.labels)
    with tempfile.TemporaryDirectory() as scratch:
        folder = a.keep or Path(scratch)
        table = cut(whole, a.seed, folder / "cut")
        held = headrace.open_dataset(table, "validation", task="regression")
        print("| Contender | MAE | R² | Quadratic kappa | Seconds |\n|---|--:|--:|--:|--:|")
        for name in a.contenders:
            began = time.perf_counter()
            pair = held.labels[:, 0], predictions(name, table, held, folder)
            nearest = (np.abs(values[:, None] - grades).argmin(axis=1) for values in pair)
            kappa = metrics.cohen_kappa_score(
                *nearest, labels=range(len(grades)), weights="quadratic"
            )
            found = metrics.mean_absolute_error(*pair), metrics.r2_score(*pair), kappa
            cells = " | ".join(f"{value:.3f}" for value in found)
            print(f"| {name} | {cells} | {time.perf_counter() - began:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
