"""A run that is stopped, killed or starved of disk, and carried on."""

import errno
import os
import random
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from datasets_for_tests import write
from runs_for_tests import (
    HEADRACE,
    MODELS,
    assert_same_run,
    eventful,
    finish,
    has_reached,
    launch,
    metrics_of,
    read,
    signal_at,
    tiny,
    wait_until,
)

from headrace.backends.optimizers import load_optimizer_state
from headrace.datasets.sources.files import FileSource
from headrace.datasets.sources.pixel_range import FIRST_PROBES


@pytest.fixture(scope="module")
def unbroken(cli, photos, tmp_path_factory):
    """Three epochs of four updates, and then one of fine-tuning."""
    folder = tmp_path_factory.mktemp("unbroken")
    cli("train", *eventful(photos, folder))
    return folder


@pytest.fixture
def stop_at(cli, monkeypatch):
    def run(step, *flags, number=signal.SIGTERM):
        with monkeypatch.context() as patch:
            signal_at(patch, step, number)
            return cli("train", *flags, "--resume", status=128 + number)

    return run


@pytest.mark.parametrize("steps", [[2], [4], [12], [14], [1, 5, 7, 13]], ids=str)
def test_a_resumed_run_is_the_run_that_would_have_happened(cli, photos, unbroken, stop_at, steps):
    for step in steps:
        stop_at(step, *eventful(photos))
        assert read("run")["step"] == step
    cli("train", *eventful(photos), "--resume", "--workers", 3)
    assert_same_run("run", unbroken)
    cli("train", "--run-dir", "run", "--resume")
    assert_same_run("run", unbroken)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop", "rmsprop_tf", "lamb"])
def test_every_optimizer_resumes_exactly(cli, photos, stop_at, optimizer):
    flags = ["--optimizer", optimizer, "--momentum", 0.5, "--epochs", 1]
    cli("train", *tiny(photos, "whole"), *flags)
    stop_at(3, *tiny(photos), *flags)
    cli("train", *tiny(photos), *flags, "--resume")
    assert_same_run("run", "whole")


def test_a_copied_run_resumes_where_it_now_lies(cli, photos, unbroken, stop_at):
    stop_at(6, *eventful(photos))
    shutil.copytree("run", "copy")
    cli("train", "--config", "copy/config.yaml", "--resume")
    assert_same_run("copy", unbroken)
    assert read("run")["step"] == 6


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_each_signal_saves_and_prints_a_command_that_works(cli, photos, unbroken, stop_at, number):
    printed = stop_at(6, *eventful(photos, "my run"), number=number).err.splitlines()[-1]
    cli(*shlex.split(printed)[1:])
    assert_same_run("my run", unbroken)


def test_resuming_does_not_replay_data(cli, photos, stop_at, monkeypatch):
    flags = [*tiny(photos), "--validation-mode", "none"]
    stop_at(10, *flags)
    sizes, original = [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda s, i: sizes.append(len(i)) or original(s, i))
    cli("train", *flags, "--resume")
    opening = FIRST_PROBES + 2 * 48  # a look at the pixels, and the fingerprint's two passes
    assert sum(sizes) == opening + 16


def test_other_settings_or_data_are_named_and_a_move_is_not(cli, photos, unbroken, stop_at):
    stop_at(2, *eventful(photos))
    error = cli("train", *eventful(photos), "--resume", "--lr", 1, "--seed", 4, status=1).err
    assert "lr was 0.05 and is now 1.0; seed was 0 and is now 4" in error
    changes = {
        "number of images (48 then, 47 now)": lambda: Path("copy/train/ant/train0000.jpg").unlink(),
        "labels": lambda: os.rename("copy/train/ant/train0000.jpg", "copy/train/bee/a.jpg"),
        "its images": lambda: shutil.copy(
            "copy/train/ant/train0001.jpg", "copy/train/ant/train0000.jpg"
        ),
    }
    for difference, change in changes.items():
        shutil.copytree(photos, "copy")
        change()
        assert difference in cli("train", *eventful("copy"), "--resume", status=1).err
        shutil.rmtree("copy")
    cli("train", *eventful(shutil.copytree(photos, "copy")), "--resume")
    assert_same_run("run", unbroken)


def test_another_validation_set_is_named_even_after_a_launch_without_one(cli, photos, stop_at):
    flags = tiny(shutil.copytree(photos, "copy"))
    stop_at(7, *flags)
    Path("copy/validation/ant/validation0000.jpg").unlink()
    stop_at(8, *flags, "--validation-mode", "none")
    error = cli("train", *flags, "--resume", "--validation-mode", "after", status=1).err
    assert "validation dataset differs" in error and "21 then, 20 now" in error


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_users_own_recipe_in_the_runs_folder_is_not_overwritten(cli, photos, resume):
    recipe = write(Path("run/config.yaml"), "epochs: 30  # mine")
    error = cli("train", "--config", recipe, *tiny(photos), *resume, status=1).err
    assert "would overwrite run/config.yaml" in error
    assert recipe.read_text() == "epochs: 30  # mine"


def test_a_mistyped_folder_is_named(cli):
    assert "rnu holds no run" in cli("train", "--run-dir", "rnu", "--resume", status=1).err


