"""What must hold on a GPU, tried on a simulated one. test_simulated_gpu.py runs this file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import write_folder
from PIL import Image
from runs_for_tests import MODELS, assert_same_run, eventful, quick, read, signal_at, tiny
from simulated_gpu import DEVICE, operations, waits

import headrace
from headrace.train.callbacks.progress import Progress

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
MIXING = {"mixup_alpha": 0.3, "cutmix_lambda_high": 1.0}


@pytest.fixture(autouse=True)
def no_operations_yet():
    operations.clear()


def files_of(folder):
    return sorted(str(path) for path in Path(folder).rglob("*.[jp][pn]g"))[::9]


def train_on_both(data, device="cuda", **settings):
    """The run on the simulated GPU, which has ended as the CPU's did."""
    settings = {"model": f"{MODELS}:smooth", **settings}
    headrace.fit(**quick(data, "cpu", **settings))
    operations.clear()
    run = headrace.fit(**quick(data, "gpu", **settings, device=device))
    assert operations
    torch.testing.assert_close(read("gpu")["model"], read("cpu")["model"], **CLOSE)
    assert Path("gpu/report.html").read_text().count("<img") == Path(
        "cpu/report.html"
    ).read_text().count("<img")
    return run


def test_the_device_is_as_strict_as_a_gpu():
    values = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(3)
    with pytest.raises((RuntimeError, TypeError), match="numpy"):
        values.numpy()
    with pytest.raises(TypeError, match="float64"):
        values.double()
    blocking = [values.cpu, values.tolist, values.nonzero, values.sum().item]
    for wait in [*blocking, lambda: values[values > 0], lambda: torch.ones(3).to(DEVICE)]:
        waits.clear()
        (values * 2).sum()
        assert not waits
        wait()
        assert waits


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("classification", {}),
        ("multilabel", {}),
        ("regression", {"label_column": "price"}),
        ("ordinal", {"label_column": "grade"}),
    ],
)
def test_each_task_trains_and_predicts_as_on_the_cpu(photos, measured, task, labels):
    data, device = measured if labels else photos, "cuda"
    settings = {"linear_probe": True, "epochs": 1, "ema_decay": 0.5, "tta": "flip_shift"}
    train_on_both(data, device, task=task, **labels, **settings, **MIXING)
    files = files_of(data if Path(data).is_dir() else Path(data).parent)
    on_gpu, on_cpu = (
        headrace.load_model("gpu", device=device),
        headrace.load_model("gpu", device="cpu"),
    )
    for method in ("predict", "embed"):
        operations.clear()
        found = getattr(on_gpu, method)(files)
        assert operations
        np.testing.assert_allclose(found, getattr(on_cpu, method)(files), **CLOSE)
    image = on_gpu.pipeline(Image.open(files[0]))[None]
    torch.testing.assert_close(on_gpu.module(image), on_cpu.module(image))


@pytest.mark.parametrize(
    "settings",
    [
        {
            "bce_loss": True,
            "optimizer": "sgdw",
            "class_balance": "loss",
            "blur_pool": True,
            "model": "test_resnet",
            "image_size": 64,
        },
        {"class_balance": "loss", "logit_adjustment": True, "recompute_mode": "auto"},
        {"optimizer": "lamb", "optimizer_eps": 1e-3, "initial_image_size": 8, "freeze": 1},
        {"optimizer": "rmsprop_tf", "norm_type": "group", "weight_avg_strategy": "mean"},
    ],
)
def test_other_settings_take_the_cpus_updates_on_a_device_like_apples(photos, settings):
    train_on_both(photos, "mps", training_steps=3, **settings)


def test_a_student_and_a_loss_of_ones_own_take_the_cpus_updates(photos):
    headrace.fit(**quick(photos, "teacher", epochs=1, image_size=24))
    train_on_both(photos, teacher="teacher", epochs=1, **MIXING)
    Path("own").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("own")
        train_on_both(photos, loss=torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), epochs=1)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_deterministic_run_takes_no_bicubic_gradient_on_the_device(photos, deterministic):
    vit = {"model": "test_vit", "image_size": 48, "train_image_size": 32, "training_steps": 1}
    headrace.fit(
        **quick(photos, **vit, device="cuda", validation_mode="none", deterministic=deterministic)
    )
    assert any("bicubic2d_aa_backward" in str(each) for each in operations) != deterministic


def test_the_commands_run(cli, photos):
    summary = cli("train", *tiny(photos), "--device", "cuda", "--json").json
    model = ["--checkpoint", "run/checkpoints/last.pt", "--device", "cuda"]
    assert cli("validate", *model, "--json").json == summary["validation"]
    cli("embed", *model, photos, "--output", "features.npz")
    cli("predict", *model, files_of(photos)[0], "--heat-maps", "maps")
    assert len(list(Path("maps").iterdir())) == 1


@pytest.mark.parametrize("second_device", ["cuda", "cpu"])
def test_resuming(cli, photos, monkeypatch, second_device):
    flags = ["--device", "cuda", "--ema-decay", 0.5, "--resume"]
    cli("train", *eventful(photos, "whole"), *flags)
    with monkeypatch.context() as patch:
        signal_at(patch, 6)
        cli("train", *eventful(photos), *flags, status=143)
    cli("train", *eventful(photos), *flags, "--device", second_device)
    torch.testing.assert_close(read("run")["model"], read("whole")["model"], **CLOSE)
    if second_device == "cuda":
        assert_same_run("run", "whole")


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "adamw"}, {"optimizer": "muon", "train_crop": "shifted", "crop_ratio": 1.0}],
)
def test_nothing_waits_for_the_device_between_logging_steps(thumbnails, monkeypatch, settings):
    seen = {}

    def note(self, state, metrics):
        seen[state.step] = list(waits)
        waits.clear()

    monkeypatch.setattr(Progress, "on_step", note)
    busy = {"ema_decay": 0.9, "clip_grad": 0.1, "gradient_accumulation": 2, **MIXING}
    shape = {"device": "cuda", "micro_batch_size": 2, "epochs": 1, "log_every": 4}
    headrace.fit(**quick(thumbnails, **shape, **busy, **settings))
    assert {step for step in seen if seen[step]} == {1, 4, 8, 12}, seen


@pytest.fixture(scope="module")
def thumbnails(tmp_path_factory):
    """48 and 6 images of 16 × 16 pixels."""
    folder = write_folder(tmp_path_factory.mktemp("thumbnails"), train=48, validation=6)
    for path in folder.rglob("*.[jp][pn]g"):
        Image.open(path).resize((16, 16)).save(path)
    return folder


@pytest.mark.parametrize(
    ("settings", "is_resident"),
    [
        ({}, True),
        ({"shift_padding": "reflect", "alternating_flip": True, "task": "multilabel"}, True),
        ({"image_size": 24}, False),
        ({"random_erasing": 0.5}, False),
    ],
)
def test_images_kept_on_the_device_give_the_loaders_batches(thumbnails, settings, is_resident):
    batches = {"cpu": [], "cuda": []}

    def record(module, inputs):
        if type(module).__name__ == "Program":
            batches[device].append([each.cpu().clone() for each in inputs])

    shifted = {"train_crop": "shifted", "crop_ratio": 1.0, "gradient_accumulation": 2, **settings}
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        for device in batches:
            operations.clear()
            headrace.fit(**quick(thumbnails, device, device=device, **shifted))
    assert len(batches["cpu"]) == 12
    torch.testing.assert_close(batches["cuda"], batches["cpu"], atol=0, rtol=0)
    assert (operations.count(torch.ops.aten.index.Tensor) >= 12) == is_resident
