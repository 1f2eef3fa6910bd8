"""A run is a list of phases, each described by settings of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from headrace.config.model_names import natural_size
from headrace.config.sections.preprocessing import IMAGENET_MEAN, IMAGENET_STD, scaled
from headrace.config.settings import Config

HALF_RESOLUTION_LR = 0.25
"""Graphcore's, for plain SGD after training from scratch at half the size. It wrecks others."""


@dataclass(frozen=True)
class Phase:
    config: Config
    fine_tuning: bool = False

    @property
    def name(self) -> str:
        return "fine-tuning" if self.fine_tuning else "main"


def with_preprocessing(config: Config) -> Config:
    """Give each unset preprocessing setting the value that suits training from scratch."""
    return replace(
        config,
        image_size=config.image_size or natural_size(config.model),
        interpolation=config.interpolation or "bilinear",
        crop_ratio=config.crop_ratio or 0.875,
        crop_mode=config.crop_mode or "center",
        mean=config.mean or IMAGENET_MEAN,
        std=config.std or IMAGENET_STD,
    )


def main_phase(config: Config) -> Phase:
    config = with_preprocessing(config)
    assert config.image_size
    size = config.train_image_size or scaled(
        config.image_size, 0.5 if config.half_res_training else 1
    )
    return Phase(replace(config, image_size=size, train_image_size=None, half_res_training=False))


def fine_tuning_phase(config: Config) -> Phase:
    """At full size, on the crops that validation will see."""
    lr = config.fine_tune_lr
    if lr is None and config.half_res_training and not (config.pretrained or config.weights):
        lr = HALF_RESOLUTION_LR
    plain_sgd = {"optimizer": "sgd", "momentum": 0.0, "head_lr_factor": 1.0, "layer_decay": None}
    plain_sgd.update(nesterov=False)
    tenth = {"lr": config.lr / 10, "muon_lr": config.muon_lr / 10}
    optimizer: dict[str, Any] = tenth if lr is None else {**plain_sgd, "lr": lr}
    settings = replace(
        with_preprocessing(config),
        **optimizer,
        initial_image_size=None,
        stem_epochs=None,
        half_res_training=False,
        train_image_size=None,
        epochs=config.fine_tune_epoch or config.epochs,
        training_steps=None,
        micro_batch_size=config.fine_tune_micro_batch_size or config.micro_batch_size,
        gradient_accumulation=(
            config.fine_tune_gradient_accumulation or config.gradient_accumulation
        ),
        lr_schedule="cosine",
        lr_scheduler_freq=0.0,
        warmup_epochs=0.0,
        warmup_steps=None,
        initial_loss_scaling=None,
        mixup_alpha=0.0,
        cutmix_lambda_low=0.0,
        cutmix_lambda_high=0.0,
        weight_avg_strategy="none",
    )
    return Phase(settings, fine_tuning=True)


def phases_of(config: Config) -> list[Phase]:
    return [main_phase(config), *([fine_tuning_phase(config)] if config.fine_tune_epoch else [])]
