"""Starting from the checkpoints of Lightning, and of timm's and torchvision's scripts."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from datasets_for_tests import Trap

from headrace import HeadraceError
from headrace.config.sections.model import ModelSpec
from headrace.models.weights import open_weights, starting_model

NAME = "test_resnet"
skips_settings = pytest.mark.skipif(
    not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"), reason="needs torch 2.6"
)


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(7)
    return timm.create_model(NAME, num_classes=3).state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def starts_from(content, state):
    torch.save(content, "weights.ckpt")
    model, _ = starting_model(ModelSpec(NAME), list("abc"), open_weights("weights.ckpt"))
    return all(torch.equal(value, state[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize("prefix", ["backbone.", "model.net.", "model._orig_mod."])
def test_a_state_dict_under_any_prefix(state, prefix):
    others = {
        "criterion.weight": torch.ones(3),
        **under("ema.", {k: v * 0 for k, v in state.items()}),
    }
    assert starts_from({"epoch": 3, "state_dict": {**others, **under(prefix, state)}}, state)


def test_two_models_are_named(state):
    with pytest.raises(HeadraceError, match=r"'left\.', 'right\.'"):
        starts_from({**under("left.", state), **under("right.", state)}, state)


@skips_settings
@pytest.mark.parametrize("key", ["state_dict", "model"])
def test_a_scripts_arguments_are_skipped(state, key):
    arguments = argparse.Namespace(output=Path("runs"), lr=0.1, mean=np.ones(3))
    assert starts_from({key: state, "args": arguments, "metric": np.float64(0.5)}, state)


@skips_settings
def test_nothing_in_the_arguments_is_run(state):
    with pytest.raises(HeadraceError, match="more than tensors"):
        starts_from({"model": state, "args": argparse.Namespace(trap=Trap())}, state)
    assert not Path("sprung").exists()
