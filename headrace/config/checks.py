"""Settings that contradict each other. These are found before any data is read."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from headrace.config.model_names import is_user_model, timm_name
from headrace.config.phases import phases_of
from headrace.config.sections.model import DROPOUTS
from headrace.config.sections.optimizer import MOMENTUM_SGD
from headrace.config.settings import FIELDS, Config
from headrace.config.tasks import TASKS
from headrace.errors import SettingsError

NOT_ON_IPU = ("nesterov", "stem_epochs", "sync_batchnorm", "tta")


def check_new_run(config: Config) -> None:
    """What a stored run may have been started with, and no new one should."""
    if config.teacher and (
        config.initial_image_size or config.train_image_size or config.half_res_training
    ):
        raise SettingsError(
            "A student trains at its own image_size. Remove the other sizes, or the teacher."
        )
    if config.lr_schedule == "step" and not config.lr_epoch_decay:
        raise SettingsError(
            "lr_schedule is step, but lr_epoch_decay names no epochs, so the learning rate would "
            "never fall. Give them, as in --lr-epoch-decay 30 60, or use constant."
        )


def settings_for_task(
    task: str, settings: Mapping[str, Any], stated: Collection[str]
) -> dict[str, Any]:
    """Defaults for those that the task has no use for. It is an error to have stated one."""
    metric, own = settings["best_metric"], (*TASKS[task].metrics, "loss")
    if metric not in ("top1", *own):  # the default stands for any task's main metric
        owners = " and ".join(name for name, spec in TASKS.items() if metric in spec.metrics)
        raise SettingsError(
            f"best_metric {metric} is for {owners}, and the task is {task}. "
            f"Use one of {', '.join(own)}."
        )
    defaults = {name: FIELDS[name].default for name in TASKS[task].unused}
    for name, default in defaults.items():
        if name in stated and settings[name] != default:
            raise SettingsError(
                f"{name} is {settings[name]}, which means nothing for {task}. Leave it out."
            )
    return defaults


def check_for_ipu(config: Config) -> None:
    """What no IPU can train with, whatever the machine."""
    if config.precision == "bfloat16":
        raise SettingsError("An IPU has no bfloat16. Set precision to 16.16, 16.32 or 32.32.")
    if config.initial_image_size:
        raise SettingsError("An IPU compiles for one image size. Remove initial_image_size.")
    for name in NOT_ON_IPU:
        if getattr(config, name) != FIELDS[name].default:
            raise SettingsError(f"The IPU backend has no {name}. Remove it, or use another device.")
    if config.optimizer in ("sgdw", "muon"):
        raise SettingsError(f"PopTorch has no {config.optimizer}. Use sgd, or another device.")
    if config.clip_grad and config.optimizer in ("lamb", "rmsprop", "rmsprop_tf"):
        raise SettingsError(
            f"PopTorch's {config.optimizer} cannot clip gradients. Remove clip_grad, or use sgd, "
            "adam or adamw."
        )
    stages = config.stages
    for phase in phases_of(config):
        accumulation = phase.config.gradient_accumulation
        if accumulation < 2 * stages - 1:
            name = ("fine_tune_" if phase.fine_tuning else "") + "gradient_accumulation"
            raise SettingsError(
                f"A pipeline of {stages} stages needs {name} of at least {2 * stages - 1}, and it "
                f"is {accumulation}. Raise it, or use fewer pipeline_splits."
            )


def contradictions(c: Config) -> Iterator[str]:
    if c.data_path and c.data in ("shapes", "generated", "synthetic"):
        yield f"data is {c.data}, which reads no files, but data_path is set. Remove one of them."
    if c.pretrained and c.weights:
        yield "pretrained and weights each name the starting weights. Set only one of them."
    if c.pretrained and c.norm_type != "batch":
        yield (
            f"pretrained weights need the model's own norm layers, but norm_type is {c.norm_type}. "
            "Set norm_type to batch, or pretrained to false."
        )
    for name, plain in (("efficientnet_group_dim", 1), ("efficientnet_expand_ratio", 6)):
        if getattr(c, name) != plain and c.pretrained:
            yield f"There are no pretrained weights with this {name}. Set it to {plain}."
        if getattr(c, name) != plain and not timm_name(c.model).startswith("efficientnet_b"):
            yield f"{name} is for efficientnet-b0 to -b7, but model is {c.model}. Remove it."
    for name in DROPOUTS:
        if getattr(c, name) and is_user_model(c.model):
            yield f"{name} is for timm's models, and model is {c.model}. Set it in that code."
    for name in ("mean", "std"):
        if getattr(c, name) is not None and len(getattr(c, name)) != 3:
            yield f"{name} needs three numbers, for red, green and blue."
    if c.use_bbox_info and c.train_crop != "resized":
        yield f"use_bbox_info steers resized crops, but train_crop is {c.train_crop}. Change one."
    if c.cutmix_lambda_low > c.cutmix_lambda_high:
        yield (
            f"cutmix_lambda_low ({c.cutmix_lambda_low}) is above cutmix_lambda_high "
            f"({c.cutmix_lambda_high}). Raise the high one."
        )
    if c.micro_batch_size < 2 and (c.mixup_alpha or c.uses_cutmix):
        mixer = "mixup_alpha" if c.mixup_alpha else "cutmix_lambda_high"
        yield f"{mixer} mixes images within a micro-batch, so micro_batch_size must be 2 or more."
    if c.nesterov and not (c.momentum and c.optimizer in MOMENTUM_SGD):
        yield (
            f"nesterov needs SGD with a momentum, and this is {c.optimizer} with momentum "
            f"{c.momentum:g}. Change those, or pass --no-nesterov."
        )
    if not c.lr and (c.independent_decay or c.optimizer == "muon"):
        yield "lr must be above 0 with muon or independent_decay, which are scaled by it."
    if c.alternating_flip and not c.horizontal_flip:
        yield "alternating_flip needs horizontal_flip. Turn that on, or pass --no-alternating-flip."
    if c.resizing_span and not (len(c.resizing_span) == 2 and operator.lt(*c.resizing_span)):
        yield "resizing_span is two rising fractions of the run, such as 0.4 0.8."
    if c.lr_epoch_decay and c.lr_schedule != "step":
        yield f"lr_epoch_decay needs lr_schedule step, not {c.lr_schedule}. Change one of them."
    if c.initial_loss_scaling and c.initial_loss_scaling > c.loss_scaling:
        yield (
            f"initial_loss_scaling ({c.initial_loss_scaling:g}) is above loss_scaling "
            f"({c.loss_scaling:g}), and the scale only rises. Lower the initial one."
        )
    if c.recompute_mode == "manual" and not c.recompute_checkpoints:
        yield "recompute_mode is manual, but recompute_checkpoints is empty. Fill it, or use auto."
    if c.half_res_training and c.train_image_size:
        yield "half_res_training and train_image_size each set the training size. Remove one."
    if c.half_res_training and not c.fine_tune_epoch:
        yield (
            "half_res_training must end with a phase at full size, but fine_tune_epoch is 0. "
            "Set it to 1 or more."
        )
    if c.fine_tune_first_trainable_layer and not c.fine_tune_epoch:
        yield (
            "fine_tune_first_trainable_layer is for the fine-tuning phase, but fine_tune_epoch "
            "is 0. Set it to 1 or more, or remove the layer."
        )
    if c.early_stopping and c.validation_mode != "during":
        yield (
            f"early_stopping watches each epoch's score, but validation_mode is "
            f"{c.validation_mode}. Set that to during, or remove early_stopping."
        )
    if not (c.epochs or c.training_steps or c.linear_probe):
        yield "epochs must be at least 1, unless linear_probe is to be the whole run."
    at, lengths = c.length_changes[::2], c.length_changes[1::2]
    if len(at) != len(lengths) or any(map(int.__ge__, at, lengths)) or sorted(at) != list(at):
        yield "length_changes needs pairs of a step and a greater length, in order. Remove it."
    if c.weight_avg_N == 0:
        yield "weight_avg_N cannot be 0. Give a number of epochs, or -1 for all."
    stages = c.stages
    if len(c.available_memory_proportion) not in (0, 1, stages):
        yield (
            f"available_memory_proportion has {len(c.available_memory_proportion)} values, but "
            f"pipeline_splits makes {stages} stages. Give one value, or one per stage."
        )
