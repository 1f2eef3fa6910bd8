"""Headrace's loader under Lightning, on two processes.

python examples/with_lightning.py PATH
"""

from __future__ import annotations

import sys
from typing import Any

import lightning
import timm
import torch

import headrace


class Classifier(lightning.LightningModule):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.source = headrace.open_dataset(path)
        self.model = timm.create_model("resnet18", num_classes=len(self.source.classes))
        self.labels: list[torch.Tensor] = []

    def train_dataloader(self) -> Any:
        """It shards itself. `drop_last` gives each process the same number of batches."""
        pipeline = headrace.get_preprocessing_pipeline(train=True, input_size=64)
        place = {"rank": self.global_rank, "world_size": self.trainer.world_size}
        return headrace.Loader(self.source, pipeline, 8, shuffle=True, drop_last=True, **place)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        self.labels.append(labels)
        return torch.nn.functional.cross_entropy(self.model(images), labels)

    def on_train_epoch_end(self) -> None:
        seen: Any = self.all_gather(torch.cat(self.labels))
        self.print(f"Epoch {self.current_epoch} saw the labels {seen.flatten().tolist()}")
        self.labels.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    quiet: Any = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(Classifier(sys.argv[1]))
