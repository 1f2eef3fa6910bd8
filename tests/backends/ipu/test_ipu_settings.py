"""From settings to PopTorch's options, and the settings that are refused."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from ipu_for_tests import SCRIPTS, TESTS, launch, standin, trainer  # noqa: F401
from runs_for_tests import program_for

import headrace
from headrace.backends import open_device
from headrace.backends.ipu import modules, optimizers, options
from headrace.config.recipes import shipped_recipes
from headrace.models.factory import create_model

# Micro-batch, accumulation, replicas, stages, optimizer and loss scale, as published.
PUBLISHED = {
    "resnet50_pod4": (18, 228, 4, 1, "SGD", 128),
    "resnet50_pod16": (18, 57, 16, 1, "SGD", 128),
    "resnet50_pod64": (18, 14, 64, 1, "SGD", 128),
    "efficientnet_b0_g16_gn_pod16": (20, 5, 8, 2, "RMSprop", 128),
    "efficientnet_b4_g16_gn_pod16": (4, 64, 8, 2, "RMSprop", 128),
    "mobilenet_v3_small_pod4": (32, 8, 4, 1, "SGD", 128),
    "mobilenet_v3_large_pod16": (32, 8, 4, 4, "SGD", 128),
    "vit_b16_cifar10": (17, 128, 4, 4, "SGD", 1),
    "vit_b16_imagenet1k": (17, 30, 4, 4, "SGD", 0.25),
    "vit_b16_pretrain": (8, 128, 4, 4, "Adam", 128),
    "vit_b16_pretrain_lamb": (8, 2048, 4, 4, "LAMB", 1024),
}


def test_every_pod_recipe_is_listed_here():
    assert {name for name in shipped_recipes() if re.search("pod|vit", name)} == set(PUBLISHED)


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_pod_recipe_builds_its_published_options(poptorch, recipe):
    micro_batch, accumulation, replicas, stages, optimizer, scale = PUBLISHED[recipe]
    config = headrace.load_config(recipe, device="ipu")
    with open_device(config) as device:
        assert device.resolve(config).micro_batch_size == micro_batch
        assert device.name == f"ipu ({replicas} replicas × {stages} stages)"
    training, inference = options.training_options(config), options.inference_options(config)
    assert training.Training.gradient_accumulation == accumulation
    assert training.replication_factor == inference.replication_factor == replicas
    assert inference.Training.gradient_accumulation == 1 and inference.device_iterations >= stages
    small = create_model(headrace.load_config(model=f"{TESTS}/small_models.py:plain"), 3)
    made = optimizers.create_optimizer(headrace.Objective(small), config)
    assert (type(made).__name__, made.loss_scaling) == (optimizer, scale)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in PUBLISHED if "b4" in name or "large" in name])
def test_a_recipes_splits_are_places_in_its_whole_model(poptorch, recipe):
    config = headrace.load_config(recipe, image_size=32)
    module = modules.for_training(program_for(create_model(config, 3), config, 3), config, 32)
    starts = [each for each in module.modules() if each._forward_pre_hooks]
    assert len(starts) + 1 == PUBLISHED[recipe][3]


def test_settings_that_popart_does_not_hash_get_their_own_cache(poptorch):
    def cache(*constants, **settings):
        config = headrace.load_config(
            model_cache_path="cache", **{"optimizer": "rmsprop", **settings}
        )
        built = options.training_options(config, *constants)
        return Path(built._Popart.options["cachePath"])

    changes = {
        "label_smoothing": 0.2,
        "drop_path": 0.1,
        "optimizer": "rmsprop_tf",
        "std": [1, 1, 1],
    }
    folders = {cache(), *(cache(**{name: value}) for name, value in changes.items())}
    assert len(folders) == 5 and {folder.parent for folder in folders} == {Path("cache")}
    assert cache() == cache(lr=3, epochs=2, compile_only=True, data="generated", run_dir="x")
    assert cache([torch.ones(2)]) != cache([torch.zeros(2)])


def test_resnet50s_row(poptorch):
    built = options.training_options(headrace.load_config("resnet50_pod16"))
    assert built.available_memory_proportion == {0: 0.16}
    expected = {
        "enableStochasticRounding": True,
        "partialsTypeMatMuls": "half",
        "explicitRecomputation": True,
        "autoRecomputation": 4,
    }
    assert expected.items() <= built._Popart.options.items()


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        ({"device_iterations": 3}, "device_iterations", 3),
        ({"half_partial": True}, "convolutionOptions", {"partialsType": "half"}),
        ({"enable_stochastic_rounding": True}, "enableStochasticRounding", True),
        ({"disable_stable_batchnorm": True}, "enableStableNorm", False),
        ({"compile_only": True}, "connection_type", 2),
        (
            {"enable_fast_groupnorm": True, "norm_type": "group"},
            "groupNormStridedChannelGrouping",
            True,
        ),
        (
            {"pipeline_splits": ["layer3"], "available_memory_proportion": [0.2]},
            "available_memory_proportion",
            {0: 0.2, 1: 0.2},
        ),
        (
            {"pipeline_splits": ["layer3"], "available_memory_proportion": [0.2, 0.4]},
            "available_memory_proportion",
            {0: 0.2, 1: 0.4},
        ),
        (
            {"offload_optimizer": True},
            "location_optimizer",
            {"onChip": 0, "useReplicatedTensorSharding": 0},
        ),
        (
            {"enable_optimizer_rts": True},
            "location_optimizer",
            {"onChip": 1, "useReplicatedTensorSharding": 1},
        ),
        (
            {"exchange_memory_target": "cycles"},
            "engineOptions",
            {
                "target.deterministicWorkers": "portable",
                "opt.internalExchangeOptimisationTarget": "cycles",
            },
        ),
    ],
)
def test_each_setting_reaches_its_option(poptorch, settings, name, value):
    def found(**settings):
        built = options.training_options(headrace.load_config(**settings))
        return {**vars(built), **vars(built.TensorLocations), **built._Popart.options}.get(name)

    assert found(**settings) == value != found()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pipeline_splits": ["block/1"]}, ["'block/1'", "Did you mean 'blocks/1'"]),
        ({"pipeline_splits": ["blocks/(1|2)"]}, ["blocks.1, blocks.2", "one module"]),
        ({"pipeline_splits": ["blocks/1", "add_1"], "gradient_accumulation": 5}, ["twice"]),
        ({"pipeline_splits": ["head", "blocks"], "gradient_accumulation": 5}, ["as blocks, head"]),
        ({"pipeline_splits": ["blocks/1", "blocks/2"]}, ["3 stages", "at least 5", "is 3"]),
        (
            {
                "pipeline_splits": ["head"],
                "fine_tune_epoch": 1,
                "fine_tune_gradient_accumulation": 2,
            },
            ["fine_tune_gradient_accumulation of at least 3"],
        ),
        ({"precision": "bfloat16"}, ["no bfloat16", "16.32"]),
        ({"replicas": 5}, ["needs 8 IPUs", "5 replicas"]),
    ],
)
def test_bad_settings_fail_before_compiling(poptorch, train, monkeypatch, settings, words):
    monkeypatch.setenv("STANDIN_IPUS", "4" if "replicas" in settings else "64")
    error = train("ipu", status=1, **settings).err.partition("error: ")[2]
    assert all(word in error for word in words), error
    assert not poptorch._executor.compiled


OWN_MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.BatchNorm2d(4)])
        self.head = nn.Linear(4, num_classes)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean((2, 3))) * (1 if x.sum() > 0 else 2)
"""


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pipeline_splits": ["layers"]}, "calls 0 times"),
        ({"enable_fast_groupnorm": True}, "regroup the model's own layers.1"),
        ({}, "PopTorch could not compile the training program"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(poptorch, train, settings, words):
    Path("unsuited_to_ipus.py").write_text(OWN_MODEL)
    assert words in train("ipu", model="unsuited_to_ipus.py:Net", status=1, **settings).err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"replicas": 3}, "3 replicas do not divide among 2 instances"),
        (
            {"replicas": 8},
            "--num-replicas 8, or keep the batch with --replicas 4 --gradient-accumulation 6",
        ),
        ({"pipeline_splits": ["layer3"]}, "--ipus-per-replica 2"),
    ],
)
def test_settings_must_agree_with_poprun(poptorch, monkeypatch, settings, words):
    from headrace.backends.distributed.cluster import Cluster
    from headrace.backends.ipu.device import IpuDevice
    from headrace.config.launch import detect_launch

    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "4")
    monkeypatch.setenv("POPDIST_NUM_IPUS_PER_REPLICA", "1")
    IpuDevice.select(detect_launch())
    plain = headrace.load_config()
    assert IpuDevice(plain, Cluster()).resolve(plain).replicas == 4
    config = headrace.load_config(gradient_accumulation=3, **settings)
    with pytest.raises(headrace.HeadraceError, match=words):
        IpuDevice(config, Cluster()).resolve(config)


