"""Float16 compute, with float16 or float32 master weights."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from headrace.models.classifier import Classifier


def set_precision(classifier: Classifier, precision: str) -> None:
    if precision == "16.16":
        classifier.half()
    elif precision == "16.32":
        classifier.mean, classifier.std = classifier.mean.half(), classifier.std.half()
        # PopTorch computes in float32 wherever the two types meet, so the weights have to be cast.
        # Each module casts its own, which keeps them on its pipeline stage. Batch norm is the
        # exception: PopTorch casts its weights to the input's type.
        for module in classifier.model.modules():
            if module._parameters and not isinstance(module, _BatchNorm):
                module.register_forward_pre_hook(_use_halves)
                module.register_forward_hook(_use_masters)


def _use_halves(module: Any, inputs: object) -> None:
    module._masters = dict(module.named_parameters(recurse=False))
    module._parameters.update({name: master.half() for name, master in module._masters.items()})


def _use_masters(module: nn.Module, inputs: object, output: object) -> None:
    module._parameters.update(vars(module).pop("_masters"))
