"""Accuracy and CPU time of `probe` and `finetune`, beside what a user would otherwise run.

    python benchmarks/finetuning.py DATASET [--set label_column=2] [--contenders script probe ...]

A contender is `script`, `fastai`, a recipe, a recipe with a model (`finetune:microsoft/resnet-50`),
or `release`: the default `finetune` of the checkout in --release. Other flags go to the recipes.
A dataset with no validation split is cut, by a seeded shuffle, to 600 training and 500 validation
images. Every contender reads the same class folders, in a process of its own.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import headrace

BACKBONE = "facebook/dinov2-small"
SIZES = {"train": 600, "val": 500}


def cut(path: str, settings: dict[str, str], folder: Path) -> Path:
    """The images that are left over go into a folder beside it, with no labels."""
    if (Path(path) / "train").is_dir() and not settings:
        return Path(path)
    source = headrace.open_dataset(path, **settings)
    order = list(range(len(source)))
    random.Random(0).shuffle(order)
    splits = [split for split, size in SIZES.items() for _ in range(size)]
    for rank, index in enumerate(order):
        name = source.classes[source.labels[index]]
        place = folder / splits[rank] / name if rank < len(splits) else folder.parent / "unlabelled"
        place.mkdir(parents=True, exist_ok=True)
        (place / Path(source.name(index)).name).write_bytes(source.read(np.array([index]))[0])
    return folder


def frozen_features(source: headrace.Source) -> np.ndarray:
    """DINOv2's class token joined to its mean patch token, of whole images squashed to 224."""
    import torch
    import transformers
    from torchvision import transforms

    backbone = transformers.AutoModel.from_pretrained(BACKBONE).eval()
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    bicubic = transforms.InterpolationMode.BICUBIC
    source.transform = transforms.Compose(
        [transforms.Resize((224, 224), bicubic), transforms.ToTensor(), normalize]
    )
    rows = []
    for images, _ in torch.utils.data.DataLoader(source, 16):
        with torch.no_grad():
            tokens = backbone(pixel_values=images).last_hidden_state
        rows.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(rows).numpy()


def script(data: Path) -> dict[str, float]:
    """A frozen DINOv2 under a class-weighted logistic regression."""
    from sklearn.linear_model import LogisticRegression

    train, held = (headrace.open_dataset(data, split) for split in ("train", "validation"))
    names = [np.array(source.classes)[source.labels] for source in (train, held)]
    regression = LogisticRegression(class_weight="balanced", max_iter=2000)
    regression.fit(frozen_features(train), names[0])
    return scores(names[1], regression.predict(frozen_features(held)))


def fastai(data: Path) -> dict[str, float]:
    from fastai.vision import all as vision

    class SkipValidation(vision.Callback):
        """Only the last weights are scored."""

        def before_validate(self) -> None:
            raise vision.CancelValidException

    vision.set_seed(0)
    valid = "val" if (data / "val").is_dir() else "validation"
    loaders = vision.ImageDataLoaders.from_folder(
        data,
        valid=valid,
        item_tfms=vision.Resize(224),
        batch_tfms=vision.aug_transforms(),
        bs=16,
        num_workers=0,
    )
    learner = vision.vision_learner(loaders, "resnet50.a1_in1k")
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(4, cbs=SkipValidation())
        probabilities, labels = learner.get_preds()
    return scores(labels.numpy(), probabilities.argmax(1).numpy())


def scores(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    from sklearn.metrics import balanced_accuracy_score

    balanced = balanced_accuracy_score(labels, predictions)
    return {"top1": float((labels == predictions).mean()), "balanced_accuracy": balanced}


def command_for(name: str, data: Path, runs: Path, flags: list[str]) -> list[str]:
    """Recipes are scored on their last weights, so that no contender chooses by these images."""
    if name in PEERS:
        return [sys.executable, __file__, str(data), "--alone", name]
    recipe, _, model = name.partition(":")
    command = [sys.executable, "-m", "headrace", "train", "--json", "--validation-mode", "after"]
    command += ["--config", "finetune" if name == "release" else recipe, "--data-path", str(data)]
    command += ["--run-dir", str(runs / re.sub("[:/]", "-", name))]
    return [*command, *(["--model", model] if model else []), *flags]


def measure(command: list[str], checkout: Path | None) -> dict[str, float]:
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=checkout).stdout
    result = json.loads(output.splitlines()[-1])
    return {
        **result.get("validation", result),
        "seconds": time.perf_counter() - began,
        "cpu_seconds": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used,
    }


PEERS = {"script": script, "fastai": fastai}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset")
    parser.add_argument("--set", action="append", default=[], help="a data setting, as name=value")
    parser.add_argument("--contenders", nargs="+", default=["script", "probe", "finetune"])
    parser.add_argument("--keep", type=Path, help="a folder for the cut and the runs")
    parser.add_argument("--release", type=Path, help="a built checkout of a release")
    parser.add_argument("--alone", choices=PEERS, help=argparse.SUPPRESS)
    arguments, flags = parser.parse_known_args()
    if arguments.alone:
        print(json.dumps(PEERS[arguments.alone](Path(arguments.dataset))))
        return
    if "release" in arguments.contenders and not arguments.release:
        parser.error("the contender `release` needs --release")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        settings = dict(pair.split("=", 1) for pair in arguments.set)
        data = cut(arguments.dataset, settings, folder / "cut").resolve()
        print("| Contender | Top-1 | Balanced accuracy | Seconds | CPU seconds |")
        print("|---|--:|--:|--:|--:|")
        for name in arguments.contenders:
            checkout = arguments.release if name == "release" else None
            found = measure(command_for(name, data, folder, flags), checkout)
            balanced = f"{found['balanced_accuracy']:.1%}" if "balanced_accuracy" in found else ""
            print(
                f"| {name} | {found['top1']:.1%} | {balanced} | {found['seconds']:,.0f} "
                f"| {found['cpu_seconds']:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
