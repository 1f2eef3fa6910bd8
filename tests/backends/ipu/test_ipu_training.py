"""Training on the stand-in IPU, against the CPU device."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
import torch
from ipu_for_tests import (  # noqa: F401
    SCRIPTS,
    TESTS,
    TINY,
    checkpoint,
    flags,
    launch,
    metrics,
    rewind,
    standin,
    trainer,
    weight_gap,
)
from runs_for_tests import flat

pytestmark = pytest.mark.usefixtures("poptorch")

MIXING = {"mixup_alpha": 0.4, "cutmix_lambda_low": 0.3, "cutmix_lambda_high": 0.9}
KEEP_ALL = {"checkpoint_every": 1, "keep_checkpoints": 20}


def assert_same_run(first, second):
    assert weight_gap(first, second) < 1e-4
    scores = metrics(first, "validation"), metrics(second, "validation")
    assert len(scores[0]) == len(scores[1]) > 0
    for a, b in zip(*scores):
        assert flat(a) == pytest.approx(flat(b), abs=1e-4) and a["samples"] == 21
    assert metrics(first, "loss") == pytest.approx(metrics(second, "loss"), abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "head_lr_factor": 3, "pipeline_splits": ["blocks/1"], **MIXING},
        {"optimizer": "sgd_combined", "initial_loss_scaling": 2, "loss_scaling": 16},
        {"optimizer": "adam", "lr": 0.003, "optimizer_eps": 1e-4, "warmup_epochs": 1},
        {"optimizer": "adamw", "lr": 0.003, "optimizer_eps": 1e-4, "recompute_mode": "auto"},
        {"optimizer": "rmsprop", "lr": 0.001, "optimizer_eps": 1e-3, "eight_bit_io": False},
        {"optimizer": "rmsprop_tf", "rmsprop_decay": 0.9, "weight_avg_strategy": "mean"},
        {"optimizer": "lamb", "lr": 0.01, "optimizer_eps": 1e-4},
        {"enable_fast_groupnorm": True},
        {"norm_type": "batch", "replicas": 1},
        {"frozen_batchnorm": True, "norm_type": "batch"},
        {
            "half_res_training": True,
            "fine_tune_epoch": 1,
            "fine_tune_lr": 0.05,
            "fine_tune_micro_batch_size": 4,
            "fine_tune_first_trainable_layer": "blocks/2",
        },
    ],
    ids=lambda settings: "-".join(map(str, next(iter(settings.items())))),
)
def test_a_run_takes_the_cpus_updates(train, settings):
    train("cpu", **settings)
    train("ipu", **settings)
    assert_same_run("cpu", "ipu")


def test_two_device_iterations_take_the_cpus_updates(train, poptorch):
    settings = {"device_iterations": 2, "lr_schedule": "constant", "log_every": 2, **MIXING}
    train("cpu", **settings)
    train("ipu", **settings, workers=2, dataloader_rebatch_size=5)
    assert_same_run("cpu", "ipu")
    assert poptorch._executor.compiled[0].calls == 4
    training, validation = poptorch._loader.created  # neither is started again for an epoch
    assert not training.process.is_alive() and not validation.process.is_alive()


@pytest.mark.slow
def test_two_instances_take_the_cpus_updates(train, photos):
    """The last validation call is all padding for one instance."""
    settings = {"replicas": 4, "gradient_accumulation": 1, "micro_batch_size": 5, **MIXING}
    train("cpu", **settings)
    given = {**TINY, **settings, **KEEP_ALL, "data_path": photos, "run_dir": "ipu"}
    Path("empty.yaml").write_text("seed: 0\n")
    done = launch(SCRIPTS / "ipu_pod4.sh", *flags(**given), CONFIG="empty.yaml")
    assert done.returncode == 0, done.stderr
    engine = "Horovod" if importlib.util.find_spec("horovod") else "DDP"
    assert f"ipu (4 replicas × 1 stages), 2 processes ({engine}" in done.stderr
    assert_same_run("cpu", "ipu")

    rewind("ipu", 1)
    train("ipu", None, "--resume", **settings)
    assert_same_run("cpu", "ipu")


def test_training_and_validation_take_turns_and_compile_once(train, poptorch, monkeypatch):
    monkeypatch.setenv("STANDIN_IPUS", "4")
    assert "ipu (2 replicas × 2 stages)" in train("auto", pipeline_splits=["blocks/2"]).err
    training, inference = poptorch._executor.compiled
    assert (training.attachments, inference.attachments) == (2, 2)
    assert training.trace.stages == inference.trace.stages == [("blocks.2", 1)]
    assert not poptorch._machine.attached


@pytest.mark.parametrize("step", [3, 4])
def test_a_resumed_run_is_the_same_run(train, step):
    """The rate returns to its peak here, which is the one that the program is compiled with."""
    settings = {"warmup_steps": step + 1, "lr_schedule": "constant", **MIXING, **KEEP_ALL}
    train("ipu", **settings)
    shutil.copytree("ipu", "resumed")
    rewind("resumed", step)
    assert "restarts" not in train("ipu", "resumed", "--resume", **settings).err
    assert weight_gap("ipu", "resumed") == 0


@pytest.mark.slow
def test_dropout_repeats_after_a_resume_between_epochs(train):
    model = f"{TESTS / 'small_models.py'}:with_dropout"
    train("ipu", model=model)
    train("ipu", "without")
    shutil.copytree("ipu", "resumed")
    rewind("resumed", 4)
    train("ipu", "resumed", "--resume", model=model)
    assert weight_gap("ipu", "resumed") == 0 < weight_gap("ipu", "without")


@pytest.mark.parametrize(("first", "second"), [("ipu", "cpu"), ("cpu", "ipu")])
def test_a_checkpoint_crosses_devices_without_its_optimizer(train, cli, first, second):
    settings = {"momentum": 0, "enable_fast_groupnorm": True}
    train(first, **settings)
    scored = cli(
        "validate", "--checkpoint", f"{first}/checkpoints/last.pt", "--device", second, "--json"
    )
    logged = {key: value for key, value in scored.json.items() if key != "per_class"}
    assert flat(logged) == pytest.approx(flat(metrics(first, "validation")[-1]), abs=1e-5)

    shutil.copytree(first, "moved")
    rewind("moved", 4)
    assert "optimizer" in train(second, "moved", "--resume", **settings).err.partition("warning")[2]
    assert weight_gap(first, "moved") < 1e-5

    train(second, "tuned", weights=f"{first}/checkpoints/last.pt", lr=0, epochs=1, **settings)
    assert weight_gap(first, "tuned") == 0


@pytest.mark.slow
def test_optimizer_state_of_another_shape_is_not_written_to_the_device(train):
    train("ipu")
    rewind("ipu", 4)
    content = checkpoint("ipu")
    content["training"]["device"]["ipu_optimizer"][
        "Accl___objective.classifier.model.head.bias"
    ].resize_(1)
    torch.save(content, "ipu/checkpoints/last.pt")
    assert "another IPU program" in train("ipu", None, "--resume").err


def test_a_resume_inside_a_host_call_is_refused(train):
    train("ipu", **KEEP_ALL)
    rewind("ipu", 3)
    error = train("ipu", None, "--resume", device_iterations=2, status=1).err
    assert "3 updates into its epoch" in error and "device_iterations 2" in error


@pytest.mark.parametrize(("precision", "master"), [("16.16", torch.half), ("16.32", torch.float)])
def test_half_precision_computes_in_float16_and_saves_float32(train, poptorch, precision, master):
    settings = {"norm_type": "batch", "replicas": 1, "training_steps": 2, "loss_scaling": 128}
    train("cpu", **settings)
    train("ipu", **settings, precision=precision)
    for executor in poptorch._executor.compiled:
        assert executor.trace.product_types == {torch.half}
        assert {parameter.dtype for parameter in executor.model.parameters()} == {master}
    assert poptorch._executor.compiled[0].optimizer.loss_scaling == 128
    assert 0 < weight_gap("cpu", "ipu") < 5e-3


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, 0), ({"recompute_mode": "auto"}, 3), ({"recompute_checkpoints": ["add_1"]}, 1)],
)
def test_recomputation_keeps_the_named_outputs(train, poptorch, settings, kept):
    train("ipu", training_steps=1, **settings)
    assert [each.trace.checkpoints for each in poptorch._executor.compiled] == [kept, 0]


def test_compile_only_fills_the_cache_without_hardware(train, poptorch, monkeypatch):
    monkeypatch.setenv("STANDIN_IPUS", "0")
    settings = {"compile_only": True, "model_cache_path": "cache", "fine_tune_epoch": 1}
    compiled = train("auto", None, "--json", **settings).json["compiled"]
    assert compiled == ["main", "fine-tuning", "validation"]
    assert len(list(Path("cache").glob("*/*"))) == 3
    assert not Path("auto").exists() and not poptorch._loader.created


@pytest.mark.slow
def test_bench_repeats_one_batch(cli, poptorch):
    result = cli("bench", *flags(**TINY, data="generated", seconds=1), "--json").json
    assert result["model_images_per_second"] > 0 and poptorch._executor.compiled[0].calls > 1
    assert len(poptorch._loader.created) == 1


@pytest.mark.slow
def test_predict_on_an_ipu_takes_a_gpus_checkpoint(train, cli, photos, monkeypatch):
    monkeypatch.setenv("STANDIN_IPUS", "1")
    train("cpu", precision="bfloat16", epochs=1)
    command = "predict", "--checkpoint", "cpu", photos / "validation/ant", "--json", "--workers", 0
    cpu, ipu = (cli(*command, "--device", device) for device in ("cpu", "ipu"))
    assert "no bfloat16" in ipu.err and len(ipu.json["predictions"]) == 10
    for a, b in zip(cpu.json["predictions"], ipu.json["predictions"]):
        assert a["file"] == b["file"] and a["top"][0] == pytest.approx(b["top"][0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "smaller"),
    [
        ("resnet50_pod16", {"model": "test_resnet", "recompute_mode": "auto"}),
        ("efficientnet_b0_g16_gn_pod16", {"efficientnet_expand_ratio": 2}),
        ("vit_b16_pretrain", {"model": "test_vit", "pipeline_splits": ["blocks/3"]}),
    ],
)
def test_a_scaled_down_recipe_trains_validates_saves_and_resumes(cli, photos, recipe, smaller):
    settings = {"image_size": 32, "micro_batch_size": 8, "gradient_accumulation": 3, "replicas": 2}
    settings.update(smaller, epochs=2, lr=0.01, workers=0, data="auto", data_path=photos)
    settings.update(use_bbox_info=False, device="ipu")
    command = "train", "--config", recipe, *flags(**settings), "--json"
    outcome = cli(*command, "--run-dir", "whole")
    whole = outcome.json
    assert Path("whole/report.html").exists(), outcome.err
    assert (whole["steps"], whole["validation"]["samples"]) == (2, 21)
    shutil.copytree("whole", "resumed")
    rewind("resumed", 1)
    assert weight_gap("whole", "resumed") > 0
    assert (
        cli(*command, "--run-dir", "resumed", "--resume").json["validation"] == whole["validation"]
    )
    assert weight_gap("whole", "resumed") == 0
    in_float32 = "validate", "--checkpoint", "whole", "--precision", "32.32", "--json"
    cpu, ipu = (cli(*in_float32, "--workers", 0, "--device", each).json for each in ("cpu", "ipu"))
    assert flat(ipu) == pytest.approx(flat(cpu), rel=1e-4)


@pytest.mark.slow
def test_the_script_for_real_systems_passes():
    done = launch(sys.executable, SCRIPTS / "ipu_check.py", STANDIN_IPUS="4")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok"] * 5
