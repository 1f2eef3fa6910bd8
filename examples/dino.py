"""DINO self-distillation through `headrace.fit`: several views of each image, and no labels.

    python examples/dino.py PATH [--epochs 10] [--resume]

A linear classifier learns beside it from detached features, so that the run has a score.
"""

from __future__ import annotations

import argparse
import copy
import math
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import nn
from torch.nn import functional

import headrace

GLOBAL_VIEWS, PROTOTYPES = 2, 1024


class Dino(headrace.Objective):
    """The teacher and the centre are part of this module, so they are saved and resumed."""

    centre: torch.Tensor

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        width = model.num_features
        self.projector = nn.Sequential(nn.Linear(width, 512), nn.GELU(), nn.Linear(512, PROTOTYPES))
        self.teacher: Any = copy.deepcopy(model).requires_grad_(False)
        self.teacher_projector = copy.deepcopy(self.projector).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(PROTOTYPES))

    def forward(self, views: Sequence[torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            taught = [
                self.teacher_projector(features(self.teacher, v)) for v in views[:GLOBAL_VIEWS]
            ]
            answers = [((each - self.centre) / 0.04).softmax(dim=1) for each in taught]
            self.centre.lerp_(torch.cat(taught).float().mean(dim=0), 0.1)
        learnt = [features(self.model, view) for view in views]
        logits = [self.projector(each) / 0.1 for each in learnt]
        losses = [
            functional.cross_entropy(own, answer)
            for i, answer in enumerate(answers)
            for j, own in enumerate(logits)
            if i != j
        ]
        head: Any = self.model
        return torch.stack(losses).mean() + functional.cross_entropy(
            head.get_classifier()(learnt[0].detach()), targets
        )

    def after_update(self, step: int, steps: int) -> None:
        share = 0.004 * (1 + math.cos(math.pi * step / steps)) / 2
        for teacher, student in (
            (self.teacher, self.model),
            (self.teacher_projector, self.projector),
        ):
            for slow, fast in zip(teacher.parameters(), student.parameters()):
                slow.lerp_(fast, share)


def features(model: Any, images: torch.Tensor) -> torch.Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)


def train(path: str, model: str = "resnet18", size: int = 96, **settings: Any) -> Any:
    torch.manual_seed(0)
    student = timm.create_model(model, num_classes=len(headrace.open_dataset(path).classes))
    views = headrace.get_multicrop_pipeline(global_size=size, local_crops=4, local_size=size // 2)
    recipe = {"optimizer": "adamw", "lr": 5e-4, "warmup_epochs": 1, "clip_grad": 3.0, **settings}
    return headrace.fit(data_path=path, objective=Dino(student), pipeline=views, **recipe)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--resume", action="store_true")
    print(train(**vars(parser.parse_args()), run_dir="runs/dino"))
