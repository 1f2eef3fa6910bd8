"""Training end to end on JPEGs: Headrace beside a plain torch loop, and beside its own ceiling.

python benchmarks/training.py [--photos FOLDER] [--device cuda --model resnet50 --batch 256]

Each run is a process of its own. Its first updates are not timed.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from comparison import Row, in_turn, link_photos


def plain_loop(data: str, device: str, name: str, batch: int, updates: int, workers: int) -> float:
    """As in the PyTorch tutorials; on a GPU, with bfloat16 and channels-last as well."""
    import timm
    import torch
    from torchvision import datasets, transforms

    gpu, mean, std = device == "cuda", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(mean, std)]
    dataset = datasets.ImageFolder(data, transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(dataset, batch, True, num_workers=workers, pin_memory=gpu)
    layout = torch.channels_last if gpu else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name, num_classes=10).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    times = []
    for step, (images, labels) in zip(range(1, untimed(updates) + updates + 1), loader):
        images = images.to(device, non_blocking=True, memory_format=layout)
        with torch.autocast(device, torch.bfloat16, enabled=gpu):
            loss = torch.nn.functional.cross_entropy(
                model(images), labels.to(device, non_blocking=True)
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % untimed(updates) == 0:
            loss.item()
            times.append(time.perf_counter())
    return batch * untimed(updates) * (len(times) - 1) / (times[-1] - times[0])


def untimed(updates: int) -> int:
    return max(updates // 4, 1)


def with_headrace(
    data: list[str], device: str, model: str, batch: int, updates: int, workers: int
) -> float:
    flags = f"--device {device} --model {model} --micro-batch-size {batch} --workers {workers} "
    flags += f"--training-steps {untimed(updates) + updates} --log-every {untimed(updates)} "
    flags += "--momentum 0.9 --precision bfloat16 --validation-mode none"
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "headrace", "train", *data, *flags.split()]
        done = subprocess.run([*command, "--run-dir", run], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        if "(native kernel" not in done.stderr:
            print("The kernel is not built, so Pillow decoded Headrace's images.", file=sys.stderr)
        lines = Path(run, "metrics.jsonl").read_text().splitlines()[1:]
    waits = [json.loads(line)["data_wait"] for line in lines]
    print(
        f"With {data[0]}, the share of time spent waiting for data was "
        f"{sum(waits) / len(waits):.1%}.",
        file=sys.stderr,
    )
    return len(lines) / sum(1 / json.loads(line)["images_per_second"] for line in lines)


def compare(
    photos: list[Path],
    work: Path,
    device: str,
    model: str,
    batch: int,
    updates: int,
    workers: int,
    rounds: int,
) -> Iterator[Row]:
    # Three times what is used, so that both loaders are still at work when the timing ends.
    data = str(link_photos(photos, work / "training", 3 * batch * (updates + untimed(updates))))
    job = device, model, batch, updates, workers
    plain = [sys.executable, __file__, "--plain-loop", json.dumps([data, *job])]
    rates = {
        "ours": lambda: with_headrace(["--data-path", data], *job),
        "plain": lambda: float(subprocess.check_output(plain)),
    }
    if device != "cpu":
        rates["ceiling"] = lambda: with_headrace(["--data", "synthetic"], *job)
    r, title = (
        in_turn(rates, rounds),
        f"Training {model} on the {'CPU' if device == 'cpu' else 'GPU'}",
    )
    yield Row(title, "a plain torch loop", r["ours"], r["plain"], 1.3 if device == "cpu" else None)
    if "ceiling" in r:
        yield Row(title, "synthetic data", r["ours"], r["ceiling"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="default: drawn JPEGs of ImageNet's size")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default="resnet18")
    for name, default in (("batch", 50), ("updates", 8), ("workers", 2), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--plain-loop", help=argparse.SUPPRESS)
    a = parser.parse_args()
    if a.plain_loop:
        print(plain_loop(*json.loads(a.plain_loop)))
        return
    from headrace.datasets.sources.formats.synthetic import photo_like_jpeg

    with tempfile.TemporaryDirectory() as work:
        for i in range(0 if a.photos else 32):
            Path(work, f"{i}.jpg").write_bytes(photo_like_jpeg(i))
        photos = sorted((a.photos or Path(work)).rglob("*.[jJ][pP]*[gG]"))
        job = a.device, a.model, a.batch, a.updates, a.workers, a.rounds
        print(Row.HEADING, *compare(photos, Path(work), *job), sep="\n")


if __name__ == "__main__":
    main()
