"""--help is short, --help-all is complete, and a flag works whichever of them shows it."""

import re

import pytest

from headrace.config.aliases import ALIASES
from headrace.config.sections.data import DataSpec
from headrace.config.settings import FIELDS, flag, names_in

MOST_LINES = {
    "train": 75,
    "validate": 45,
    "predict": 45,
    "embed": 45,
    "export": 55,
    "bench": 35,
    "check": 45,
    "pack": 50,
}


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def flags_in(text):
    return re.findall(r"(?m)^  (--[\w-]+)", text)


@pytest.mark.parametrize("command", MOST_LINES)
def test_help_is_short_and_points_to_the_rest(cli, command):
    short, full = cli(command, "--help").out, cli(command, "--help-all").out
    assert len(short.splitlines()) <= MOST_LINES[command]
    assert f"headrace {command} --help-all" in " ".join(short.split())
    assert set(flags_in(short)) < set(flags_in(full))
    assert cli(command, "-h").out == short


def test_both_forms_open_with_what_most_runs_need(cli):
    short, full = (flags_in(cli("train", form).out) for form in ("--help", "--help-all"))
    assert {"--config", "--data-path", "--model", "--epochs", "--lr", "--run-dir"} <= set(short)
    assert ("--task" in short) == ("task" in FIELDS)
    assert len(short) <= 28 and full[: len(short)] == short


@pytest.mark.parametrize("command", MOST_LINES)
def test_help_all_lists_every_setting_once(cli, command):
    listed = flags_in(cli(command, "--help-all").out)
    names = FIELDS if command in ("train", "bench") else set(names_in(DataSpec)) - {"data_path"}
    assert [name for name in names if listed.count(flag(name)) != 1] == []


@pytest.mark.parametrize(
    "shown",
    [
        "--labels FILE",
        "--class-depth LEVEL",
        "--group-column COLUMN",
        "--image-size PIXELS",
        "--run-dir DIR",
        "--drop-path PROB",
        "--norm-type {batch,group,none}",
    ],
)
def test_a_metavar_says_what_the_value_is(cli, shown):
    assert f"  {shown}" in cli("train", "--help-all").out


def test_flags_that_the_short_help_leaves_out_still_work(cli):
    flags = ["--drop-path", "0.2", "--no-horizontal-flip", "--smoothing=0.1", "--mean", 0, 0, 0]
    found = cli("train", *flags, "--dry-run", "--json").json["settings"]
    wanted = {"drop_path": 0.2, "horizontal_flip": False, "label_smoothing": 0.1, "mean": [0, 0, 0]}
    assert wanted.items() <= found.items()
    assert not set(flags) & set(flags_in(cli("train", "--help").out))


def test_every_setting_and_alias_is_a_flag(cli):
    words = [f"{flag(name)}=1" for name in (*FIELDS, *ALIASES)]
    assert "no flag --last." in cli("train", *words, "--last", status=2).err


def test_a_prefix_of_help_is_taken_for_a_slip(cli):
    assert "Did you mean '--help'?" in cli("train", "--hel", status=2).err
