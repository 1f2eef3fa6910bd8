"""The `cifar10` recipe's loader on Fashion-MNIST, beside the same on data in CIFAR-10's layout.

sudo apt-get install dataset-fashion-mnist
python benchmarks/arrays.py
"""

from __future__ import annotations

import argparse
import functools
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

from comparison import Row, in_turn, write_cifar

import headrace

EPOCHS = itertools.count()
GEOMETRY = {"micro_batch_size": 500, "gradient_accumulation": 1, "replicas": 1, "workers": 1}


def rate(loader: Any) -> float:
    """Images per second of CPU time, over one epoch."""
    loader.set_epoch(next(EPOCHS))
    began = time.process_time()
    return sum(len(labels) for _, labels in loader) / (time.process_time() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        fashion = {"data": "auto", "data_path": arguments.path}
        settings = {
            "CIFAR-10": {"data_path": str(write_cifar(Path(work), 50_000))},
            "Fashion-MNIST, at its own 28 pixels": {**fashion, "image_size": 28},
            "Fashion-MNIST, at 32 pixels": fashion,
        }
        configs = {n: headrace.load_config("cifar10", **GEOMETRY, **s) for n, s in settings.items()}
        rates = {n: functools.partial(rate, headrace.get_data(c)) for n, c in configs.items()}
        in_turn(rates, 1)
        found = in_turn(rates, arguments.rounds)
    print(Row.HEADING)
    for name in list(found)[1:]:
        print(Row(name, "CIFAR-10", found[name], found["CIFAR-10"], 1))


if __name__ == "__main__":
    main()
