"""The loss, and the mixing of images that goes with it."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class ObjectiveSpec:
    label_smoothing: float = setting(0.0, "label smoothing factor", least=0, below=1)
    bce_loss: bool = setting(
        False, "train a single-label classifier with binary cross-entropy, summed over the classes"
    )
    logit_adjustment: bool = setting(
        False, "with class_balance loss, use logit adjustment instead of class weights"
    )
    mixup_alpha: float = setting(0.0, "mixup alpha; 0 turns mixup off", least=0)
    cutmix_lambda_low: float = setting(0.0, "minimum area that CutMix keeps", least=0, most=1)
    cutmix_lambda_high: float = setting(
        0.0, "maximum area that CutMix keeps; 0 turns CutMix off", least=0, most=1
    )
    cutmix_disable_prob: float = setting(
        0.0, "probability that a micro-batch skips CutMix", least=0, most=1
    )

    teacher: Optional[str] = setting(
        None, "teacher for distillation: a run folder, a checkpoint or an export", free=True
    )
    unlabeled_path: Optional[str] = setting(
        None, "extra unlabelled images for distillation", free=True
    )
    teacher_weight: Optional[float] = setting(
        None, "distillation's share of a labelled image's loss (default: 0.5)", least=0, most=1
    )
    teacher_temperature: float = setting(1.0, "softmax temperature for distillation", above=0)

    @property
    def uses_cutmix(self) -> bool:
        return self.cutmix_lambda_high > 0 and self.cutmix_lambda_low < 1
