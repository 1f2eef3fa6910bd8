"""How long a run is, and how its learning rate moves."""

from dataclasses import dataclass
from typing import Optional, Tuple

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class ScheduleSpec:
    epochs: int = setting(10, "passes over the training set", least=0)
    training_steps: Optional[int] = setting(None, "length in updates, in place of epochs", least=1)
    lr_schedule: str = setting(
        "cosine",
        "how the learning rate decays",
        choices=("cosine", "step", "exponential", "constant"),
    )
    lr_decay: float = setting(0.5, "factor of each step or exponential decay", above=0, most=1)
    lr_epoch_decay: Tuple[float, ...] = setting((), "epochs of the step decays", least=0)
    lr_scheduler_freq: float = setting(
        0.0, "learning rate changes per epoch; 0 is every update", least=0
    )
    warmup_epochs: float = setting(0.0, "length of the linear warm-up", least=0)
    warmup_steps: Optional[int] = setting(None, "the same in updates", least=0)
    decay_after_warmup: bool = setting(False, "start the cosine when the warm-up ends, not with it")
    ema_decay: Optional[float] = setting(
        None,
        "validate and save an EMA of the weights, with this decay per update",
        above=0,
        below=1,
    )
    weight_avg_strategy: str = setting(
        "none",
        "end on an average of each epoch's weights (SWA)",
        choices=("none", "mean", "exponential"),
    )
    weight_avg_exp_decay: float = setting(
        0.99, "decay of the exponential average", least=0, below=1
    )
    weight_avg_debias: bool = setting(
        True, "keep that average from leaning towards the first epoch", released=False
    )
    weight_avg_N: int = setting(-1, "average only this many last epochs; -1 is all", least=-1)
    initial_image_size: Optional[int] = setting(
        None, "progressive resizing: train at this short side first, and grow from it", least=8
    )
    half_res_training: bool = setting(False, "run the main phase at half of image_size")
    fine_tune_epoch: int = setting(0, "epochs on validation's crops, afterwards", least=0)
    fine_tune_lr: Optional[float] = setting(
        None,
        "run that phase with plain SGD at this learning rate; unset, it keeps the optimizer, at "
        "a tenth of lr",
        least=0,
    )
    fine_tune_micro_batch_size: Optional[int] = setting(None, "unset, the main phase's", least=1)
    fine_tune_gradient_accumulation: Optional[int] = setting(None, "likewise", least=1)
    fine_tune_first_trainable_layer: Optional[str] = setting(None, "modules before it are frozen")
