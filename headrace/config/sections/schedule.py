"""How long a run is, and how its learning rate moves."""

from dataclasses import dataclass
from typing import Optional, Tuple

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class ScheduleSpec:
    epochs: int = setting(10, "number of training epochs", least=0)
    training_steps: Optional[int] = setting(None, "train for N steps instead of epochs", least=1)
    lr_schedule: str = setting(
        "cosine",
        "learning rate schedule",
        choices=("cosine", "linear", "step", "exponential", "constant"),
    )
    lr_decay: float = setting(0.5, "gamma of the step and exponential schedules", above=0, most=1)
    lr_epoch_decay: Tuple[float, ...] = setting((), "milestones of the step schedule", least=0)
    lr_scheduler_freq: float = setting(
        0.0, "learning rate changes per epoch; 0 is every step", least=0
    )
    warmup_epochs: float = setting(0.0, "linear learning rate warm-up, in epochs", least=0)
    warmup_steps: Optional[int] = setting(None, "linear learning rate warm-up, in steps", least=0)
    decay_after_warmup: bool = setting(False, "start a cosine or linear decay after the warm-up")
    stem_epochs: Optional[float] = setting(
        None, "end the stem's own schedule after this many epochs, and then freeze it", above=0
    )
    ema_decay: Optional[float] = setting(
        None, "validate and save an EMA of the weights, with this decay per step", above=0, below=1
    )
    weight_avg_strategy: str = setting(
        "none",
        "SWA: end on an average of the weights after each epoch",
        choices=("none", "mean", "exponential"),
    )
    weight_avg_exp_decay: float = setting(
        0.99, "decay per epoch of exponential SWA", least=0, below=1
    )
    weight_avg_debias: bool = setting(True, "bias-correct exponential SWA", released=False)
    weight_avg_N: int = setting(-1, "SWA averages the last N epochs; -1 is all", least=-1)
    initial_image_size: Optional[int] = setting(
        None, "progressive resizing: the short side to start training at", least=8
    )
    resizing_span: Tuple[float, ...] = setting(
        (),
        "fractions of the run between which the size grows each epoch (default: four even stages)",
        least=0,
        most=1,
    )
    half_res_training: bool = setting(False, "train at half of image_size until fine-tuning")
    fine_tune_epoch: int = setting(0, "epochs of final fine-tuning, on validation's crops", least=0)
    fine_tune_lr: Optional[float] = setting(
        None,
        "run the final fine-tuning with plain SGD at this rate (default: same optimizer, lr/10)",
        least=0,
    )
    fine_tune_micro_batch_size: Optional[int] = setting(
        None, "batch size in the final fine-tuning (default: micro_batch_size)", least=1
    )
    fine_tune_gradient_accumulation: Optional[int] = setting(
        None, "gradient accumulation in the final fine-tuning (default: unchanged)", least=1
    )
    fine_tune_first_trainable_layer: Optional[str] = setting(
        None, "freeze the modules before this one in the final fine-tuning"
    )
