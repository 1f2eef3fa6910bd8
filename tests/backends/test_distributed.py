"""Real processes on this machine, under DDP and under Horovod."""

import importlib.util
import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from runs_for_tests import (
    HEADRACE,
    TORCHRUN,
    assert_same_run,
    eventful,
    finish,
    flat,
    has_reached,
    history,
    launch,
    read,
    tiny,
    wait_until,
)

from headrace.backends.distributed.ddp import rendezvous_address
from headrace.config.launch import Launch

GROUP_NORM = ["--norm-type", "group", "--norm-num-groups", "2"]
LONG = ["--epochs", "40", "--checkpoint-every", "2"]

needs_horovod = pytest.mark.skipif(
    not importlib.util.find_spec("horovod"), reason="needs Horovod; .ci/horovod_leg has it"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def ranks(count, *arguments, names=("RANK", "WORLD_SIZE")):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), names[1]: str(count)}
    shared["GLOO_SOCKET_IFNAME"] = "lo"
    return [launch([*HEADRACE, *arguments], **shared, **{names[0]: str(r)}) for r in range(count)]


def mpirun(count, *arguments):
    launcher = Path(sys.executable).with_name("mpirun")
    return launch(
        [launcher, "-np", count, "-hosts", "localhost", "-iface", "lo", *HEADRACE, *arguments]
    )


def assert_close_run(found, expected):
    torch.testing.assert_close(read(found)["model"], read(expected)["model"], atol=1e-4, rtol=0)
    lines, wanted = history(found), history(expected)
    assert [line["step"] for line in lines] == [line["step"] for line in wanted]
    assert [line["loss"] for line in lines] == pytest.approx([x["loss"] for x in wanted], abs=1e-4)


