"""What a run validates, logs and saves."""

from dataclasses import dataclass
from typing import Optional, Tuple

from headrace.config.sections.setting import setting

CHOOSABLE = (
    "resize_mode",
    "image_size",
    "class_balance",
    "best_metric",
    "linear_probe",
    "lr",
    "head_lr_factor",
    "layer_decay",
    "freeze",
)
BEST_METRICS = ("top1", "balanced_accuracy", "macro_f1", "mean_average_precision", "loss")


@dataclass(frozen=True)
class RunSpec:
    run_dir: Optional[str] = setting(None, "the run's folder; unset, a new one in runs/", free=True)
    auto_settings: Tuple[str, ...] = setting(
        (),
        "settings that a new run chooses from its data and its model, unless they are given",
        choices=CHOOSABLE,
        free=True,
    )
    validation_mode: str = setting(
        "during", "when to validate", choices=("none", "during", "after"), free=True
    )
    validation_frequency: int = setting(1, "epochs between validations", least=1, free=True)
    best_metric: str = setting(
        "top1",
        "what chooses best.pt; on multi-label data, top1 means mean_average_precision",
        choices=BEST_METRICS,
    )
    early_stopping: Optional[int] = setting(
        None, "end the run after this many epochs with no better best_metric", least=1
    )
    log_every: int = setting(10, "updates between lines of metrics.jsonl", least=1, free=True)
    checkpoint_every: int = setting(
        0, "updates between checkpoints, besides one per epoch", least=0, free=True
    )
    keep_checkpoints: int = setting(2, "recent checkpoints to keep", least=1, free=True)
    wandb: bool = setting(False, "log to Weights & Biases", free=True)
    tensorboard: bool = setting(False, "log to the run's tensorboard/ folder", free=True)
