"""Steps to compose into a pipeline. docs/preprocessing.md describes each."""

from headrace.datasets.transforms.colour import (
    ColorJitter,
    GaussianBlur,
    RandomGrayscale,
    RandomQuarterTurn,
    RandomSolarize,
    RandomVerticalFlip,
)
from headrace.datasets.transforms.pipeline import MultiCropPipeline, Pipeline
from headrace.datasets.transforms.policies import (
    AutoAugment,
    RandAugment,
    RandomErasing,
    TrivialAugment,
)
from headrace.datasets.transforms.steps import (
    CenterCrop,
    JitteredResize,
    Letterbox,
    Normalize,
    OnArray,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
    ToByte,
    ToFloat,
    ToHalf,
    ToTensor,
)

Compose = Pipeline
"""torchvision's name for it."""

__all__ = [
    "AutoAugment",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "GaussianBlur",
    "JitteredResize",
    "Letterbox",
    "MultiCropPipeline",
    "Normalize",
    "OnArray",
    "Pipeline",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomQuarterTurn",
    "RandomResizedCrop",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToByte",
    "ToFloat",
    "ToHalf",
    "ToTensor",
    "TrivialAugment",
]
