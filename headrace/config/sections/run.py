"""What a run validates, logs and saves."""

from dataclasses import dataclass
from typing import Optional, Tuple

from headrace.config.sections.setting import setting
from headrace.config.tasks import TASKS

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
BEST_METRICS = (*dict.fromkeys(name for task in TASKS.values() for name in task.metrics), "loss")


@dataclass(frozen=True)
class RunSpec:
    run_dir: Optional[str] = setting(
        None, "folder for checkpoints and logs (default: a new one in runs/)", free=True
    )
    auto_settings: Tuple[str, ...] = setting(
        (),
        "settings to choose automatically from the data and the model, unless given",
        choices=CHOOSABLE,
        free=True,
    )
    validation_mode: str = setting(
        "during",
        "validate during training, only after it, or never",
        choices=("none", "during", "after"),
        free=True,
    )
    validation_frequency: int = setting(1, "epochs between validations", least=1, free=True)
    best_metric: str = setting(
        "top1",
        "validation metric that selects best.pt; top1 means the task's main metric",
        choices=BEST_METRICS,
    )
    early_stopping: Optional[int] = setting(
        None, "stop after this many epochs with no gain in the validation metric", least=1
    )
    log_every: int = setting(10, "optimizer steps between log entries", least=1, free=True)
    checkpoint_every: int = setting(
        0, "also save a checkpoint every N steps; 0 saves only each epoch", least=0, free=True
    )
    keep_checkpoints: int = setting(2, "number of recent checkpoints to keep", least=1, free=True)
    wandb: bool = setting(False, "log to Weights & Biases", free=True)
    tensorboard: bool = setting(False, "log to TensorBoard, in the run folder", free=True)
