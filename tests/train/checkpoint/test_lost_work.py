"""Whatever ends a run early saves first, and the resumed run is the uninterrupted one."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import write
from runs_for_tests import (
    HEADRACE,
    assert_same_run,
    eventful,
    has_reached,
    quick,
    read,
    tiny,
    wait_until,
)

import headrace
from headrace.datasets.order import shuffled
from headrace.datasets.sources.files import FileSource
from headrace.errors import CorruptImage


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return headrace.fit(**quick(photos, tmp_path_factory.mktemp("unbroken"))).path


def during_validation(patch, action):
    """Call `action` on what each read of several validation images gives."""
    real = FileSource.read

    def read_files(source, indices):
        found = real(source, indices)
        is_scoring = (
            len(indices) > 1 and "validation" in source.name(0) and Path("run/config.yaml").exists()
        )
        return action(found) or found if is_scoring else found

    patch.setattr(FileSource, "read", read_files)


def test_a_failure_during_validation_loses_nothing(photos, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        during_validation(patch, lambda found: 1 / 0)
        headrace.fit(**quick(photos))
    assert read("run")["step"] == 6
    headrace.fit(**quick(photos), resume=True)
    assert_same_run("run", unbroken)


def test_a_signal_does_not_wait_for_validation(cli, photos, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        during_validation(patch, lambda found: os.kill(os.getpid(), signal.SIGHUP))
        cli("train", *tiny(photos), "--workers", 0, status=129)
    assert read("run")["step"] == 6 and read("run")["validation"] is None
    cli("train", *tiny(photos), "--resume")
    assert_same_run("run", unbroken)


def test_passing_max_damaged_saves_and_restored_images_resume(cli, photos, unbroken):
    shutil.copytree(photos, "set")
    source = headrace.open_dataset("set")
    victim = Path(source.name(shuffled(np.array([30]), 48, 0, 0)[0]))
    sound = victim.read_bytes()
    victim.write_bytes(b"not a photo")
    assert victim.name in cli("train", *tiny("set"), "--max-damaged", 0, status=1).err
    assert read("run")["step"] == 3
    victim.write_bytes(sound)
    cli("train", *tiny("set"), "--resume")
    assert_same_run("run", unbroken)


def test_an_epoch_that_loses_its_hard_images_does_not_become_the_best(photos, monkeypatch):
    class Sabotage(headrace.Callback):
        def on_epoch(self, state, metrics):
            patch.undo()
            if state.epoch == 1:
                during_validation(
                    patch, lambda found: [found[0], *[CorruptImage("gone")] * (len(found) - 1)]
                )

    with monkeypatch.context() as patch:
        run = headrace.fit(
            **quick(photos, epochs=3, lr=0, frozen_batchnorm=True, best_metric="loss"),
            callbacks=[Sabotage()],
        )
    skipped = [line["validation"]["skipped"] for line in run.metrics if "validation" in line]
    assert skipped[0] == skipped[2] == 0 < skipped[1] and run.summary["best"]["step"] == 6


def test_a_folder_killed_before_its_settings_starts_again(cli, photos, unbroken):
    write(Path("run/metrics.jsonl"), "")
    cli("train", *tiny(photos))
    assert_same_run("run", unbroken)


def test_launches_at_one_moment_get_folders_of_their_own(photos):
    gate, paths = threading.Barrier(2), []

    class Meet(headrace.Callback):
        def on_start(self, state):
            gate.wait(60)
            paths.append(state.path)
            state.stop()

    threads = [
        threading.Thread(target=headrace.fit, kwargs={**quick(photos, None), "callbacks": [Meet()]})
        for _ in range(2)
    ]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(set(paths)) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr-schedule step", "lr_epoch_decay"),
        ("--model resnet19 --dry-run", "no model 'resnet19'"),
    ],
)
def test_settings_that_would_mislead_are_refused(cli, photos, flags, cause):
    assert cause in cli("train", *tiny(photos), *flags.split(), status=1).err


def test_an_average_that_is_below_the_last_weights_is_pointed_out(cli, photos):
    flags = [
        "--lr",
        0.2,
        "--epochs",
        4,
        "--weight-avg-strategy",
        "exponential",
        "--best-metric",
        "loss",
    ]
    assert "below the last weights" in cli("train", *tiny(photos), *flags).err


@pytest.mark.slow
def test_signals_at_random_moments_with_stderr_open_and_closed(cli, photos):
    flags, chance = ["--epochs", "40", "--log-every", "1"], random.Random(0)
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    commands = [
        [*HEADRACE, "train", *eventful(photos, run), *flags, "--resume"] for run in ("whole", "run")
    ]
    subprocess.run(commands[0], env=environment, check=True, capture_output=True)
    step = 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        for is_closed in (False, True):
            process = subprocess.Popen(
                commands[1], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
            goal = step + chance.randint(1, 6)
            wait_until(lambda goal=goal: has_reached("run", goal), process)
            if is_closed:
                process.stdout.close()
                process.stderr.close()
            time.sleep(chance.random() / 20)
            process.send_signal(number)
            assert process.wait(60) == 128 + number
            step = read("run")["step"]
            assert step >= goal
    subprocess.run(commands[1], env=environment, check=True, capture_output=True)
    assert_same_run("run", "whole")
