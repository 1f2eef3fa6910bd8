import contextlib
import io
import json
import os
import signal
from dataclasses import dataclass

import hypothesis
import pytest
from datasets_for_tests import write_blurred, write_folder, write_measurements
from PIL import Image
from runs_for_tests import quick

import headrace
from headrace.cli import main

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["HEADRACE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def hearing_hang_ups():
    """A run rightly ignores SIGHUP under nohup, which is how the tests may have been started."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Class folders with 48 training and 21 validation images. Do not change them."""
    return write_folder(tmp_path_factory.mktemp("photos"), train=48, validation=21)


@pytest.fixture(scope="session")
def measured(tmp_path_factory):
    """A table of numbers for 72 training and 24 validation images. Do not change it."""
    return write_measurements(tmp_path_factory.mktemp("measured"))


@pytest.fixture(scope="session")
def blurred(tmp_path_factory):
    """Class folders with 96 training and 120 validation images, some too faint to be sure of."""
    return write_blurred(tmp_path_factory.mktemp("blurred"), train=96, validation=120)


@pytest.fixture(scope="session")
def calibrated(blurred, tmp_path_factory):
    """A run on `blurred`. Do not change it."""
    settings = {"optimizer": "adam", "lr": 0.01, "epochs": 4, "label_smoothing": 0.3}
    return headrace.fit(**quick(blurred, tmp_path_factory.mktemp("calibrated"), **settings))


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    """Of a colour that no class has."""
    file = tmp_path_factory.mktemp("foreign") / "yellow.png"
    Image.new("RGB", (18, 18), "yellow").save(file)
    return file


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_command(*arguments, status=0):
    """Run `headrace ...` in this process, and check its exit status."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            found = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            found = stop.code
    assert found == status, err.getvalue()
    return Outcome(found, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def cli():
    return run_command
