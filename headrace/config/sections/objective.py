"""The loss, and the mixing of images that goes with it."""

from dataclasses import dataclass

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class ObjectiveSpec:
    label_smoothing: float = setting(0.0, "share of each target spread evenly", least=0, below=1)
    mixup_alpha: float = setting(0.0, "mixup's Beta parameter; 0 is off", least=0)
    cutmix_lambda_low: float = setting(0.0, "least share that cutmix keeps", least=0, most=1)
    cutmix_lambda_high: float = setting(0.0, "most that it keeps; 0 is off", least=0, most=1)
    cutmix_disable_prob: float = setting(
        0.0, "share of micro-batches without cutmix", least=0, most=1
    )

    @property
    def uses_cutmix(self) -> bool:
        return self.cutmix_lambda_high > 0 and self.cutmix_lambda_low < 1
