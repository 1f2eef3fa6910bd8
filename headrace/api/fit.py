"""Training from Python. `headrace train` goes the same way."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from headrace.api.request import Recipe, request_for
from headrace.backends.cpu import share_cores
from headrace.config.launch import detect_launch
from headrace.config.values import parse_settings
from headrace.datasets.loading.user_code import own_random_state
from headrace.errors import SettingsError
from headrace.messages import logging_to_stderr
from headrace.models.architecture import module_name
from headrace.objectives.base import Objective
from headrace.streams import guarded_streams
from headrace.train.callbacks.base import Callback
from headrace.train.callbacks.signals import Interrupted, Terminated
from headrace.train.run import Run, train
from headrace.train.setup.request import Overrides, Request

log = logging.getLogger(__name__)


def fit(
    recipe: Recipe = None,
    *,
    model: nn.Module | str | None = None,
    train_set: Any = None,
    validation_set: Any = None,
    loss: Callable[..., torch.Tensor] | None = None,
    objective: Objective | None = None,
    pipeline: Callable[[Any], Any] | None = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    config_file: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Run:
    """Train by a recipe (a name, a file or a Config), with any setting on top.

    `model` is a name, or a module, which is trained in place. Under a recipe for pretrained
    models it is taken to be one, unless `pretrained=False`. `train_set` and `validation_set`
    are any map-style datasets of (image, label). `loss` takes logits and targets; an `objective`
    takes images and targets. `pipeline` replaces the training images' preprocessing.

    An interrupt saves the run and then raises KeyboardInterrupt. `resume=True` carries it on.
    """
    model = getattr(model, "standardised_model", model)  # training does without the labels' units
    module = model if isinstance(model, nn.Module) else getattr(objective, "model", None)
    callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    overrides = Overrides(module, train_set, validation_set, loss, objective, pipeline, callbacks)
    _check(overrides, model, settings)
    if module is not None:
        settings["model"] = module_name(module)
    elif model is not None:
        settings["model"] = model
    if train_set is not None:
        settings.update(data="auto", data_path=None)
    with guarded_streams(), showing_messages():
        request = request_for(recipe, config_file, settings, resume, train_set is not None)
        if module is not None:  # a recipe can only suppose that it has been trained
            supposed = {"pretrained", "frozen_batchnorm"} - parse_settings(settings).keys()
            request = replace(request, stated={*request.stated} - supposed)
        run, signal_number = launch(request, overrides)
        if signal_number:
            message = (
                f"Stopped and saved at step {run.summary['steps']:,}, in {run.path}. "
                "Call fit again with resume=True to carry on."
            )
            if signal_number == signal.SIGINT:
                raise Interrupted(message)
            log.info(message)
            raise Terminated(128 + signal_number)
    return run


def launch(request: Request, overrides: Overrides) -> tuple[Run, int]:
    """Also returns the signal that stopped the run, or 0."""
    with leaving_the_process_as_it_was():
        share_cores()
        with torch.enable_grad():
            return train(request, overrides)


def _check(overrides: Overrides, model: object, settings: dict[str, Any]) -> None:
    expected = [
        ("model", model, (str, nn.Module), "a name or a torch.nn.Module"),
        ("objective", overrides.objective, Objective, "a headrace.Objective"),
        ("loss", overrides.loss, Callable, "a function of logits and targets"),
        ("pipeline", overrides.pipeline, Callable, "a function of a PIL image"),
        *(("each callback", each, Callback, "a headrace.Callback") for each in overrides.callbacks),
    ]
    for name, given, kind, what in expected:
        if given is not None and not isinstance(given, kind):  # type: ignore[arg-type]
            found = "a class" if isinstance(given, type) else f"a {type(given).__name__}"
            raise SettingsError(f"{name} must be {what}, and is {found}.")
    if overrides.loss is not None and overrides.objective is not None:
        raise SettingsError("loss and objective each give the loss. Leave one out.")
    if model is not None and getattr(overrides.objective, "model", model) is not model:
        raise SettingsError("The objective has a model of its own. Leave model out.")
    if overrides.train_set is not None and settings.get("data_path"):
        raise SettingsError("train_set and data_path each give the images. Leave one out.")
    if overrides.train_set is not None and settings.get("continue_from"):
        raise SettingsError("continue_from adds the images of data_path. Give that, not train_set.")
    for name in ("weights", "pretrained", "continue_from"):
        if overrides.model is not None and settings.get(name):
            raise SettingsError(
                f"{name} is for a model that is given by name. Load the module's weights yourself."
            )


@contextlib.contextmanager
def showing_messages() -> Iterator[None]:
    """Unless the program has set up logging."""
    if logging.getLogger("headrace").hasHandlers():
        yield
    else:
        with logging_to_stderr(detect_launch().rank):
            yield


@contextlib.contextmanager
def leaving_the_process_as_it_was() -> Iterator[None]:
    threads, tuned = torch.get_num_threads(), torch.backends.cudnn.benchmark
    repeatable = torch.are_deterministic_algorithms_enabled()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with own_random_state(), torch.random.fork_rng(devices=gpus):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = tuned
        if torch.are_deterministic_algorithms_enabled() != repeatable:
            torch.use_deterministic_algorithms(repeatable)
