"""What a run validates, logs and saves."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class RunSpec:
    run_dir: Optional[str] = setting(None, "the run's folder; unset, a new one in runs/", free=True)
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
