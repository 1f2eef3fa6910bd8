"""The parts of cifar10_fast and resnet50_fast, each against torch, timm, SciPy or Pillow's own."""

import math
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import small_models
import timm.loss
import torch
from datasets_for_tests import encode, write
from PIL import Image
from runs_for_tests import assert_same_run, metrics_of, quick, read, signal_at, tiny
from torch import nn
from torch.nn import functional

import headrace
from headrace import transforms as T
from headrace.backends.muon import Muon
from headrace.models import winograd
from headrace.models.blur_pool import add_blur_pool
from headrace.models.factory import create_model

FAST = {"micro_batch_size": 12, "replicas": 2, "epochs": 2, "stem_epochs": 1, "cpu_amp": False}


def normalised(images, config):
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (config.mean, config.std))
    return (images / 255 - mean) / std


def orthogonalised(matrix, steps):
    """What the iteration does to each singular value."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(steps):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def plain_airbench(weights, images):
    x = functional.gelu(functional.conv2d(images, weights["stem.weight"], weights["stem.bias"]))
    for block, layer in np.ndindex(3, 2):
        x = functional.conv2d(x, weights[f"blocks.{block}.conv{layer + 1}.weight"], padding=1)
        x = x if layer else functional.max_pool2d(x, 2)
        bias = weights[f"blocks.{block}.norm{layer + 1}.bias"]
        x = functional.gelu(functional.batch_norm(x, None, None, None, bias, True, eps=1e-12))
    return functional.max_pool2d(x, 3).flatten(1) @ weights["head.weight"].T / 256


@pytest.mark.slow
def test_cifar10_fast_takes_the_published_updates(photos):
    """The published rates are for the loss summed over 2,000 images."""
    config = headrace.load_config("cifar10_fast", data_path=photos, device="cpu", **FAST)
    states = []

    class Watch(headrace.Callback):
        def on_step(self, state, metrics=None):
            states.append({k: v.detach().clone() for k, v in state.model.named_parameters()})

        on_start = on_step

    headrace.fit(
        "cifar10_fast",
        data_path=photos,
        device="cpu",
        run_dir="run",
        log_every=1,
        callbacks=[Watch()],
        **FAST,
    )
    weights = {name: value.clone().requires_grad_() for name, value in states[0].items()}
    filters = {value: 0 for name, value in weights.items() if "conv" in name}
    biases = [value for name, value in weights.items() if "norm" in name and "bias" in name]
    groups = [([weights["stem.bias"]], 0.053), (biases, 0.053), ([weights["head.weight"]], 0.67)]
    groups = [{"params": each, "lr": lr, "weight_decay": 0.004 / lr} for each, lr in groups]
    sgd = torch.optim.SGD(groups, 1, momentum=0.85, nesterov=True)
    falls = [lambda step, end=end: max(1 - step / end, 0) for end in (2, 4, 4)]
    schedule, losses = torch.optim.lr_scheduler.LambdaLR(sgd, falls), []
    loader = headrace.get_data(config)
    for epoch in range(2):
        loader.set_epoch(epoch)
        for images, labels in loader:
            halves = normalised(images, config).split(12)
            logits = torch.cat([plain_airbench(weights, half) for half in halves])
            loss = functional.cross_entropy(logits, labels, label_smoothing=0.2)
            (2000 * loss).backward()
            with torch.no_grad():
                for value in filters:
                    filters[value] = 0.6 * filters[value] + value.grad
                    update = orthogonalised((value.grad + 0.6 * filters[value]).flatten(1), 3)
                    value *= len(value) ** 0.5 / value.norm()
                    value -= 0.24 * (1 - len(losses) / 4) * update.view(value.shape)
            sgd.step()
            schedule.step()
            losses.append(loss.item())
            before, after = states[len(losses) - 1 :][:2]
            for name, value in weights.items():
                assert (after[name] - value).norm() <= 0.01 * (value - before[name]).norm(), name
                value.data, value.grad = after[name].clone(), None  # or rounding would snowball
    assert [line["loss"] for line in metrics_of("run")] == pytest.approx(losses, abs=1e-5)


@pytest.mark.slow
def test_cifar10_fast_resumes_exactly_on_either_side_of_the_stems_end(cli, photos, monkeypatch):
    flags = ["train", "--config", "cifar10_fast", "--data-path", photos, "--device", "cpu"]
    own = "--micro-batch-size 6 --epochs 2 --stem-epochs 1 --fine-tune-epoch 1 --resume"
    flags += own.split()
    cli(*flags, "--run-dir", "whole")
    for step in (1, 3, 5):
        with monkeypatch.context() as patch:
            signal_at(patch, step)
            cli(*flags, "--run-dir", "run", status=143)
    cli(*flags, "--run-dir", "run")
    assert_same_run("run", "whole")


def test_the_stem_whitens_the_training_images_patches(photos):
    settings = {"data_path": photos, "device": "cpu", "validation_mode": "none", "tta": "none"}
    run = headrace.fit("cifar10_fast", **settings, micro_batch_size=2, training_steps=1)
    model, config = headrace.load_model(run.path), headrace.load_config("cifar10_fast")
    images = torch.stack(
        [
            T.ToFloat()(T.CenterCrop(32)(T.Resize(32)(image)))
            for image, _ in headrace.open_dataset(photos)
        ]
    )
    filters = read(run.path)["model"]["stem.weight"].flatten(1).double()
    patches = normalised(images, config).unfold(2, 2, 1).unfold(3, 2, 1).permute(0, 2, 3, 1, 4, 5)
    patches = patches.reshape(-1, 12).double()
    moments = patches.T @ patches / len(patches) + 5e-4 * torch.eye(12)
    whitened = filters[:12] @ moments @ filters[:12].T
    torch.testing.assert_close(whitened.float(), torch.eye(12), atol=1e-3, rtol=0)
    assert torch.equal(filters[12:], -filters[:12]) and model.embed(
        [Image.new("RGB", (9, 9))]
    ).shape == (1, 256)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon since 2.9")
@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_equals_torchs_to_the_rounding_of_its_bfloat16(shape):
    start, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    group = {"params": [ours], "is_matrix": True, "weight_decay": 0.1}
    optimizers = Muon([group], 0.9, 5, False, lr=0.1), torch.optim.Muon([theirs], 0.1, 0.1, 0.9)
    for gradient in gradients:
        for weight, optimizer in zip((ours, theirs), optimizers):
            weight.grad = gradient.clone()
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("sides", "size"),
    [((7, 7), (6, 6)), ((7, 7), (7, 7)), ((4, 5), (4, 4)), ((3, 6), (3, 5)), ((1, 1), (1, 1))],
)
def test_winograd_equals_a_convolution(sides, size):
    torch.manual_seed(0)
    images, weight = torch.randn(2, 5, *sides), torch.randn(4, 5, 3, 3)
    expected = functional.conv2d(images, weight, padding=1)[..., : size[0], : size[1]]
    torch.testing.assert_close(winograd.conv3x3(images, weight, size), expected, atol=1e-4, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = winograd.conv3x3(images.bfloat16(), weight, size)
    assert (rounded - expected).norm() < 0.02 * expected.norm()  # larger tiles would not be


def test_shifts_are_reflected_and_each_image_is_mirrored_in_every_other_epoch():
    shifts = {"max_shift": 2, "shift_padding": "reflect", "alternating_flip": True}
    shape = {"train_crop": "shifted", "image_size": 12, "crop_ratio": 1, "micro_batch_size": 48}
    pictures = np.random.default_rng(0).integers(256, size=(48, 12, 12, 3), dtype=np.uint8)
    known = {}
    for number, pixels in enumerate(pictures):
        write(Path("set", str(number % 2), f"{number}.png"), encode(Image.fromarray(pixels), "PNG"))
        padded = np.pad(pixels, ((2, 2), (2, 2), (0, 0)), "reflect")
        for top, left, flip in np.ndindex(5, 5, 2):
            view = padded[top : top + 12, left : left + 12][:, :: -1 if flip else 1]
            known[view.tobytes()] = number, flip, (top, left)
    loader, epochs = (
        headrace.get_data(headrace.load_config(data_path="set", holdout=0, **shifts, **shape)),
        [],
    )
    for epoch in range(3):
        loader.set_epoch(epoch)
        ((images, _),) = loader
        epochs.append(sorted(known[image.permute(1, 2, 0).numpy().tobytes()] for image in images))
    flips = np.array([[flip for _, flip, _ in epoch] for epoch in epochs])
    assert (flips[1:] == 1 - flips[:-1]).all() and 12 < flips[0].sum() < 36
    assert len({shift for epoch in epochs for _, _, shift in epoch}) == 25
    plain = T.RandomCrop(12, 2, "reflect")
    assert all(plain(Image.fromarray(pixels)).tobytes() in known for pixels in pictures)


def test_tta_averages_logits_in_scores_and_predictions_but_leaves_embeddings(cli, photos):
    settings = {"epochs": 0, "linear_probe": True, "calibrate": False}
    run = headrace.fit(**quick(photos, **settings, tta="flip_shift"))
    source = headrace.open_dataset(photos, "validation")
    images = [image for image, _ in source]
    plain = headrace.load_model(run.path, tta="none")
    inputs = torch.stack([plain.pipeline(image) for image in images])
    padded = torch.from_numpy(np.pad(inputs, ((0, 0), (0, 0), (1, 1), (1, 1)), "reflect"))
    with torch.no_grad():
        views = inputs, padded[..., :16, :16], padded[..., 2:, 2:]
        whole, up, down = ((plain.module(v) + plain.module(v.flip(3))) / 2 for v in views)
    for tta, logits in {"flip": whole, "flip_shift": whole / 2 + up / 4 + down / 4}.items():
        score = cli("validate", "--checkpoint", "run", "--tta", tta, "--json").json
        expected = functional.cross_entropy(logits, torch.tensor(source.labels).long())
        assert score["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert score == run.summary["validation"]
    np.testing.assert_array_equal(headrace.load_model(run.path).embed(images), plain.embed(images))


def test_blur_pool_filters_before_each_downsampling_but_the_first():
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 4, 3, 2, 1))
    keys, images = list(model.state_dict()), torch.randn(2, 3, 21, 24)
    binomial = np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16
    with torch.no_grad():
        x = scipy.ndimage.maximum_filter(model[0](images), (1, 1, 3, 3), mode="nearest")
        x = scipy.ndimage.convolve(x, binomial, mode="constant")[..., ::2, ::2]
        expected = model[2](torch.from_numpy(scipy.ndimage.convolve(x, binomial, mode="constant")))
        assert add_blur_pool(model) and list(model.state_dict()) == keys
        torch.testing.assert_close(model(images), expected)
    resnet = create_model(headrace.load_config("resnet50_fast"), 10)
    assert sum(type(layer).__name__.startswith("Blur") for layer in resnet.modules()) == 7


def test_bce_loss_and_independent_decay_take_composers_updates(cli, photos):
    """Each weight shrinks by the decay times the schedule's factor, whatever the rate."""
    flags = (
        "--bce-loss --label-smoothing 0.08 --optimizer sgdw --lr 0.05 --momentum 0.875 --epochs 1"
    )
    flags += " --weight-decay 0.01 --independent-decay --decay-biases --log-every 1"
    cli("train", *tiny(photos, model="smooth"), *flags.split())
    config = headrace.load_config("run/config.yaml")
    torch.manual_seed(0)
    model, losses = small_models.smooth(3), []
    nn.init.constant_(model.head.bias, -math.log(3))
    sgd = torch.optim.SGD(model.parameters(), 0.05, momentum=0.875)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 6)
    criterion = timm.loss.BinaryCrossEntropy(0.08, sum_classes=True)
    for images, labels in headrace.get_data(config):
        sgd.zero_grad()
        loss = criterion(model(normalised(images, config)), labels)
        loss.backward()
        for parameter in model.parameters():
            parameter.data *= 1 - 0.01 * schedule.get_last_lr()[0] / 0.05
        sgd.step()
        schedule.step()
        losses.append(loss.item())
    assert [line["loss"] for line in metrics_of("run")] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(read("run")["model"], model.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_runs_seconds_add_up_over_its_launches(cli, photos, monkeypatch):
    with monkeypatch.context() as patch:
        signal_at(patch, 3)
        cli("train", *tiny(photos), status=143)
    saved = read("run")
    saved["training"]["seconds"] = {"total": 3000, "training": 2000, "compiling": 1000}
    torch.save(saved, "run/checkpoints/last.pt")
    seconds = cli("train", *tiny(photos), "--resume", "--json").json["seconds"]
    assert seconds["total"] - 3000 > seconds["training"] - 2000 > 0 and seconds["compiling"] == 1000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nesterov", "nesterov needs SGD with a momentum"),
        ("--compile fastest", "max-autotune"),
        ("--resizing-span 0.8 0.4", "two rising fractions"),
        ("--train-crop shifted --max-shift 8 --shift-padding reflect", "half or more"),
        ("--bce-loss --task ordinal", "means nothing for ordinal"),
        ("--device mps", "no Apple GPU"),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, measured, flags, message):
    assert (
        message
        in cli("train", *tiny(measured), "--label-column", "grade", *flags.split(), status=1).err
    )
