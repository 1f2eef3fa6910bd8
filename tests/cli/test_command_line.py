"""Flags as people type them, and commands whose surroundings fail."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from datasets_for_tests import ROOT, write

from headrace import HeadraceError, load_config
from headrace.cli import recipes
from headrace.config.launch import Launch, detect_launch


def settings_of(cli, flags):
    return cli("train", *flags.split(), "--dry-run", "--json").json["settings"]


def test_timms_spellings(cli):
    flags = "--opt adamw --sched multistep --decay-milestones 3 6 --wd 0.05 --crop-pct 0.95 "
    found = settings_of(cli, flags + "--amp --img-size 160 --output here")
    wanted = {
        "optimizer": "adamw",
        "lr_schedule": "step",
        "lr_epoch_decay": [3, 6],
        "weight_decay": 0.05,
        "crop_ratio": 0.95,
        "precision": "16.32",
        "image_size": 160,
        "run_dir": "here",
    }
    assert wanted.items() <= found.items()
    assert settings_of(cli, "--amp-dtype bfloat16 --amp")["precision"] == "bfloat16"
    assert "given twice" in cli("train", "--amp", "--precision", "32.32", status=1).err
    assert "no flag --output" in cli("bench", "--output", "x", status=2).err


@pytest.mark.parametrize(
    "name",
    [
        "ema",
        "min-lr",
        "warmup-lr",
        "lr-k-decay",
        "max-image-size",
        "drop-block",
        "name",
        "ratio",
        "lr-base",
    ],
)
def test_a_name_that_only_looks_like_a_setting_gets_no_guess(cli, name):
    assert "Did you mean" not in cli("train", f"--{name}", "1", status=2).err
    with pytest.raises(HeadraceError) as raised:
        load_config(**{name: 1})
    assert "Did you mean" not in str(raised.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("modle", "model"),
        ("optimiser", "optimizer"),
        ("datapath", "data-path"),
        ("warmup-step", "warmup-steps"),
        ("grad-checkpointing", "recompute-mode"),
    ],
)
def test_a_slip_or_another_trainers_flag_gets_ours(cli, typed, meant):
    assert f"'--{meant}'" in cli("train", f"--{typed}", "1", status=2).err


def test_nested_merges_are_each_read_once(tmp_path):
    lines = ["r0: &r0 {lr: 0.5}"]
    lines += [f"r{i}: &r{i} {{<<: [{', '.join([f'*r{i - 1}'] * 9)}]}}" for i in range(1, 30)]
    assert load_config("r29", write(tmp_path / "many.yaml", "\n".join(lines))).lr == 0.5


@pytest.mark.parametrize("last", ["description: *l29", "? *l29\n  : 1"])
def test_a_list_that_repeats_itself_is_never_spelt_out(tmp_path, last):
    lines = ["other:", "  l0: &l0 [x]"]
    lines += [f"  l{i}: &l{i} [*l{i - 1}, *l{i - 1}]" for i in range(1, 30)]
    file = write(tmp_path / "many.yaml", "\n".join([*lines, "mine:", f"  {last}"]))
    with pytest.raises(HeadraceError, match="not a list"):
        load_config("mine", file)


def test_a_huge_recipe_is_refused_unread(tmp_path):
    with open("huge.yaml", "wb") as file:
        file.truncate(3 << 30)
    done = shell("ulimit -v 2000000; headrace train --config huge.yaml")
    assert done.returncode == 1 and "huge.yaml is over 1 MB" in done.stderr


def test_a_table_takes_the_memory_of_its_size_and_a_huge_one_is_refused_unread(photos):
    rows = (f"{file.relative_to(photos)},{file.parent.name}" for file in photos.glob("train/*/*"))
    write(Path("set/labels.csv"), "\n".join(("file,label", *rows)))
    Path("set/train").symlink_to(photos / "train")
    check = "ulimit -d 1500000; headrace check set/labels.csv"
    done = shell(check)
    assert done.returncode == 0, done.stderr
    os.truncate("set/labels.csv", 3 << 30)
    done = shell(check)
    assert done.returncode == 1 and "labels.csv is over 2,000 MB" in done.stdout + done.stderr


def test_a_no_break_space_is_kept_in_a_path_and_shown_in_an_error(cli, tmp_path):
    file = write(tmp_path / "mine.yaml", "data_path:\xa0my\xa0photos\xa0# mine\nlr:\xa00.5")
    assert (load_config(file).data_path, load_config(file).lr) == ("my\xa0photos", 0.5)
    assert "my\\xa0photos" in cli("train", "--config", file, status=1).err


def test_escape_codes_never_reach_the_terminal(cli, tmp_path):
    file = write(tmp_path / "mine.yaml", 'description: "\\e[2Jgone\\r"')
    assert "\\x1b[2Jgone\\r" in cli("recipes", "--config-file", file).out
    assert "\\x1b]0;x" in cli("train", "--config", "\x1b]0;x", status=1).err


def test_a_warning_prints_once(cli, monkeypatch):
    def run(arguments):
        for name in ("a", "a", "\x1bb"):
            logging.getLogger("headrace.datasets").warning(f"{name} is odd.")

    monkeypatch.setattr(recipes, "run", run)
    assert cli("recipes").err == "warning: a is odd.\nwarning: \\x1bb is odd.\n"


def test_running_out_of_memory_is_known_by_type(cli, monkeypatch):
    import torch

    def fail(error):
        raise error

    for attempt in (lambda _: torch.empty(1 << 60), lambda _: fail(torch.cuda.OutOfMemoryError())):
        monkeypatch.setattr(recipes, "run", attempt)
        assert "Halve --micro-batch-size" in cli("recipes", status=1).err
    monkeypatch.setattr(recipes, "run", lambda _: fail(RuntimeError("no class 'out of memory'")))
    with pytest.raises(RuntimeError):
        cli("recipes")


def shell(line, program="-m headrace", **options):
    command = ["bash", "-c", f'headrace() {{ "{sys.executable}" {program} "$@"; }}; {line}']
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command, text=True, env=environment, **options)


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", "--json >/dev/full"])
def test_a_result_that_cannot_be_written_is_a_failure(redirection):
    done = shell(f"headrace recipes {redirection}")
    assert done.returncode == 1
    assert done.stderr.startswith("error: Cannot write the result") and done.stderr.count("\n") == 1


TALKATIVE = """
import logging, pathlib, sys, tqdm
from headrace.cli import main, recipes

