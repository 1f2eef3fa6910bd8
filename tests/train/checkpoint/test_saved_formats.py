"""Files that a release wrote must go on opening. Add examples to saved/; never regenerate one."""

import json
import shutil

import pytest
import torch
from datasets_for_tests import CLASSES, TESTS
from runs_for_tests import metrics_of, read

import headrace

SAVED = TESTS / "saved"


@pytest.fixture(autouse=True)
def copies():
    for name in ("packed_v1", "run_v1"):
        shutil.copytree(SAVED / name, name)


@pytest.mark.parametrize("name", ["packed_v1", "packed_tfrecord_v1"])
def test_packed_data_v1(cli, name):
    report = cli("check", SAVED / name, "--json").json
    counts = [report["splits"][split]["label_counts"] for split in ("train", "validation")]
    assert report["classes"] == list(CLASSES) and counts == [[4, 3, 1], [1, 1, 1]]
    assert headrace.open_dataset(SAVED / name).boxes(1).tolist() == [[0.5, 0.25, 0.75, 1]]


def test_settings_v1():
    config = headrace.load_config("run_v1/config.yaml")
    assert read("run_v1")["settings"].items() <= config.as_dict().items()


def scores_agree(found, released):
    """On every key that the release wrote. Later ones may add keys."""
    return {key: found[key] for key in released} == pytest.approx(released, abs=1e-4)


def test_checkpoint_v1_scores_as_it_did(cli):
    found = cli("validate", "--checkpoint", "run_v1", "--json").json
    assert scores_agree(found, read("run_v1", "best")["validation"])


def test_a_run_stopped_under_v1_ends_as_it_would_have(cli):
    cli("train", "--run-dir", "run_v1", "--resume")
    lines = (SAVED / "run_v1_finished.jsonl").read_text().splitlines()
    expected, found = [json.loads(line) for line in lines], metrics_of("run_v1")
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in expected], abs=1e-4)
    assert scores_agree(found[-1]["validation"], expected[-1]["validation"])


def test_a_newer_checkpoint_asks_for_an_upgrade(cli):
    torch.save({**read("run_v1"), "format_version": 99}, "run_v1/checkpoints/last.pt")
    assert "Upgrade" in cli("train", "--run-dir", "run_v1", "--resume", status=1).err
