"""How gradients become updates."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.setting import setting

MOMENTUM_SGD = ("sgd", "sgd_combined", "sgdw", "muon")
OPTIMIZERS = (*MOMENTUM_SGD, "adam", "adamw", "rmsprop", "rmsprop_tf", "lamb")


@dataclass(frozen=True)
class OptimizerSpec:
    optimizer: str = setting(
        "sgd", "optimizer; sgd_combined is sgd except on an IPU", choices=OPTIMIZERS
    )
    lr: float = setting(0.01, "peak learning rate", least=0)
    head_lr_factor: float = setting(1.0, "learning rate of the head, as a multiple of lr", above=0)
    layer_decay: Optional[float] = setting(
        None, "layer-wise learning rate decay: the factor per block", above=0, most=1
    )
    clip_grad: Optional[float] = setting(None, "clip gradients to this total norm", above=0)
    momentum: float = setting(0.0, "momentum of SGD and RMSprop", least=0, below=1)
    nesterov: bool = setting(False, "Nesterov momentum for SGD")
    weight_decay: float = setting(1e-4, "weight decay, except on biases and norms", least=0)
    decay_biases: bool = setting(False, "apply weight decay to biases and norms too")
    independent_decay: bool = setting(
        False, "divide each parameter's weight decay by its peak learning rate"
    )
    muon_lr: float = setting(
        0.02, "Muon's peak learning rate for the body's matrices; the rest take SGD at lr", above=0
    )
    muon_momentum: float = setting(0.95, "Muon's Nesterov momentum", least=0, below=1)
    muon_steps: int = setting(5, "Muon's Newton-Schulz iterations", least=1, most=100)
    muon_normalize: bool = setting(
        False, "in place of decay, Muon rescales each matrix to a norm of sqrt(rows)"
    )
    optimizer_eps: float = setting(1e-8, "epsilon of Adam, AdamW, RMSprop and LAMB", above=0)
    rmsprop_decay: float = setting(0.99, "smoothing constant (alpha) of RMSprop", least=0, below=1)
    loss_scaling: float = setting(1.0, "loss scale for float16 training", above=0)
    initial_loss_scaling: Optional[float] = setting(
        None, "first loss scale, which doubles at even intervals up to loss_scaling", above=0
    )
