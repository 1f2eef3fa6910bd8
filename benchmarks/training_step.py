"""The training step alone, beside a tuned plain loop, and cifar10_fast beside another script.

    python benchmarks/training_step.py resnet [--device cuda --batch 256 --compile MODE]
    python benchmarks/training_step.py cifar [--device cuda] [--script 'python airbench.py']

Each run is a process of its own, whose first updates are not timed. The plain loop is channels-last
and bfloat16, with a fused optimizer and our allocator, and is compiled if we are. --script is given
a number of updates, and prints its images per second.
"""

from __future__ import annotations

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from comparison import Row, in_turn, write_cifar

CIFAR_IMAGES, SIDE = 50_000, 224


def plain_loop(device: str, name: str, batch: int, updates: int, mode: str | None) -> float:
    import timm
    import torch

    from headrace.cli.tuning import tune_allocator

    tune_allocator()
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    forward = torch.compile(model, mode=mode) if mode else model
    pixels = torch.randint(256, (batch, SIDE, SIDE, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (batch,))
    if device == "cuda":
        pixels, labels = pixels.pin_memory(), labels.pin_memory()
    for _ in ("untimed", "timed"):
        began = time.perf_counter()
        for _ in range(updates):
            images = (pixels.to(device, non_blocking=True).float() - 116) / 58
            with torch.autocast(device, torch.bfloat16):
                targets = labels.to(device, non_blocking=True)
                loss = torch.nn.functional.cross_entropy(forward(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
    return batch * updates / (time.perf_counter() - began)


def with_headrace(flags: str, updates: int, untimed: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        flags += f" --training-steps {untimed + updates} --log-every {untimed} --run-dir {run}"
        command = [sys.executable, "-m", "headrace", "train", "--validation-mode", "none", "--json"]
        done = subprocess.run([*command, *flags.split()], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        lines = Path(run, "metrics.jsonl").read_text().splitlines()[1:]
    if seconds := json.loads(done.stdout)["seconds"]["compiling"]:
        print(f"Compiling took {seconds:.0f} s.", file=sys.stderr)
    return statistics.harmonic_mean(json.loads(line)["images_per_second"] for line in lines)


def resnet(a: argparse.Namespace, flags: str) -> None:
    flags += f" --data generated --model {a.model} --image-size {SIDE} --momentum 0.9 --cpu-amp"
    flags += f" --micro-batch-size {a.batch} --iterations {2 * a.updates} --precision bfloat16"
    job = json.dumps([a.device, a.model, a.batch, a.updates, a.compile])
    plain = [sys.executable, __file__, "resnet", "--plain-loop", job]
    rates = {
        "ours": lambda: with_headrace(flags, a.updates, a.updates),
        "plain": lambda: float(subprocess.check_output(plain)),
    }
    found = in_turn(rates, a.rounds)
    print(
        Row.HEADING, Row(f"{a.model}'s update", "a tuned plain loop", *found.values(), 1), sep="\n"
    )


def cifar(a: argparse.Namespace, flags: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        flags += f" --config cifar10_fast --data-path {write_cifar(Path(work), CIFAR_IMAGES)}"
        rates = {"ours": lambda: with_headrace(flags, a.updates, max(a.updates // 3, 1))}
        if a.script:
            script = [*shlex.split(a.script), str(a.updates)]
            rates["theirs"] = lambda: float(subprocess.check_output(script))
        found = in_turn(rates, a.rounds)
    print(
        f"An epoch of cifar10_fast takes {CIFAR_IMAGES / statistics.median(found['ours']):.3g} s."
    )
    if a.script:
        print(Row.HEADING, Row("cifar10_fast", "the script", *found.values(), 1.15), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("resnet", "cifar"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default="resnet18")
    for name, default in (("batch", 50), ("updates", 4), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", metavar="MODE")
    parser.add_argument("--script")
    parser.add_argument("--flags", default="", help="more flags for Headrace's runs")
    parser.add_argument("--plain-loop", help=argparse.SUPPRESS)
    a = parser.parse_args()
    if a.plain_loop:
        print(plain_loop(*json.loads(a.plain_loop)))
    else:
        flags = f"--device {a.device} --compile {a.compile or 'false'} {a.flags}"
        (resnet if a.job == "resnet" else cifar)(a, flags)


if __name__ == "__main__":
    main()
