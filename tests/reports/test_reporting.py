"""The report, and the loggers with their real packages."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from datasets_for_tests import write_folder
from runs_for_tests import metrics_of, read, signal_at, tiny

from headrace.train.callbacks import loggers


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_self_contained_and_escapes_names(cli, tmp_path):
    name = "<script>alert($x)&"
    write_folder(tmp_path / "set", train=24, validation=12)
    for split in ("train", "validation"):
        Path(f"set/{split}/bee").rename(f"set/{split}/{name}")
    score = cli("train", *tiny("set"), "--lr", 0, "--json").json["validation"]
    page = Page(Path("run/report.html").read_text())
    assert "script" not in page.tags and name in page.texts and page.tags.count("svg") == 7
    assert all(link.startswith(("#", "data:")) for link in page.links)
    mistakes = Path("run/report.html").read_text().split("Worst mistakes")[1].split("</section>")[0]
    assert Page(mistakes).tags.count("img") == 12 - score["top1_correct"] > 0
    counts = [re.fullmatch(r"(\d+) of (\d+)", text) for text in page.texts]
    totals = [sum(int(match[i]) for match in counts if match) for i in (1, 2)]
    assert totals == [score["top1_correct"], 12]


def stop_and_resume(cli, monkeypatch, *flags):
    with monkeypatch.context() as patch:
        signal_at(patch, 7)
        first = cli("train", *flags, "--log-every", 2, status=143)
    assert (
        "goes on without" not in first.err + cli("train", *flags, "--log-every", 2, "--resume").err
    )


def test_tensorboard_has_each_step_once_across_a_resume(cli, photos, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    stop_and_resume(cli, monkeypatch, *tiny(photos), "--tensorboard")
    found = events.EventAccumulator("run/tensorboard").Reload()
    expected = [(line["step"], pytest.approx(line["loss"])) for line in metrics_of("run")]
    assert [(event.step, event.value) for event in found.Scalars("loss")] == expected
    assert [event.step for event in found.Scalars("validation/top1")] == [6, 12]


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    return wandb


def test_wandb_keeps_one_run_across_a_resume(cli, photos, monkeypatch, wandb):
    try:
        stop_and_resume(cli, monkeypatch, *tiny(photos), "--wandb")
    finally:
        wandb.teardown()
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{read('run')['training']['run_id']}"}
    written = b"".join(file.read_bytes() for file in files)
    assert all(repr(line["loss"]).encode() in written for line in metrics_of("run"))


def test_a_wandb_run_that_the_caller_opened_stays_the_callers(cli, photos, wandb):
    try:
        own = wandb.init(config={"model": "mine"})
        own.log({"before": 1}, step=100)
        cli("train", *tiny(photos), "--wandb")
        assert wandb.run is own and (own.config["model"], own.config["epochs"]) == ("mine", 2)
        own.finish()
    finally:
        wandb.teardown()
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert all(repr(line["loss"]).encode() in file.read_bytes() for line in metrics_of("run"))


@pytest.mark.parametrize("method", ["__init__", "write", "close"])
def test_a_loggers_failure_never_ends_a_run(cli, photos, monkeypatch, method):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(loggers.TensorBoard, method, lambda *_: 1 / 0)
    outcome = cli("train", *tiny(photos), "--tensorboard", "--json")
    assert outcome.json["steps"] == 12 and outcome.err.count("goes on without tensorboard") == 1
