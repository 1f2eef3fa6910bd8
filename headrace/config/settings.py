"""All of a run's settings, under flat names. Each part of Headrace takes only its own spec."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from headrace.config.sections.data import DataSpec
from headrace.config.sections.device import DeviceSpec
from headrace.config.sections.ipu import IpuSpec
from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.model import ModelSettings
from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.optimizer import OptimizerSpec
from headrace.config.sections.prediction import PredictionSpec
from headrace.config.sections.preprocessing import PreprocessingSettings
from headrace.config.sections.run import RunSpec
from headrace.config.sections.schedule import ScheduleSpec
from headrace.urls import without_secrets

FORMAT_VERSION = 2

Spec = TypeVar("Spec")

SECTIONS: dict[str, Any] = {
    "Data": DataSpec,
    "Preprocessing": PreprocessingSettings,
    "Batches": LoadingSpec,
    "Model": ModelSettings,
    "Loss": ObjectiveSpec,
    "Optimizer": OptimizerSpec,
    "Schedule": ScheduleSpec,
    "Device": DeviceSpec,
    "Run": RunSpec,
    "Prediction": PredictionSpec,
    "IPU only": IpuSpec,
}


@dataclass(frozen=True)
class Config(
    IpuSpec,
    PredictionSpec,
    RunSpec,
    DeviceSpec,
    ScheduleSpec,
    OptimizerSpec,
    ObjectiveSpec,
    ModelSettings,
    LoadingSpec,
    PreprocessingSettings,
    DataSpec,
):
    """A run's settings. `load_config` makes one, and checks it."""

    def spec(self, kind: type[Spec]) -> Spec:
        """The settings that `kind` declares. One that is unset takes the spec's own default."""
        values = {name: getattr(self, name) for name in names_in(kind)}
        return kind(**{name: value for name, value in values.items() if value is not None})

    def as_dict(self) -> dict[str, Any]:
        """Plain values, fit for YAML, JSON and checkpoints. A URL loses its secrets."""
        texts = {k: without_secrets(v) for k, v in vars(self).items() if isinstance(v, str)}
        return {
            k: list(v) if isinstance(v, tuple) else texts.get(k, v) for k, v in vars(self).items()
        }

    @property
    def strided_groups(self) -> bool:
        return self.enable_fast_groupnorm and self.norm_type == "group"

    @property
    def graph_settings(self) -> list[tuple[str, Any]]:
        """Those that may be constants in a compiled update, and are not applied by the host."""
        return sorted(
            (name, value)
            for name, value in self.as_dict().items()
            if not FIELDS[name].metadata.get("free")
            and not name.startswith(("lr", "epochs", "training_steps", "warmup_"))
            and name not in DataSpec.__dataclass_fields__
        )


def names_in(spec: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(spec)]


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
RELEASED_VALUES = {n: f.metadata["released"] for n, f in FIELDS.items() if "released" in f.metadata}
"""What the stored settings of an earlier release meant by leaving these out."""

PREPROCESSING_SETTINGS = ("image_size", "interpolation", "crop_ratio", "crop_mode", "mean", "std")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