def run(arguments):
    for _ in tqdm.trange(3, mininterval=0):
        logging.getLogger("headrace").info("Stopping.")
        print("A callback's line.", flush=True)
    pathlib.Path("saved").touch()
    raise SystemExit(130)

recipes.run = run
sys.exit(main())
"""


@pytest.mark.parametrize("redirection", ["2>&1", "&>/dev/full", ">&- 2>&-"])
def test_work_goes_on_when_nothing_can_be_printed(tmp_path, redirection):
    write(tmp_path / "talkative.py", TALKATIVE)
    reader, writer = os.pipe()
    os.close(reader)  # as Ctrl-C does to tee
    done = shell(f"headrace recipes {redirection}", "talkative.py", stdout=writer)
    os.close(writer)
    assert (done.returncode, Path("saved").exists()) == (130, True)


@pytest.mark.parametrize(
    "line",
    [
        "train --config-file ~x",
        "train --config ~x/a.yaml",
        "train --data-path ~x",
        "train --data generated --weights ~x",
        "recipes --config-file ~x",
        "check ~x",
        "validate --checkpoint ~x",
        "export --checkpoint ~x --output ~x/out",
    ],
)
def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, line):
    if line.startswith("export"):
        pytest.importorskip("onnxscript")
    assert "~x" in cli(*line.split(), status=1).err


def test_mpichs_ranks_are_found_inside_a_slurm_step():
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}
    pmi = {"PMI_RANK": "3", "PMI_SIZE": "4"}
    hydra = {"MPI_LOCALRANKID": "3", "MPI_LOCALNRANKS": "4"}
    assert detect_launch({**slurm, **pmi, **hydra}) == Launch("mpiexec", 3, 4, 3, 4)
    by_srun = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1", **pmi}
    assert detect_launch(by_srun) == Launch("slurm", 3, 4, 1, 1)


def test_vit_pretraining_updates_as_the_published_summed_gradients_do():
    import torch

    config = load_config("vit_b16_pretrain")
    gradients = 1e-6 * torch.randn(5, 8, generator=torch.Generator().manual_seed(0)).double()

    def trained(scale, **settings):
        weight = torch.linspace(-0.1, 0.1, 8).double().requires_grad_()
        optimizer = torch.optim.Adam([weight], **settings)
        for gradient in gradients:
            weight.grad = scale * gradient
            optimizer.step()
        return weight

    ours = trained(1, weight_decay=config.weight_decay, eps=config.optimizer_eps)
    assert torch.allclose(ours, trained(512, weight_decay=0.004, eps=1e-8), rtol=0, atol=1e-12)
    lamb = load_config("vit_b16_pretrain_lamb")
    assert (lamb.weight_decay, lamb.optimizer_eps * lamb.micro_batches) == (0.01, 1e-6)
