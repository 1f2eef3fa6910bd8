"""How long a run is, and how its learning rate moves."""

import re
from dataclasses import dataclass
from typing import Any, Optional, Tuple

from headrace.config.sections.setting import setting
from headrace.errors import SettingsError

FITTED_SETTINGS = (
    *("training_steps", "epochs", "warmup_steps", "lr_epoch_decay", "lr_decay", "stem_epochs"),
    *("weight_avg_N", "fine_tune_epoch", "validation_frequency", "novelty"),
)
"""Those that `time_limit` chooses."""
_DURATION = re.compile(
    r"(\d*\.?\d+)\s*(?:(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?)\s*"
)


def _parse_duration(given: Any) -> float:
    """In seconds, which a bare number is too."""
    text = re.sub(
        r"^[\d.]+$",
        r"\g<0>s",
        str(getattr(given, "total_seconds", lambda: given)()).strip().lower(),
    )
    parts = _DURATION.findall(text)
    seconds = sum(float(number) * (3600 if h else 60 if m else 1) for number, h, m, _ in parts)
    if not seconds or _DURATION.sub("", text):
        raise SettingsError(f"time_limit must be a time such as 90s, 20m or 1h30m, not '{given}'.")
    return seconds


@dataclass(frozen=True)
class ScheduleSpec:
    epochs: int = setting(10, "number of training epochs", least=0)
    training_steps: Optional[int] = setting(None, "train for N steps instead of epochs", least=1)
    time_limit: Optional[float] = setting(
        None,
        "train for this long, such as 90s, 20m or 2h, instead of epochs",
        parse=_parse_duration,
        free=True,
    )
    length_changes: Tuple[int, ...] = setting(
        (),
        "pairs of a step and the training_steps from then on; time_limit fills it in",
        least=1,
        free=True,
    )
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