@pytest.fixture(scope="module")
def alone(cli, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    cli("train", *eventful(photos, folder), *GROUP_NORM, *LONG)
    return folder


def test_two_ranks_with_three_micro_batches_take_one_processs_updates(photos, alone):
    slurm = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
    first, second = map(
        finish, ranks(2, "train", *eventful(photos), *GROUP_NORM, *LONG, names=slurm)
    )
    assert "2 processes (DDP, gloo)" in first[1] and "Finished" in first[0] and second == ("", "")
    assert_close_run("run", alone)


@pytest.mark.slow
def test_two_ranks_distil_as_one_process_does(cli, photos, alone):
    shutil.copytree(photos / "train", "extra")
    flags = [*GROUP_NORM, "--teacher", alone, "--unlabeled-path", "extra"]
    cli("train", *eventful(photos, "one"), *flags)
    cli("train", *eventful(photos, "untaught"), *GROUP_NORM)
    list(map(finish, ranks(2, "train", *eventful(photos), *flags)))
    assert_close_run("run", "one")
    assert read("run")["step"] == 2 * read("untaught")["step"]


@pytest.mark.slow
def test_killed_on_one_process_and_resumed_on_two(photos, alone):
    flags = ["train", *eventful(photos), *GROUP_NORM, *LONG, "--resume"]
    process = launch([*HEADRACE, *flags])
    wait_until(lambda: has_reached("run", 30), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert "resuming at step" in next(iter([finish(each) for each in ranks(2, *flags)]))[1]
    assert_close_run("run", alone)


@pytest.mark.slow
def test_a_signal_to_one_of_three_ranks_stops_all_and_they_resume_bit_for_bit(photos):
    list(map(finish, ranks(3, "train", *eventful(photos, "whole"), *LONG)))
    processes = ranks(3, "train", *eventful(photos), *LONG)
    wait_until(lambda: has_reached("run", 9), processes[0])
    processes[2].send_signal(signal.SIGUSR1)
    outputs = [finish(process, 128 + signal.SIGUSR1)[1] for process in processes]
    assert ["--resume" in output for output in outputs] == [True, False, False]
    list(map(finish, ranks(3, "train", *eventful(photos), *LONG, "--resume")))
    assert_same_run("run", "whole")


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_21_images_score_the_same_on_any_number_of_ranks(cli, photos, count):
    expected = cli("train", *tiny(photos), "--json").json["validation"]
    processes = ranks(count, "validate", "--checkpoint", "run/checkpoints/last.pt", "--json")
    found = json.loads("".join(finish(process)[0] for process in processes))
    assert flat(found) == pytest.approx(flat(expected), abs=1e-6) and found["samples"] == 21


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_when_one_rank_dies_or_hangs_the_other_exits(photos, fate):
    first, second = ranks(2, "train", *tiny(photos), "--epochs", 99999, "--rank-timeout", 15)
    wait_until(lambda: has_reached("run", 3), first)
    second.send_signal(fate)
    try:
        error = finish(first, 1)[1]
    finally:
        second.kill()
    assert "lost touch" in error and "--resume" in error and "Traceback" not in error


@pytest.mark.slow
def test_more_processes_than_micro_batches(photos):
    errors = [
        finish(process, 1)[1] for process in ranks(2, "train", *tiny(photos), "--replicas", 1)
    ]
    assert "2 processes, but an update has only 1 micro-batches" in errors[0]


def test_gradients_are_exchanged_once_per_update(photos, monkeypatch):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    from headrace import backends
    from headrace.backends.distributed.ddp import DdpCluster
    from headrace.cli import main

    exchanges = []

    class Counting(DdpCluster):
        def gradient_sync(self, module):
            def count(state, bucket):
                exchanges.append(bucket.index())
                return allreduce_hook(state, bucket)

            exchange = super().gradient_sync(module)
            exchange.module.register_comm_hook(None, count)
            return exchange

    for name, value in (("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", free_port())):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(backends, "Cluster", lambda: Counting(Launch(), 60, None))
    assert main(["train", *tiny(photos), "--gradient-accumulation", "3"]) == 0
    assert exchanges == [0] * 4


def children_of(process):
    return [
        int(pid)
        for file in Path(f"/proc/{process.pid}/task").glob("*/children")
        for pid in file.read_text().split()
    ]


@pytest.mark.slow
def test_two_torchrun_nodes_carry_on_after_a_killed_worker(photos, alone):
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    node = [*TORCHRUN, "--nnodes", 2, "--max-restarts", 1, "--local-addr", "127.0.0.1", *meeting]
    flags = ["-m", "headrace", "train", *eventful(photos), *GROUP_NORM, *LONG, "--resume"]
    nodes = [launch([*node, *flags], GLOO_SOCKET_IFNAME="lo") for _ in range(2)]
    try:
        wait_until(lambda: has_reached("run", 20), nodes[0])
        os.kill(children_of(nodes[1])[0], signal.SIGKILL)
        assert "resuming at step" in "".join(finish(each)[1] for each in nodes)
    finally:
        for each in nodes:
            each.terminate()
    assert_close_run("run", alone)


@pytest.mark.parametrize(
    "engine",
    [pytest.param("ddp", marks=pytest.mark.slow), pytest.param("horovod", marks=needs_horovod)],
)
def test_synchronised_norms_on_two_ranks_equal_torchs_on_both_micro_batches(cli, photos, engine):
    flags = ["--lr", 0.05, "--momentum", 0.9]
    cli("train", *tiny(photos, "whole", "smooth"), *flags)
    halves = "train", *tiny(photos, "run", "smooth"), *flags, "--micro-batch-size", 4, "--sync-bn"
    assert "one process for each" in cli(*halves, "--replicas", 2, status=1).err
    list(map(finish, ranks(2, *halves) if engine == "ddp" else [mpirun(2, *halves)]))
    assert_close_run("run", "whole")


@pytest.mark.slow
def test_cifar10_fast_takes_one_processs_updates_on_two(cli, photos):
    flags = ["train", "--config", "cifar10_fast", "--data-path", photos, "--device", "cpu"]
    own = "--micro-batch-size 6 --epochs 2 --stem-epochs 1 --no-cpu-amp --lr 10 --muon-lr 0.01"
    flags += own.split()
    cli(*flags, "--run-dir", "one")
    list(map(finish, ranks(2, *flags, "--run-dir", "run")))
    losses = ([line["loss"] for line in history(run)] for run in ("run", "one"))
    assert next(losses) == pytest.approx(next(losses), abs=1e-4)
    found, expected = (
        {k: v for k, v in read(run)["model"].items() if k.endswith(("weight", "bias"))}
        for run in ("run", "one")
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@needs_horovod
def test_horovod_takes_one_processs_updates(photos, alone):
    assert (
        "2 processes (Horovod)"
        in finish(mpirun(2, "train", *eventful(photos), *GROUP_NORM, *LONG))[1]
    )
    assert_close_run("run", alone)


@needs_horovod
def test_horovod_scores_each_image_once(cli, photos):
    expected = cli("train", *tiny(photos), "--json").json["validation"]
    out, _ = finish(mpirun(2, "validate", "--checkpoint", "run/checkpoints/last.pt", "--json"))
    assert flat(json.loads(out)) == pytest.approx(flat(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]n[7,8]", "r1n7")]
)
def test_slurm_ranks_meet_at_the_first_node(monkeypatch, nodes, first):
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    monkeypatch.setenv("SLURM_JOB_ID", "123456")
    assert rendezvous_address(Launch("slurm", 0, 8, 0, 4)) == (first, "23456")
