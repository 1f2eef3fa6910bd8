"""Making validation and `predict` agree with a training pipeline that the caller brings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from PIL import Image

from headrace.config.sections.preprocessing import PreprocessingSettings
from headrace.datasets.sources.base import Source, image_at, nothing_readable
from headrace.datasets.transforms import steps
from headrace.datasets.transforms.pipeline import Pipeline, is_plain
from headrace.errors import CorruptImage, SettingsError

TRIALS = 9


def adopt_pipeline(
    spec: PreprocessingSettings,
    stated: Collection[str],
    pipeline: Callable[[Any], Any],
    source: Source,
) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """Settings for the pipeline's size and normalisation, and a pipeline that gives tensors."""
    image = _first_image(source)
    view = _first_view(pipeline(image))
    if not isinstance(view, torch.Tensor):
        given: Any = pipeline
        own = given.transforms if is_plain(given, Pipeline) else [given]
        pipeline = Pipeline([*own, steps.ToByte()])
        view = pipeline(image)
    if view.ndim != 3 or len(view) != 3:
        raise SettingsError(
            f"The pipeline gives {tuple(view.shape)}, and training takes (3, height, width)."
        )
    height, width = view.shape[1:]
    found: dict[str, Any] = {"image_size": height if height == width else (height, width)}
    if view.is_floating_point():
        is_told = spec.mean and spec.std and "mean" in stated and "std" in stated
        mean, std = (spec.mean, spec.std) if is_told else _normalisation(pipeline, image.size)
        found.update(mean=mean, std=std, normalization_location="host", eight_bit_io=False)
    if spec.image_size and "image_size" in stated:
        del found["image_size"]
    return {"initial_image_size": None, **found}, pipeline


def _first_image(source: Source) -> Image.Image:
    for index in range(len(source)):
        try:
            return image_at(source, index)
        except CorruptImage:
            continue
    raise nothing_readable(source)


def _first_view(output: Any) -> Any:
    return output[0] if isinstance(output, (list, tuple)) else output


def _normalisation(pipeline: Callable[[Any], Any], size: tuple[int, int]) -> tuple[Any, Any]:
    """A Normalize step's own, or else what the pipeline makes of black and of white."""
    for step in _steps_of(pipeline):
        if type(step).__name__ == "Normalize":
            return _triple(step.mean), _triple(step.std)
    black, white = (_level(pipeline, Image.new("RGB", size, name)) for name in ("black", "white"))
    return _triple(-black / (white - black)), _triple(1 / (white - black))


def _steps_of(step: Any) -> Iterator[Any]:
    yield step
    for inner in [*getattr(step, "views", ()), *getattr(step, "transforms", ())]:
        yield from _steps_of(inner)


def _level(pipeline: Callable[[Any], Any], plain: Image.Image) -> torch.Tensor:
    outputs = [_first_view(pipeline(plain)).flatten(1).median(1).values for _ in range(TRIALS)]
    levels = torch.stack(outputs).double()
    if not torch.allclose(levels, levels[0], atol=1e-4):
        raise SettingsError(
            "The pipeline gives floats, and how it normalises them cannot be told. Validation and "
            "`predict` must do the same, so give `fit` its mean= and std=, for pixels in 0..1."
        )
    return levels[0]


def _triple(values: Any) -> tuple[float, ...]:
    exact = torch.as_tensor(values, dtype=torch.float64).flatten().expand(3).tolist()
    return tuple(float(f"{value:.6g}") + 0.0 for value in exact)
