"""Fast, exact training of image classifiers. The names listed here are the public interface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from headrace import transforms
    from headrace.api.check import check
    from headrace.api.data import get_data
    from headrace.api.fit import fit
    from headrace.api.model import load_model
    from headrace.api.pack import pack
    from headrace.api.settings import load_config
    from headrace.api.suggesting import suggest
    from headrace.datasets.factory import open_dataset
    from headrace.datasets.loading.loader import Loader
    from headrace.datasets.sources.base import Source
    from headrace.datasets.transforms.pipeline import (
        get_multicrop_pipeline,
        get_preprocessing_pipeline,
        match_preprocess,
    )
    from headrace.datasets.transforms.steps import IgnoreBboxIfPresent
    from headrace.errors import HeadraceError
    from headrace.export.optimize import optimize_model
    from headrace.export.optimized import load_optimized
    from headrace.objectives.base import Objective
    from headrace.train.callbacks.base import Callback

__all__ = [
    "Callback",
    "HeadraceError",
    "IgnoreBboxIfPresent",
    "Loader",
    "Objective",
    "Source",
    "check",
    "fit",
    "get_data",
    "get_multicrop_pipeline",
    "get_preprocessing_pipeline",
    "load_config",
    "load_model",
    "load_optimized",
    "match_preprocess",
    "open_dataset",
    "optimize_model",
    "pack",
    "suggest",
    "transforms",
]

# Imported on first use, so that the command line answers without waiting for torch.
_HOMES = {
    "Callback": "train.callbacks.base",
    "HeadraceError": "errors",
    "IgnoreBboxIfPresent": "datasets.transforms.steps",
    "Loader": "datasets.loading.loader",
    "Objective": "objectives.base",
    "Source": "datasets.sources.base",
    "check": "api.check",
    "fit": "api.fit",
    "get_data": "api.data",
    "get_multicrop_pipeline": "datasets.transforms.pipeline",
    "get_preprocessing_pipeline": "datasets.transforms.pipeline",
    "load_config": "api.settings",
    "load_model": "api.model",
    "load_optimized": "export.optimized",
    "match_preprocess": "datasets.transforms.pipeline",
    "open_dataset": "datasets.factory",
    "optimize_model": "export.optimize",
    "pack": "api.pack",
    "suggest": "api.suggesting",
}


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return importlib.import_module("headrace.transforms")
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute '{name}'")
    return getattr(importlib.import_module(f"headrace.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
