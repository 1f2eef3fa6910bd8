"""The size of a batch, the order of the samples, and who loads them."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class LoadingSpec:
    micro_batch_size: int = setting(32, "batch size of one forward pass", least=1)
    gradient_accumulation: int = setting(1, "micro-batches per replica and optimizer step", least=1)
    replicas: Optional[int] = setting(
        None, "data-parallel replicas (default: the first launch's world size)", least=1
    )
    seed: int = setting(0, "random seed for initialisation, shuffling and augmentation", least=0)
    class_balance: str = setting(
        "none",
        "counter class imbalance, by a weighted loss or by oversampling rare classes",
        choices=("none", "loss", "sampler"),
    )
    aug_repeats: int = setting(
        1, "repeated augmentation: augmented copies of each image in a row", least=1
    )
    max_damaged: float = setting(
        0.05,
        "fraction of training images that may be corrupt; 0 stops at the first",
        least=0,
        most=1,
        free=True,
    )
    workers: Optional[int] = setting(
        None, "data loading threads per process (default: its cores)", least=0, free=True
    )
    dataloader_rebatch_size: Optional[int] = setting(
        None, "images that a data loading worker prepares at a time", least=1, free=True
    )

    @property
    def micro_batches(self) -> int:
        """Micro-batches per update."""
        return self.gradient_accumulation * (self.replicas or 1)

    @property
    def global_batch_size(self) -> int:
        """Samples per update."""
        return self.micro_batch_size * self.micro_batches
