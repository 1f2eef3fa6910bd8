"""The size of a batch, the order of the samples, and who loads them."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class LoadingSpec:
    micro_batch_size: int = setting(32, "samples per forward pass", least=1)
    gradient_accumulation: int = setting(1, "micro-batches per replica and update", least=1)
    replicas: Optional[int] = setting(
        None, "data-parallel copies; unset, the processes of the first launch", least=1
    )
    seed: int = setting(0, "decides the weights, the order and every random choice", least=0)
    class_balance: str = setting(
        "none",
        "make rare classes count equally, by weighting the loss or by sampling them more often",
        choices=("none", "loss", "sampler"),
    )
    aug_repeats: int = setting(
        1, "repeated augmentation: differently augmented copies of an image in a row", least=1
    )
    max_damaged: float = setting(
        0.05,
        "share of training images that may be unreadable; 0 makes the first one fatal",
        least=0,
        most=1,
        free=True,
    )
    workers: Optional[int] = setting(
        None, "decoding threads per process; unset, its share of the cores", least=0, free=True
    )
    dataloader_rebatch_size: Optional[int] = setting(
        None, "images that a worker prepares at a time", least=1, free=True
    )

    @property
    def micro_batches(self) -> int:
        """Micro-batches per update."""
        return self.gradient_accumulation * (self.replicas or 1)

    @property
    def global_batch_size(self) -> int:
        """Samples per update."""
        return self.micro_batch_size * self.micro_batches
