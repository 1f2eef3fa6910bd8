"""The loss, and the mixing of images that goes with it."""

from dataclasses import dataclass
from typing import Optional

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class ObjectiveSpec:
    label_smoothing: float = setting(0.0, "share of each target spread evenly", least=0, below=1)
    logit_adjustment: bool = setting(
        False, "under class_balance loss, give rare classes a wider margin in place of a weight"
    )
    mixup_alpha: float = setting(0.0, "mixup's Beta parameter; 0 is off", least=0)
    cutmix_lambda_low: float = setting(0.0, "least share that cutmix keeps", least=0, most=1)
    cutmix_lambda_high: float = setting(0.0, "most that it keeps; 0 is off", least=0, most=1)
    cutmix_disable_prob: float = setting(
        0.0, "share of micro-batches without cutmix", least=0, most=1
    )

    teacher: Optional[str] = setting(
        None, "a run, checkpoint or export whose answers the model learns", free=True
    )
    unlabeled_path: Optional[str] = setting(
        None, "further images, which only the teacher labels", free=True
    )
    teacher_weight: Optional[float] = setting(
        None, "the teacher's share of a labelled image's loss; unset, 0.5", least=0, most=1
    )
    teacher_temperature: float = setting(1.0, "softens both models' answers", above=0)

    @property
    def uses_cutmix(self) -> bool:
        return self.cutmix_lambda_high > 0 and self.cutmix_lambda_low < 1