def test_a_model_file_is_found_from_any_folder_and_may_move_but_not_change(photos, stop_at):
    code = MODELS.read_text()
    write(Path("code/resumed_net.py"), code)
    stop_at(2, *tiny(photos), "--model", "code/resumed_net.py:plain")
    finish(launch([*HEADRACE, "validate", "--checkpoint", "."], cwd="run"))
    write(Path("moved/resumed_net.py"), code.replace("3, padding=1", "5, padding=2"))
    resume = [
        *HEADRACE,
        "train",
        *tiny(photos),
        "--model",
        "moved/resumed_net.py:plain",
        "--resume",
    ]
    assert "no longer fits" in finish(launch(resume), 1)[1]
    write(Path("moved/resumed_net.py"), code + "\n")
    assert "Finished 12 updates" in finish(launch(resume))[0]


def flip_a_weight(data):
    at = data.index(read("run")["model"]["head.weight"].numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: b"", flip_a_weight])
def test_a_corrupt_checkpoint_falls_back_to_the_one_before(cli, photos, unbroken, stop_at, damage):
    stop_at(10, *eventful(photos))
    last = Path("run/checkpoints/last.pt")
    write(last, damage(last.read_bytes()))
    assert "falls back to step-000000008.pt" in cli("train", *eventful(photos), "--resume").err
    assert_same_run("run", unbroken)


def test_with_no_sound_checkpoint_nothing_is_overwritten(cli, photos, stop_at):
    stop_at(2, *eventful(photos))
    write(Path("run/checkpoints/last.pt"), b"corrupt")
    assert "no sound checkpoint" in cli("train", *eventful(photos), "--resume", status=1).err
    assert Path("run/checkpoints/last.pt").read_bytes() == b"corrupt"


def test_the_stated_number_of_checkpoints_is_kept(cli, photos):
    cli("train", *tiny(photos), "--checkpoint-every", 1, "--keep-checkpoints", 3)
    names = sorted(file.stem for file in Path("run/checkpoints").iterdir())
    assert [read("run", name)["step"] for name in names[1:]] == [12, 10, 11] and names[0] == "best"


def test_a_worse_model_after_a_resume_does_not_replace_the_best(cli, photos, stop_at):
    stop_at(7, *tiny(photos))
    best = read("run", "best")
    best["validation"].update(top1=1.0, loss=0.0)
    torch.save(best, "run/checkpoints/best.pt")
    assert cli("train", *tiny(photos), "--resume", "--json").json["best"]["step"] == 6
    assert read("run", "best")["step"] == 6


def test_a_full_disk_leaves_the_previous_checkpoint_whole(
    cli, photos, unbroken, stop_at, monkeypatch
):
    stop_at(5, *eventful(photos))
    before, fsync = Path("run/checkpoints/last.pt").read_bytes(), os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 20000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        error = cli("train", *eventful(photos), "--resume", status=1).err
    assert "No space left" in error and "--resume" in error
    assert Path("run/checkpoints/last.pt").read_bytes() == before and not list(
        Path("run").rglob("*.partial")
    )
    cli("train", *eventful(photos), "--resume")
    assert_same_run("run", unbroken)


def test_two_launches_cannot_both_write(cli, photos):
    first = launch([*HEADRACE, "train", *tiny(photos), "--epochs", 100000])
    wait_until(lambda: has_reached("run", 1), first)
    error = cli("train", *tiny(photos), "--epochs", 100000, "--resume", status=1).err
    first.terminate()
    assert "Another launch" in error and "--resume" in finish(first, 143)[1]


KILLS = int(os.environ.get("HEADRACE_TEST_KILLS", "4"))


@pytest.mark.slow
def test_sigkill_at_random_moments_some_during_a_save(photos):
    def start(folder):
        length = ["--epochs", 3 * KILLS, "--checkpoint-every", 2, "--resume"]
        return launch([*HEADRACE, "train", *eventful(photos, folder), *length])

    def partial_files():
        return list(Path("killed/checkpoints").glob(".*.partial"))

    finish(start("whole"))
    rng, during_a_save = random.Random(0), 0
    for kill in range(KILLS):
        process, step = start("killed"), 10 * kill + rng.randrange(5, 10)
        wait_until(lambda step=step: has_reached("killed", step), process)
        time.sleep(rng.uniform(0, 0.03))
        while kill % 2:  # freeze it, to see whether it is caught in the act
            wait_until(partial_files, process)
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if partial_files():
                break
            process.send_signal(signal.SIGCONT)
        process.kill()
        finish(process, -signal.SIGKILL)
        during_a_save += bool(partial_files())
    finish(start("killed"))
    assert during_a_save >= KILLS // 2 and not partial_files()
    assert_same_run("killed", "whole")
    steps = [line["step"] for line in metrics_of("killed")]
    assert steps == sorted(set(steps))


def test_a_fused_optimizers_step_counts_follow_its_parameters_to_their_device():
    """torch 2.0 moves them only if the loaded group says that it is fused, as this one does not."""
    parameter = torch.nn.Parameter(torch.zeros(2, device="meta"))
    optimizer = torch.optim.Adam([parameter])
    optimizer.defaults["fused"] = True
    state = {"step": torch.tensor(3.0), "exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)}
    load_optimizer_state(optimizer, {"optimizer": {0: state}})
    assert optimizer.state[parameter]["step"].device == parameter.device