def test_several_processes_need_poprun(poptorch, train, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
    assert "Launch with poprun" in train("ipu", status=1).err


def test_without_hardware_the_ipu_is_not_the_default(poptorch, train, monkeypatch):
    monkeypatch.setenv("STANDIN_IPUS", "0")
    assert "finds no IPU" in train("ipu", status=1).err
    assert "Device  ipu" not in train("auto", training_steps=1).err


def test_without_poptorch_the_error_says_where_it_comes_from(train):
    assert not {"poptorch", "popdist", "popart"} & set(sys.modules), "the stand-in has leaked"
    error = train("ipu", status=1).err
    assert "needs poptorch" in error and "Poplar SDK" in error


@pytest.mark.parametrize("size", [4, 16, 64])
def test_a_launcher_starts_its_recipes_replicas(tmp_path, size):
    (tmp_path / "poprun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "poprun").chmod(0o755)
    pod = {"HOSTS": "a,b", "VIPU_SERVER": "a", "PARTITION": "p", "INTERFACE": "eno1"}
    script, path = SCRIPTS / f"ipu_pod{size}.sh", f"{tmp_path}:{os.environ['PATH']}"
    words = launch(script, "--data-path", "my data", PATH=path, **pod).stdout.splitlines()
    replicas = headrace.load_config(words[words.index("--config") + 1]).replicas
    assert replicas == size and f"--num-replicas={size}" in words
    assert size % int(words[0].partition("--num-instances=")[2]) == 0
    assert ("--mpi-global-args=--mca btl_tcp_if_include eno1" in words) == (size == 64)
    assert words[-2:] == ["--data-path", "my data"]
