"""How gradients become updates."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.setting import setting

OPTIMIZERS = ("sgd", "sgd_combined", "adam", "adamw", "rmsprop", "rmsprop_tf", "lamb")


@dataclass(frozen=True)
class OptimizerSpec:
    optimizer: str = setting("sgd", "off the IPU, sgd_combined is sgd", choices=OPTIMIZERS)
    lr: float = setting(0.01, "peak learning rate", least=0)
    head_lr_factor: float = setting(
        1.0, "the classifier's learning rate, as a multiple of lr", above=0
    )
    layer_decay: Optional[float] = setting(
        None, "factor on the learning rate for each block from the output", above=0, most=1
    )
    clip_grad: Optional[float] = setting(None, "the most that the gradient's norm may be", above=0)
    momentum: float = setting(0.0, "for SGD and RMSprop", least=0, below=1)
    weight_decay: float = setting(1e-4, "skips biases and norm parameters", least=0)
    optimizer_eps: float = setting(1e-8, "for the adaptive optimizers", above=0)
    rmsprop_decay: float = setting(0.99, "RMSprop's smoothing", least=0, below=1)
    loss_scaling: float = setting(1.0, "factor on the loss, undone in the update", above=0)
    initial_loss_scaling: Optional[float] = setting(
        None, "start here, and double in even stages up to loss_scaling", above=0
    )
