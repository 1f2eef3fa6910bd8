"""An exported student beside its teacher in eager mode, at batch 1, taking turns.

python benchmarks/serving.py STUDENT_RUN TEACHER_RUN
"""

from __future__ import annotations

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from comparison import Row, in_turn

import headrace
from headrace.cli import main as headrace_command
from headrace.config.sections.preprocessing import height_width
from headrace.evaluation.trained import load_trained
from headrace.export.latency import measure

SECONDS, ROUNDS = 2, 5


@torch.inference_mode()
def rate(model: Callable[[torch.Tensor], object], size: tuple[int, int]) -> float:
    image = torch.randint(256, (1, 3, *size), dtype=torch.uint8)
    return 1 / measure(lambda: model(image), SECONDS).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", type=Path)
    parser.add_argument("teacher", type=Path)
    arguments = parser.parse_args()
    student, teacher = map(load_trained, (arguments.student, arguments.teacher))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "exported")
        export = ["export", "--checkpoint", str(arguments.student), "--output", str(folder)]
        if headrace_command([*export, "--batch-sizes", "1"]):
            raise SystemExit(1)
        served = headrace.load_optimized(folder)
        pairs = {"student": (served, student), "teacher": (teacher.classifier.eval(), teacher)}
        rates = {
            name: functools.partial(rate, model, height_width(trained.config.image_size))
            for name, (model, trained) in pairs.items()
        }
        found = in_turn(rates, ROUNDS)
    print(Row.HEADING)
    print(Row(f"The student in {served.runtime}", "the teacher", *found.values(), 8))


if __name__ == "__main__":
    main()
