"""What only a GPU can show. run_scripts/gpu_check.sh runs these."""

import pytest
import torch
from runs_for_tests import (
    TORCHRUN,
    assert_same_run,
    eventful,
    finish,
    flat,
    launch,
    metrics_of,
    read,
    signal_at,
    tiny,
)

import headrace
from headrace.backends.cuda import CudaDevice
from headrace.backends.transfer import PinnedTransfer

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
GPU = ["--device", "cuda"]


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    yield
    torch.use_deterministic_algorithms(False)


def test_reused_pinned_buffers_deliver_every_batch_while_the_gpu_is_busy():
    transfer, busy = PinnedTransfer(torch.device("cuda")), torch.randn(4096, 4096, device="cuda")
    batches = [
        torch.full((32, 99, 99, 3), i, dtype=torch.uint8).permute(0, 3, 1, 2) for i in range(50)
    ]
    means = []
    for batch in batches:
        (sent,) = transfer(batch)
        busy = (busy @ busy).tanh()
        means.append(sent.float().mean())
    assert torch.stack(means).tolist() == pytest.approx(list(range(50)))
    assert sent.is_contiguous(memory_format=torch.channels_last)


def test_batches_decoded_into_pinned_memory_arrive_whole_while_the_gpu_is_busy(photos):
    config = headrace.load_config(
        "quickstart", data="folder", data_path=photos, image_size=224, micro_batch_size=4
    )
    plain, pinned = headrace.get_data(config), headrace.get_data(config)
    pinned.pin_memory()
    transfer, busy = PinnedTransfer(torch.device("cuda")), torch.randn(4096, 4096, device="cuda")
    sent = []
    for epoch in range(20):
        for batch in pinned.micro_batches(epoch):
            assert batch.images.is_pinned()
            sent += transfer(batch.images)
            busy = (busy @ busy).tanh()
    expected = [batch.images for epoch in range(20) for batch in plain.micro_batches(epoch)]
    assert torch.equal(torch.cat(sent).cpu(), torch.cat(expected))


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--momentum 0.9", 1e-3),
        ("--optimizer adamw --optimizer-eps 1e-3", 1e-3),
        ("--compile", 1e-3),
        ("--compile reduce-overhead", 1e-3),
        ("--optimizer muon --muon-lr 0.002 --stem-epochs 1 --tta flip_shift", 1e-3),
        ("--precision bfloat16", 3e-2),
        ("--precision 16.32 --loss-scaling 128", 1e-2),
    ],
)
def test_the_gpu_takes_the_cpus_updates(cli, photos, flags, tolerance):
    shared = ["--mixup-alpha", 0.3, "--gradient-accumulation", 2, *flags.split()]
    cli("train", *tiny(photos, "cpu"), *shared, "--no-compile")
    summary = cli("train", *tiny(photos), *shared, *GPU, "--json").json
    torch.testing.assert_close(
        read("run")["model"], read("cpu")["model"], atol=tolerance, rtol=tolerance
    )
    last = cli("validate", "--checkpoint", "run/checkpoints/last.pt", *GPU, "--json").json
    assert flat(last) == pytest.approx(flat(summary["validation"]), abs=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "16.32"])
def test_updates_do_not_wait_for_the_gpu(cli, photos, monkeypatch, precision):
    train, calls = CudaDevice.train, []

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error" if calls else "default")
        try:
            calls.append(train(*arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return calls[-1]

    monkeypatch.setattr(CudaDevice, "train", strictly)
    cli("train", *tiny(photos), *GPU, "--precision", precision, "--optimizer", "adamw")
    assert len(calls) == 12 == metrics_of("run")[-1]["step"]


def test_a_deterministic_run_resamples_a_vits_positions(cli, photos):
    vit = ["--model", "test_vit", "--image-size", 64, "--initial-image-size", 32, "--deterministic"]
    for name in ("first", "second"):
        cli("train", *tiny(photos, name), *GPU, *vit)
    assert_same_run("first", "second")


def test_overflows_in_the_first_updates_leave_momentum_sound(cli, photos):
    flags = "--precision 16.32 --loss-scaling 1e8 --momentum 0.9 --epochs 5"
    cli("train", *tiny(photos), *GPU, *flags.split())
    state = read("run")["training"]["device"]
    assert state["scaler"]["scale"] < 1e8
    assert (
        0 < max(each["momentum_buffer"].abs().max() for each in state["optimizer"].values()) < 100
    )


@pytest.mark.parametrize("second_device", ["cuda", "cpu"])
def test_resuming(cli, photos, monkeypatch, second_device):
    flags = [*GPU, "--precision", "16.32", "--deterministic", "--resume"]
    cli("train", *eventful(photos, "whole"), *flags)
    with monkeypatch.context() as patch:
        signal_at(patch, 6)
        cli("train", *eventful(photos), *flags, status=143)
    assert (
        cli("train", *eventful(photos), *flags, "--device", second_device, "--json").json["steps"]
        == 16
    )
    if second_device == "cuda":
        assert_same_run("run", "whole")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_take_one_gpus_updates(cli, photos):
    flags = [*GPU, "--norm-type", "group", "--norm-num-groups", 2]
    cli("train", *eventful(photos, "alone"), *flags)
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node", 2]
    assert (
        "nccl"
        in finish(launch([*torchrun, "-m", "headrace", "train", *eventful(photos), *flags]))[1]
    )
    torch.testing.assert_close(read("run")["model"], read("alone")["model"], atol=1e-3, rtol=0)
