"""Every setting, once: its type, its default, its limits and its line of help."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1

SYNTHETIC_DATA = ("generated", "synthetic", "real")
IMAGENET_DATA = ("imagenet", "imagenet1k", "imagenet21k")
STORED_DATA = ("auto", "folder", "webdataset", "tfrecord", *IMAGENET_DATA, "cifar10", "cifar100")
OPTIMIZERS = ("sgd", "sgd_combined", "adam", "adamw", "rmsprop", "rmsprop_tf", "lamb")

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

SECTIONS = {
    "data": "Data",
    "image_size": "Preprocessing",
    "model": "Model",
    "micro_batch_size": "Batch and length",
    "optimizer": "Optimisation",
    "half_res_training": "Fine-tuning phase",
    "seed": "Run",
    "device_iterations": "IPU only",
}
"""The setting that opens each section."""


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Rules: `choices`; the limits `least`, `most`, `above` and `below`; and `free`, for a
    setting that does not change the updates, and so may differ when a run resumes."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Config:
    """A run's settings. `load_config` makes one, and checks it."""

    data: str = setting(
        "auto",
        "the kind of dataset; auto detects it from data_path",
        choices=(*STORED_DATA, "shapes", *SYNTHETIC_DATA),
        free=True,
    )
    data_path: str | None = setting(None, "the dataset's folder", free=True)
    iterations: int = setting(
        100, "length of generated, synthetic and real data, in host calls", least=1
    )
    holdout: float = setting(
        0.0, "share of each class kept for validation, if there is no such split", least=0, below=1
    )
    max_damaged: float = setting(
        0.05,
        "share of training images that may be unreadable; 0 makes the first one fatal",
        least=0,
        most=1,
        free=True,
    )
    workers: int | None = setting(
        None, "decoding threads per process; unset, its share of the cores", least=0, free=True
    )
    dataloader_rebatch_size: int | None = setting(
        None, "images that a worker prepares at a time", least=1, free=True
    )

    image_size: int | None = setting(
        None, "side of the model's input; unset, the model's own", least=8, most=8192
    )
    min_image_size: int | None = setting(
        None,
        "raise published weights' own size to this, if the model takes any size",
        least=8,
        most=8192,
    )
    train_image_size: int | None = setting(
        None, "another side for the main phase's training crops", least=8, most=8192
    )
    interpolation: str | None = setting(
        None,
        "resizing filter; unset, the weights' own, or bilinear",
        choices=("bilinear", "bicubic"),
    )
    crop_ratio: float | None = setting(
        None, "share of the short side that validation keeps; unset, 0.875", above=0, most=1
    )
    mean: tuple[float, ...] | None = setting(None, "per-channel mean; unset, ImageNet's")
    std: tuple[float, ...] | None = setting(
        None, "per-channel standard deviation, likewise", above=0
    )
    train_crop: str = setting(
        "resized",
        "a random resized crop, a random shift of up to an eighth, or validation's centre crop",
        choices=("resized", "shifted", "center"),
    )
    min_crop_area: float = setting(0.08, "least area of a resized crop", above=0, most=1)
    use_bbox_info: bool = setting(False, "make each resized crop cover 10% of one of its boxes")
    horizontal_flip: bool = setting(True, "mirror half of the training images")
    auto_augment: str = setting(
        "none",
        "AutoAugment's ImageNet or CIFAR-10 policy, RandAugment, or TrivialAugment",
        choices=("none", "imagenet", "cifar10", "rand", "trivial"),
    )
    rand_augment_magnitude: int = setting(9, "RandAugment's strength", least=0, most=30)
    mixup_alpha: float = setting(0.0, "mixup's Beta parameter; 0 is off", least=0)
    cutmix_lambda_low: float = setting(0.0, "least share that cutmix keeps", least=0, most=1)
    cutmix_lambda_high: float = setting(0.0, "most that it keeps; 0 is off", least=0, most=1)
    cutmix_disable_prob: float = setting(
        0.0, "share of micro-batches without cutmix", least=0, most=1
    )
    exif_rotation: bool = setting(True, "turn photos upright; off by default for ImageNet")
    reduced_decode: bool = setting(False, "decode large training JPEGs at 1/2, 1/4 or 1/8 scale")
    eight_bit_io: bool = setting(True, "send bytes to the device, and normalise there")
    normalization_location: str = setting(
        "device", "where images are normalised", choices=("host", "device", "none")
    )

    model: str = setting("resnet18", "a timm name, a short name, or module:function")
    pretrained: bool = setting(False, "start from the model hub's weights")
    weights: str | None = setting(
        None, "start from a weights file, a checkpoint or a run's folder", free=True
    )
    norm_type: str = setting(
        "batch", "what stands where the model has batch norm", choices=("batch", "group", "none")
    )
    norm_num_groups: int = setting(32, "groups of a group norm", least=1)
    enable_fast_groupnorm: bool = setting(
        False, "group its channels by stride, which is faster on an IPU and needs other weights"
    )
    norm_eps: float | None = setting(None, "the norms' epsilon; unset, the model's own", above=0)
    batchnorm_momentum: float = setting(0.1, "weight of the newest statistics", above=0, most=1)
    frozen_batchnorm: bool = setting(
        False, "normalise with the starting weights' statistics, and leave them as they are"
    )
    efficientnet_group_dim: int = setting(1, "channels per convolution group", least=1)
    efficientnet_expand_ratio: int = setting(6, "expansion inside each block", least=1)
    small_stem: bool = setting(False, "keep a ResNet from shrinking small images at its start")
    dropout: float | None = setting(
        None, "dropout before the classifier; unset, the model's own", least=0, below=1
    )
    drop_path: float | None = setting(
        None, "stochastic depth of the last block, likewise", least=0, below=1
    )
    recompute_mode: str = setting(
        "none",
        "recompute activations to save memory: in every block, or between the checkpoints",
        choices=("none", "auto", "manual"),
        free=True,
    )
    recompute_checkpoints: tuple[str, ...] = setting(
        (), "modules whose outputs are kept, such as layer3/0", free=True
    )

    micro_batch_size: int = setting(32, "samples per forward pass", least=1)
    gradient_accumulation: int = setting(1, "micro-batches per replica and update", least=1)
    replicas: int | None = setting(
        None, "data-parallel copies; unset, the processes of the first launch", least=1
    )
    epochs: int = setting(10, "passes over the training set", least=1)
    training_steps: int | None = setting(None, "length in updates, in place of epochs", least=1)

    optimizer: str = setting("sgd", "off the IPU, sgd_combined is sgd", choices=OPTIMIZERS)
    lr: float = setting(0.01, "peak learning rate", least=0)
    head_lr_factor: float = setting(1.0, "the classifier's rate, as a multiple of lr", above=0)
    momentum: float = setting(0.0, "for SGD and RMSprop", least=0, below=1)
    weight_decay: float = setting(1e-4, "skips biases and norm parameters", least=0)
    optimizer_eps: float = setting(1e-8, "for the adaptive optimizers", above=0)
    rmsprop_decay: float = setting(0.99, "RMSprop's smoothing", least=0, below=1)
    label_smoothing: float = setting(0.0, "share of each target spread evenly", least=0, below=1)
    lr_schedule: str = setting(
        "cosine", "how the rate decays", choices=("cosine", "step", "exponential", "constant")
    )
    lr_decay: float = setting(0.5, "factor of each step or exponential decay", above=0, most=1)
    lr_epoch_decay: tuple[float, ...] = setting((), "epochs of the step decays", least=0)
    lr_scheduler_freq: float = setting(0.0, "rate changes per epoch; 0 is every update", least=0)
    warmup_epochs: float = setting(0.0, "length of the linear warm-up", least=0)
    warmup_steps: int | None = setting(None, "the same in updates", least=0)
    decay_after_warmup: bool = setting(False, "start the cosine when the warm-up ends, not with it")
    precision: str = setting(
        "32.32",
        "bits for compute, then for master weights; or bfloat16",
        choices=("32.32", "16.32", "16.16", "bfloat16"),
    )
    loss_scaling: float = setting(1.0, "factor on the loss, undone in the update", above=0)
    initial_loss_scaling: float | None = setting(
        None, "start here, and double in even stages up to loss_scaling", above=0
    )
    weight_avg_strategy: str = setting(
        "none", "end on an average of each epoch's weights", choices=("none", "mean", "exponential")
    )
    weight_avg_exp_decay: float = setting(
        0.99, "decay of the exponential average", least=0, below=1
    )
    weight_avg_N: int = setting(-1, "average only this many last epochs; -1 is all", least=-1)

    half_res_training: bool = setting(False, "run the main phase at half of image_size")
    fine_tune_epoch: int = setting(0, "epochs of plain SGD on centre crops, afterwards", least=0)
    fine_tune_lr: float = setting(0.25, "that phase's peak rate", least=0)
    fine_tune_micro_batch_size: int | None = setting(None, "unset, the main phase's", least=1)
    fine_tune_gradient_accumulation: int | None = setting(None, "likewise", least=1)
    fine_tune_first_trainable_layer: str | None = setting(None, "modules before it are frozen")

    seed: int = setting(0, "decides the weights, the order and every random choice", least=0)
    device: str = setting(
        "auto", "auto prefers an IPU, then a GPU", choices=("auto", "cpu", "cuda", "ipu"), free=True
    )
    compile: bool = setting(False, "run the model through torch.compile", free=True)
    deterministic: bool = setting(False, "on a GPU, use only repeatable kernels", free=True)
    engine: str = setting(
        "auto",
        "how processes exchange gradients; auto follows the launcher",
        choices=("auto", "ddp", "horovod"),
        free=True,
    )
    rank_timeout: int = setting(600, "seconds to wait for a silent process", least=1, free=True)
    run_dir: str | None = setting(None, "the run's folder; unset, a new one in runs/", free=True)
    validation_mode: str = setting(
        "during", "when to validate", choices=("none", "during", "after"), free=True
    )
    validation_frequency: int = setting(1, "epochs between validations", least=1, free=True)
    log_every: int = setting(10, "updates between lines of metrics.jsonl", least=1, free=True)
    checkpoint_every: int = setting(
        0, "updates between checkpoints, besides one per epoch", least=0, free=True
    )
    keep_checkpoints: int = setting(2, "recent checkpoints to keep", least=1, free=True)
    wandb: bool = setting(False, "log to Weights & Biases", free=True)
    tensorboard: bool = setting(False, "log to the run's tensorboard/ folder", free=True)

    device_iterations: int = setting(1, "updates per host call", least=1, free=True)
    pipeline_splits: tuple[str, ...] = setting((), "modules that each start a stage", free=True)
    half_partial: bool = setting(False, "accumulate products in float16", free=True)
    enable_stochastic_rounding: bool = setting(False, "round float16 at random", free=True)
    available_memory_proportion: tuple[float, ...] = setting(
        (), "temporary memory, for all stages or for each", above=0, most=1, free=True
    )
    offload_optimizer: bool = setting(False, "keep optimizer state off the chip", free=True)
    enable_optimizer_rts: bool = setting(False, "shard it among replicas", free=True)
    exchange_memory_target: str | None = setting(
        None, "what exchanges are tuned for", choices=("cycles", "balanced", "memory"), free=True
    )
    disable_stable_batchnorm: bool = setting(False, "use the faster variance", free=True)
    model_cache_path: str | None = setting(None, "folder for compiled programs", free=True)
    compile_only: bool = setting(False, "compile, with no hardware, and stop", free=True)

    @property
    def micro_batches(self) -> int:
        """Micro-batches per update."""
        return self.gradient_accumulation * (self.replicas or 1)

    @property
    def global_batch_size(self) -> int:
        """Samples per update."""
        return self.micro_batch_size * self.micro_batches

    @property
    def uses_cutmix(self) -> bool:
        return self.cutmix_lambda_high > 0 and self.cutmix_lambda_low < 1

    @property
    def normalizes_on_host(self) -> bool:
        return self.normalization_location == "host" and not self.eight_bit_io

    def as_dict(self) -> dict[str, Any]:
        """Plain values, fit for YAML, JSON and checkpoints."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
IPU_SETTINGS = tuple(FIELDS)[tuple(FIELDS).index("device_iterations") :]

ARCHITECTURE_SETTINGS = (
    "model",
    "norm_type",
    "norm_num_groups",
    "enable_fast_groupnorm",
    "norm_eps",
    "efficientnet_group_dim",
    "efficientnet_expand_ratio",
    "small_stem",
)
PREPROCESSING_SETTINGS = ("image_size", "interpolation", "crop_ratio", "mean", "std")

ALIASES = {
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
    "weight_avg_n": "weight_avg_N",
}

VALUE_ALIASES = {
    "normalization_location": {"ipu": "device"},
    "precision": {"bf16": "bfloat16", "float32": "32.32", "fp32": "32.32", "fp16": "16.32"},
    "device": {"gpu": "cuda"},
    "train_crop": {"centre": "center"},
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
