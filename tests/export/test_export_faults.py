"""An export that runs out of space, or is killed."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from datasets_for_tests import TESTS, write
from runs_for_tests import HEADRACE, launch, tiny, wait_until

import headrace
from headrace import HeadraceError
from headrace.export.runtimes import CANDIDATES, Candidate
from headrace.export.scratch import scratch_folder

pytest.importorskip("onnxscript", reason="needs the export extra")

SAVED = TESTS / "saved" / "export_v1"


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))


def leftovers():
    return set(Path("temporary").glob("headrace*"))


def optimize(inputs=4, outputs=3, rows=8, candidates="eager"):
    model, data = torch.nn.Linear(inputs, outputs), [torch.rand(rows, inputs)]
    return headrace.optimize_model(model, data, candidates=candidates, measure_time=0.01, threads=1)


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({"inputs": 1000, "outputs": 1000}, id="the model"),
        pytest.param({"inputs": 20_000, "rows": 64}, id="the samples"),
        pytest.param({"outputs": 20_000, "rows": 64}, id="the answers", marks=pytest.mark.slow),
    ],
)
def test_a_file_that_is_too_large_is_named_as_the_cause(shape):
    with pytest.raises(HeadraceError, match=r"File too large.*TMPDIR.*ulimit -f"):  # noqa: SIM117
        with file_size_limit(1 << 20):
            optimize(**shape)
    assert not leftovers()


@pytest.mark.slow
def test_a_full_disk_is_not_blamed_on_the_candidate_that_meets_it(monkeypatch):
    write(Path("full.py"), "def build(context): raise RuntimeError('ld: No space left on device')")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setitem(CANDIDATES, "eager", Candidate("eager", "full", ()))
    with pytest.raises(HeadraceError, match=r"No space left on device.*TMPDIR"):
        optimize()
    assert not leftovers()


@pytest.mark.slow
def test_a_signal_leaves_nothing_and_the_next_export_clears_up_after_a_kill_only(cli, photos):
    cli("train", *tiny(photos))

    def export_until(number):
        before = leftovers()
        process = launch([*HEADRACE, "export", "--checkpoint", "run", "--output", "out"])
        wait_until(lambda: len(leftovers() - before) == 3, process)
        process.send_signal(number)
        assert "Traceback" not in str(process.communicate())
        return process.returncode

    alive = optimize()
    needed = leftovers()
    assert export_until(signal.SIGKILL) == -signal.SIGKILL and len(leftovers() - needed) == 3
    assert export_until(signal.SIGTERM) == 143 and leftovers() == needed
    alive.save("saved")
    assert not Path("out").exists()


@pytest.mark.parametrize(("module", "name"), [(os, "mkdir"), (fcntl, "flock")])
def test_a_signal_while_a_scratch_folder_is_made_leaves_nothing(monkeypatch, module, name):
    call = getattr(module, name)

    def call_and_exit(*arguments):
        call(*arguments)
        assert len(leftovers()) == 1
        raise SystemExit(143)

    monkeypatch.setattr(module, name, call_and_exit)
    with pytest.raises(SystemExit), scratch_folder():
        pass
    assert not leftovers()


def test_two_saves_to_one_folder_take_turns(monkeypatch):
    model, copy = headrace.load_optimized(SAVED), shutil.copyfile
    other = threading.Thread(target=model.save, args=["out"])

    def copy_while_another_starts(source, target):
        if not other.ident:
            other.start()
            other.join(0.5)
        copy(source, target)

    monkeypatch.setattr(shutil, "copyfile", copy_while_another_starts)
    model.save("out")
    other.join()
    assert sorted(os.listdir("out")) == sorted(os.listdir(SAVED))
