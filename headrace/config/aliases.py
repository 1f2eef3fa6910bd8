"""What other trainers call our settings, and what to say of a name that is not ours."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection

GRAPHCORE = {
    "epoch": "epochs",
    "warmup_epoch": "warmup_epochs",
    "batch_size": "micro_batch_size",
    "imagenet_data_path": "data_path",
    "dataloader_worker": "workers",
    "checkpoint_path": "run_dir",
    "checkpoint_output_dir": "run_dir",
    "dataset": "data",
    "dataset_path": "data_path",
    "dataloader_workers": "workers",
    "rebatched_worker_size": "dataloader_rebatch_size",
    "replication_factor": "replicas",
    "learning_rate": "lr",
    "random_seed": "seed",
}

TIMM = {
    "opt": "optimizer",
    "reprob": "random_erasing",
    "opt_eps": "optimizer_eps",
    "sched": "lr_schedule",
    "decay_rate": "lr_decay",
    "decay_milestones": "lr_epoch_decay",
    "crop_pct": "crop_ratio",
    "img_size": "image_size",
    "data_dir": "data_path",
    "output": "run_dir",
    "initial_checkpoint": "weights",
    "grad_accum_steps": "gradient_accumulation",
    "smoothing": "label_smoothing",
    "mixup": "mixup_alpha",
    "drop": "dropout",
    "sync_bn": "sync_batchnorm",
    "bn_momentum": "batchnorm_momentum",
    "log_wandb": "wandb",
}

ALIASES = {**GRAPHCORE, **TIMM, "wd": "weight_decay", "weight_avg_n": "weight_avg_N"}

VALUE_ALIASES = {
    "normalization_location": {"ipu": "device"},
    "precision": {"bf16": "bfloat16", "float32": "32.32", "fp32": "32.32", "fp16": "16.32"},
    "device": {"gpu": "cuda"},
    "train_crop": {"centre": "center"},
    "lr_schedule": {"multistep": "step"},
}

AMP_PRECISIONS = {"float16": "16.32", "bfloat16": "bfloat16"}
"""For timm's --amp-dtype."""

COUNTERPARTS = {
    "amp": "precision",
    "aa": "auto_augment",
    "checkpoint_hist": "keep_checkpoints",
    "cutmix": "cutmix_lambda_high",
    "cutmix_minmax": "cutmix_lambda_high",
    "decay_epochs": "lr_epoch_decay",
    "ema": "ema_decay",
    "eval_metric": "best_metric",
    "grad_checkpointing": "recompute_mode",
    "gradient_clip_val": "clip_grad",
    "hflip": "horizontal_flip",
    "input_size": "image_size",
    "log_interval": "log_every",
    "max_epochs": "epochs",
    "model_ema": "ema_decay",
    "model_ema_decay": "ema_decay",
    "num_workers": "workers",
    "patience": "early_stopping",
    "recovery_interval": "checkpoint_every",
    "scale": "min_crop_area",
    "torchcompile": "compile",
    "torchcompile_mode": "compile",
    "val_interval": "validation_frequency",
    "vflip": "vertical_flip",
}
"""Our setting for the same job. It may take other values, so it is named and not assumed."""


def hint(wrong: str, known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """A sentence, with a space before it, on which of `known` was meant; or nothing.

    A name that merely looks alike means something else, as lr_decay does to layer_decay.
    """
    if COUNTERPARTS.get(wrong) in known:
        return f" '{spell(COUNTERPARTS[wrong])}' does that job here."
    typos = [name for name in known if _is_typo(wrong, name)]
    nearest = difflib.get_close_matches(wrong, typos, n=1, cutoff=0)
    return f" Did you mean '{spell(nearest[0])}'?" if nearest else ""


def _is_typo(typed: str, name: str) -> bool:
    words, wanted = re.split("[-_]", typed.lower()), name.lower().split("_")
    if "".join(words) == "".join(wanted):
        return True
    return len(words) == len(wanted) and all(map(_is_misspelling, words, wanted))


def _is_misspelling(word: str, wanted: str) -> bool:
    swaps = (wanted[:i] + wanted[i : i + 2][::-1] + wanted[i + 2 :] for i in range(len(wanted)))
    if word in swaps:
        return True
    return word[:1] == wanted[:1] and difflib.SequenceMatcher(None, word, wanted).ratio() >= 0.8
