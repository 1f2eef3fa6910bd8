"""The modules that PopTorch compiles.

They are copies. PopTorch changes the classes of what it trains, and the hooks and types that it
needs must not reach a checkpoint or another device.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from headrace.backends.ipu import sdk
from headrace.backends.ipu.precision import set_precision
from headrace.backends.ipu.stages import split_into_stages
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.sections.preprocessing import ImageSize
from headrace.errors import SettingsError
from headrace.models.classifier import Classifier
from headrace.models.norms import GroupNorm
from headrace.models.recompute import kept_modules
from headrace.objectives.program import Program


class MarkedLoss(nn.Module):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def forward(self, images: torch.Tensor, labels: torch.Tensor, mix: torch.Tensor) -> Any:
        return sdk.load().identity_loss(self.program(images, labels, mix), "none")


def for_training(program: Program, spec: ExecutionSpec, image_size: ImageSize) -> MarkedLoss:
    program = copy.deepcopy(program)
    _adapt(program.classifier, spec, image_size)
    model = program.classifier.model
    for path in set(kept_modules(model, spec.recompute_mode, spec.recompute_checkpoints)):
        model.get_submodule(path).register_forward_hook(_keep_output)
    return MarkedLoss(program).train()


def for_inference(classifier: Classifier, spec: ExecutionSpec, image_size: ImageSize) -> Classifier:
    classifier = copy.deepcopy(classifier)
    _adapt(classifier, spec, image_size)
    return classifier.eval()


def _adapt(classifier: Classifier, spec: ExecutionSpec, image_size: ImageSize) -> None:
    # Stages come first, so that a stage has begun by the time that its weights are cast.
    split_into_stages(classifier.model, spec.pipeline_splits, image_size)
    set_precision(classifier, spec.precision)
    for path, module in classifier.model.named_modules():
        if getattr(module, "fused_attn", False):  # PopTorch has no fused attention
            vars(module)["fused_attn"] = False
        if isinstance(module, GroupNorm):
            module.strided = False  # the session's option does the striding
        elif isinstance(module, nn.GroupNorm) and module.num_groups > 1 and spec.strided_groups:
            raise SettingsError(
                f"On an IPU, enable_fast_groupnorm would also regroup the model's own {path}, and "
                "its weights would then work nowhere else. Turn that setting off."
            )


def _keep_output(module: nn.Module, inputs: object, output: Any) -> Any:
    return sdk.load().recomputationCheckpoint(output)
