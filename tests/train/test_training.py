"""The loop and its parts, against hand-written torch."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import small_models
import timm
import torch
from datasets_for_tests import write, write_folder
from runs_for_tests import metrics_of, program_for, read, tiny
from torch.nn import functional
from torchvision import transforms

import headrace
from headrace.backends.distributed.cluster import Cluster
from headrace.backends.torch_device import TorchDevice
from headrace.config.recipes import shipped_recipes
from headrace.datasets import factory, order

PLAIN = transforms.Compose(
    [
        transforms.Resize(18),
        transforms.CenterCrop(16),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
NO_AUGMENTATION = ["--train-crop", "center", "--no-horizontal-flip"]
OPTIMIZERS = {
    "sgd": lambda g: torch.optim.SGD(g, 0.02, momentum=0.9),
    "sgd_combined": lambda g: torch.optim.SGD(g, 0.02, momentum=0.9),
    "adam": lambda g: torch.optim.Adam(g, 0.02, eps=1e-3),
    "adamw": lambda g: torch.optim.AdamW(g, 0.02, eps=1e-3),
    "rmsprop": lambda g: torch.optim.RMSprop(g, 0.02, alpha=0.5, eps=1e-3, momentum=0.9),
    "rmsprop_tf": lambda g: timm.optim.RMSpropTF(g, 0.02, alpha=0.5, eps=1e-3, momentum=0.9),
    "lamb": lambda g: timm.optim.Lamb(g, 0.02, eps=1e-3, max_grad_norm=None),
}


def by_hand(photos, optimizer_name, accumulation, epochs, frozen_batchnorm=False):
    """The weights at the end of each epoch, and the loss of each update."""
    dataset = [(PLAIN(image), label) for image, label in headrace.open_dataset(photos)]
    torch.manual_seed(0)
    model = small_models.plain(3).train(not frozen_batchnorm)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer, batch = OPTIMIZERS[optimizer_name](groups), 7 * accumulation
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * (48 // batch))
    weights, losses = [], []
    for epoch in range(epochs):
        indices = order.shuffled(np.arange(48 // batch * batch), 48, 0, epoch)
        for update in indices.reshape(-1, accumulation, 7):
            optimizer.zero_grad()
            losses.append(0)
            for micro_batch in update:
                images, labels = torch.utils.data.default_collate([dataset[i] for i in micro_batch])
                loss = functional.cross_entropy(model(images), labels, label_smoothing=0.1)
                (loss / accumulation).backward()
                losses[-1] += loss.item() / accumulation
            optimizer.step()
            schedule.step()
        weights.append({key: value.clone() for key, value in model.state_dict().items()})
    return weights, losses


def train_as_by_hand(cli, photos, *flags):
    recipe = "--lr 0.02 --momentum 0.9 --weight-decay 0.05 --label-smoothing 0.1 --log-every 1"
    recipe += " --optimizer-eps 1e-3 --rmsprop-decay 0.5 --micro-batch-size 7"
    cli("train", *tiny(photos), *NO_AUGMENTATION, *recipe.split(), *flags)
    return read("run")["model"]


@pytest.mark.parametrize(
    ("optimizer", "accumulation", "flags"),
    [
        *[(name, 3, "") for name in OPTIMIZERS],
        ("sgd", 1, ""),
        ("adamw", 1, "--normalization-location host"),
        ("sgd", 3, "--no-eight-bit-io --loss-scaling 100 --initial-loss-scaling 25"),
        ("sgd", 3, "--recompute-mode auto"),
        ("sgd", 3, "--frozen-batchnorm"),
        ("sgd", 3, "--recompute-checkpoints blocks/1 blocks/2/conv"),
    ],
)
def test_the_loop_equals_a_hand_written_one(cli, photos, optimizer, accumulation, flags):
    settings = ["--optimizer", optimizer, "--gradient-accumulation", accumulation, *flags.split()]
    found = train_as_by_hand(cli, photos, *settings)
    weights, losses = by_hand(photos, optimizer, accumulation, 2, "frozen" in flags)
    torch.testing.assert_close(found, weights[-1], atol=1e-4, rtol=1e-4)
    assert [line["loss"] for line in metrics_of("run")] == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("mean", [1 / 3] * 3),
        ("mean --weight-avg-N 2", [0, 0.5, 0.5]),
        ("exponential --weight-avg-exp-decay 0.6", [0.36 / 1.96, 0.6 / 1.96, 1 / 1.96]),
        ("exponential --weight-avg-exp-decay 0.6 --no-weight-avg-debias", [0.36, 0.24, 0.4]),
    ],
)
def test_a_run_ends_on_the_average_of_its_epochs(cli, photos, flags, shares):
    found = train_as_by_hand(cli, photos, "--epochs", 3, "--weight-avg-strategy", *flags.split())
    weights, _ = by_hand(photos, "sgd", 1, 3)
    for key in (key for key in found if "num_batches" not in key):
        expected = sum(share * epoch[key] for share, epoch in zip(shares, weights))
        torch.testing.assert_close(found[key], expected, atol=1e-4, rtol=1e-4)


def test_the_run_folder_and_a_checkpoint_alone(cli, photos):
    outcome = cli(
        "train", *tiny(photos), "--lr", 0.1, "--warmup-epochs", 9, "--precision", "16.16", "--json"
    )
    assert (
        "clipped" in outcome.err
        and "float32 on the CPU" in outcome.err
        and "images/s" in outcome.err
    )
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["steps"] == 12 and summary["validation"]["samples"] == 21
    assert summary.items() <= outcome.json.items()
    lines = metrics_of("run")
    assert [(line["step"], line["epoch"]) for line in lines] == [(6, 1), (10, 2), (12, 2)]
    assert all(line["images_per_second"] > 0 and 0 <= line["data_wait"] <= 1 for line in lines)
    assert headrace.load_config("run/config.yaml").as_dict() == read("run")["settings"]

    Path("run/checkpoints/last.pt").rename("alone.pt")
    assert cli("validate", "--checkpoint", "alone.pt", "--json").json == summary["validation"]
    assert cli("validate", "--checkpoint", "run", "--json").json.items() <= summary["best"].items()
    model = small_models.plain(3).eval()
    model.load_state_dict(torch.load("alone.pt", weights_only=True)["model"])
    pairs = [(PLAIN(image), label) for image, label in headrace.open_dataset(photos, "validation")]
    images, labels = torch.utils.data.default_collate(pairs)
    assert summary["validation"]["top1_correct"] == (model(images).argmax(1) == labels).sum()
    loss = functional.cross_entropy(model(images), labels).item()
    assert summary["validation"]["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_run_is_never_overwritten(cli, photos):
    flags = tiny(photos, run_dir=None)
    write(Path("mine.yaml"), "epochs: 1")
    folders = [
        cli("train", "--config", "mine.yaml", *flags, "--json").json["run_dir"] for _ in "12"
    ]
    assert [Path(folder).name for folder in folders] == ["mine", "mine-2"]
    before = {file: file.read_bytes() for file in Path("runs/mine").rglob("*.*")}
    assert "already holds a run" in cli("train", *flags, "--run-dir", "runs/mine", status=1).err
    assert {file: file.read_bytes() for file in Path("runs/mine").rglob("*.*")} == before


@pytest.mark.parametrize(
    ("flags", "steps"),
    [("during --validation-frequency 2", [12, 18]), ("after", [18]), ("none", [])],
)
def test_validation_modes(cli, photos, flags, steps):
    cli("train", *tiny(photos), "--epochs", 3, "--validation-mode", *flags.split())
    assert [line["step"] for line in metrics_of("run") if "validation" in line] == steps
    assert steps or read("run", "best")["step"] == 18


def test_half_resolution_and_then_fine_tuning_with_early_layers_frozen(cli, photos, monkeypatch):
    cli("train", *tiny(photos, "main"), "--train-image-size", 8)
    sizes, forward = [], small_models.Net.forward
    monkeypatch.setattr(
        small_models.Net, "forward", lambda s, x: sizes.append(x.shape[::3]) or forward(s, x)
    )
    phase = "--fine-tune-epoch 1 --fine-tune-first-trainable-layer blocks/2 --fine-tune-lr 0.3"
    phase += (
        " --fine-tune-micro-batch-size 12 --half-res-training --validation-mode none --log-every 1"
    )
    cli("train", *tiny(photos), *phase.split())
    assert sizes == [(8, 8)] * 12 + [(12, 16)] * 4
    assert [line["lr"] for line in metrics_of("run")[12::2]] == pytest.approx([0.3, 0.15])
    before, after = read("main")["model"], read("run")["model"]
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if key.startswith(("blocks.2", "head"))}


def test_the_head_can_have_its_own_rate(cli, photos):
    moved = []
    for factor in (1, 4):
        cli(
            "train",
            *tiny(photos, f"run{factor}"),
            "--training-steps",
            1,
            "--head-lr-factor",
            factor,
        )
        torch.manual_seed(0)
        start = small_models.plain(3).state_dict()
        moved.append(
            {key: value - start[key] for key, value in read(f"run{factor}")["model"].items()}
        )
    torch.testing.assert_close(moved[1]["head.weight"], 4 * moved[0]["head.weight"])
    torch.testing.assert_close(moved[1]["stem.weight"], moved[0]["stem.weight"])


def test_a_loss_that_is_not_finite_ends_the_run_with_a_good_checkpoint(cli, photos, monkeypatch):
    calls, forward = iter(range(1, 99)), small_models.Net.forward
    monkeypatch.setattr(
        small_models.Net,
        "forward",
        lambda s, x: forward(s, x) * (math.nan if next(calls) == 4 else 1),
    )
    error = cli("train", *tiny(photos), "--checkpoint-every", 3, status=1).err
    assert "not finite (nan) at step 4" in error and "last.pt is the last good" in error
    assert read("run")["step"] == 3 and all(
        v.isfinite().all() for v in read("run")["model"].values()
    )


def test_a_batch_larger_than_the_set_gets_the_numbers(cli, photos):
    error = cli("train", *tiny(photos), "--gradient-accumulation", 7, status=1).err
    assert "56 images" in error and "only 48" in error and not Path("run").exists()


def test_a_hold_out_that_has_shifted_is_not_scored(cli, tmp_path):
    write_folder(tmp_path / "set", train=48)
    cli("train", *tiny("set"), "--holdout", 0.25, "--holdout-by", "position")
    assert cli("validate", "--checkpoint", "run", "--json").json["samples"] == 12
    Path("set/train/ant/train0000.jpg").unlink()
    assert "has changed since the run" in cli("validate", "--checkpoint", "run", status=1).err


def test_one_class_or_a_run_folder_among_the_classes_is_refused(cli, tmp_path):
    write_folder(tmp_path, train=24)
    assert "read as a class" in cli("train", *tiny("train", "train/runs/a"), status=1).err
    Path("one").mkdir()
    Path("train/ant").rename("one/images")
    assert "only the class 'images'" in cli("train", *tiny("one"), status=1).err


@pytest.mark.parametrize(
    "flags", ["--model inception_v3", "--model resnet10t --micro-batch-size 1"]
)
def test_a_size_that_the_model_cannot_take(cli, photos, flags):
    assert "--image-size" in cli("train", *tiny(photos), *flags.split(), status=1).err


def test_a_flat_folder_is_held_out_and_found_again_after_moving(cli, tmp_path):
    write_folder(tmp_path / "set", train=48)
    write(tmp_path / "set/train/ant/bad.jpg", b"")
    outcome = cli(
        "train",
        *tiny(tmp_path / "set/train"),
        "--holdout",
        0.25,
        "--holdout-by",
        "position",
        "--json",
    )
    assert "25% of each class is held out: 12 of 49" in outcome.err and "bad.jpg" in outcome.err
    (tmp_path / "set/train").rename("moved")
    last = ["validate", "--checkpoint", "run/checkpoints/last.pt", "--json"]
    assert "--data-path" in cli(*last, status=1).err
    assert cli(*last, "--data-path", "moved").json == outcome.json["validation"]
    Path("moved/cat").rename("cat")
    other = cli(*last, "--data-path", "moved").json
    assert (other["samples"], other["skipped"]) == (40, 1)
    Path("cat").rename("moved/dog")
    assert "does not know these classes" in cli(*last, "--data-path", "moved", status=1).err


@pytest.mark.parametrize("compute", [torch.float16, torch.bfloat16])
@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a CPU loss scaler")
def test_the_gpus_half_precision_path_run_on_the_cpu(photos, compute):
    config = headrace.load_config(data_path=photos, image_size=16, micro_batch_size=8, replicas=1)

    def start(dtype, scale, state=None):
        torch.manual_seed(0)
        c, device = (
            replace(config, loss_scaling=scale),
            TorchDeviceOnCpu(config, Cluster(), torch.device("cpu"), dtype),
        )
        stream = factory.make_stream(c, factory.open_data(c).split("train"), train=True)
        device.start_phase(program_for(small_models.plain(3), c, 3), c, stream)
        if state:
            device.load_state_dict(state)
        device.start_epoch(stream, 0, 0)
        return device

    full, half = start(torch.float32, 1), start(compute, 128)
    for _ in range(4):
        expected, found = full.train(0.1, 1), half.train(0.1, 128)
        assert 0 < abs(found - expected) < 0.03
    if compute == torch.float16:
        overflowing = start(compute, 2.0**40)
        before = overflowing.weights()["head.weight"]
        overflowing.train(0.1, 1)
        assert torch.equal(overflowing.weights()["head.weight"], before)
        resumed = start(compute, 2.0**40, overflowing.state_dict())
        assert resumed.state_dict()["scaler"]["scale"] == 2.0**39


class TorchDeviceOnCpu(TorchDevice):
    is_available = select = None

    def __init__(self, config, cluster, device, compute):
        super().__init__(config, cluster, device)
        self.compute = compute

    def _compute_type(self, training):
        return self.compute


@pytest.mark.slow
@pytest.mark.parametrize("recipe", shipped_recipes())
def test_every_recipe_takes_real_updates(cli, recipe):
    small = (
        "--data generated --replicas 1 --gradient-accumulation 1 --micro-batch-size 4 --epochs 1"
    )
    small += " --iterations 2 --device-iterations 1 --image-size 32 --no-pretrained --log-every 1"
    small += " --teacher-weight 0"
    cli("train", "--config", recipe, *small.split(), "--lr", 0.01, "--run-dir", "run")
    checkpoint = read("run")
    assert checkpoint["step"] == 2 and checkpoint["validation"]["samples"] == 8
    fresh = headrace.models.factory.create_model(headrace.load_config("run/config.yaml"), 1000)
    head = [name for name, _ in fresh.named_parameters()][-1]
    assert not torch.equal(fresh.state_dict()[head], checkpoint["model"][head])


@pytest.mark.slow
def test_the_quickstart_learns(cli):
    summary = cli("train", "--config", "quickstart", "--run-dir", "run", "--json").json
    assert summary["validation"]["top1"] >= 0.9
    assert (
        cli("validate", "--checkpoint", "run/checkpoints/last.pt", "--json").json
        == summary["validation"]
    )


@pytest.mark.slow
def test_a_compiled_model_takes_the_same_updates(cli, photos):
    for name, flags in (("plain", []), ("compiled", ["--compile", "reduce-overhead"])):
        mixing = "--mixup-alpha", 0.3, "--gradient-accumulation", 2
        seconds = cli("train", *tiny(photos, name), *mixing, *flags, "--json").json["seconds"]
        assert bool(seconds["compiling"]) == bool(flags)
    torch.testing.assert_close(
        read("compiled")["model"], read("plain")["model"], atol=1e-4, rtol=1e-4
    )


def test_bench_says_which_side_is_the_limit(cli, photos):
    found = cli("bench", *tiny(photos), "--seconds", 1, "--workers", 1, "--json").json
    rates = found["images_per_second"], found["model_images_per_second"]
    assert min(rates) > 0 and found["limit"] == ("data" if rates[0] < rates[1] else "model")
    assert found["workers_needed"] == math.ceil(1.2 * rates[1] / rates[0])
