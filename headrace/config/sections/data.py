"""Which images and labels make up a dataset, and its splits."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.setting import setting
from headrace.config.sections.storage import StorageSpec

SYNTHETIC_DATA = ("generated", "synthetic", "real")
IMAGENET_DATA = ("imagenet", "imagenet1k", "imagenet21k")
STORED_DATA = ("auto", "folder", "webdataset", "tfrecord", *IMAGENET_DATA, "cifar10", "cifar100")


@dataclass(frozen=True)
class DataSpec(PixelSpec, StorageSpec):
    data: str = setting(
        "auto",
        "the kind of dataset; auto detects it from data_path",
        choices=(*STORED_DATA, "shapes", *SYNTHETIC_DATA),
        free=True,
    )
    data_path: Optional[str] = setting(None, "the dataset's folder", free=True)
    iterations: int = setting(
        100, "length of generated, synthetic and real data, in host calls", least=1
    )
    holdout: float = setting(
        0.0, "share of each class kept for validation, if there is no such split", least=0, below=1
    )
