import re
import runpy
import subprocess
import sys

import pytest
from datasets_for_tests import MANY, ROOT, write

from headrace import HeadraceError, load_config
from headrace.config import launch
from headrace.config.aliases import ALIASES
from headrace.config.recipes import shipped_recipes, to_yaml
from headrace.config.settings import FIELDS

BATCHES = {
    "cifar10": 128,
    "cifar10_fast": 2000,
    "efficientnet_b0_g16_gn_pod16": 20 * 5 * 8,
    "efficientnet_b4_g16_gn_pod16": 4 * 64 * 8,
    "finetune": 16,
    "probe": 16,
    "distill": 16,
    "mobilenet_v3_large_pod16": 32 * 8 * 4,
    "mobilenet_v3_small_pod4": 32 * 8 * 4,
    "quickstart": 32,
    "resnet50_fast": 2048,
    "resnet50_gpu": 1024,
    "resnet50_pod16": 16416,
    "resnet50_pod4": 18 * 228 * 4,
    "resnet50_pod64": 18 * 14 * 64,
    "vit_b16_cifar10": 17 * 128 * 4,
    "vit_b16_imagenet1k": 17 * 30 * 4,
    "vit_b16_pretrain": 8 * 128 * 4,
    "vit_b16_pretrain_lamb": 8 * 2048 * 4,
}


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_recipe_has_its_stated_batch_and_survives_being_saved(cli, name, tmp_path):
    report = cli("train", "--config", name.replace("_", "-"), "--dry-run", "--json").json
    assert report["global_batch_size"] == BATCHES[name]
    assert report["settings"]["exif_rotation"] == (report["settings"]["data"] != "imagenet")
    assert load_config(
        write(tmp_path / "saved.yaml", to_yaml(load_config(name).as_dict()))
    ) == load_config(name)
    assert re.search(f"(?m)^{name} +\\w.{{20,}}$", cli("recipes").out)


def test_help_and_dry_run_never_import_torch():
    for arguments in (["--help"], ["--help-all"], ["--config", "resnet50_pod16", "--dry-run"]):
        command = [sys.executable, "-X", "importtime", ROOT / "train.py", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert (
            not re.search(r"\| +(torch|timm|matplotlib)\n", done.stderr) and "yaml" in done.stderr
        )
    assert "global batch 16,416" in done.stdout and "box-aware" in done.stdout


def test_a_file_of_many_recipes_with_merges_and_aliases(tmp_path, cli):
    file = write(tmp_path / "configs.yml", MANY)
    c = load_config("my_recipe", file)
    assert (c.epochs, c.lr, c.micro_batch_size, c.weight_decay) == (7, 0.5, 4, 1e-4)
    assert (c.precision, c.validation_mode, c.eight_bit_io) == ("16.32", "none", False)
    assert (c.recompute_mode, c.normalization_location, c.exif_rotation) == (
        "manual",
        "device",
        False,
    )
    flags = ["--epoch", 3, "--eight_bit_io", "--no-horizontal-flip", "--lr=0.01", "--mean", "0,0,1"]
    found = cli("train", "--config-file", file, "--config", "shared", *flags, "--dry-run", "--json")
    wanted = {
        "epochs": 3,
        "eight_bit_io": True,
        "horizontal_flip": False,
        "lr": 0.01,
        "mean": [0, 0, 1],
    }
    assert wanted.items() <= found.json["settings"].items()
    with pytest.raises(HeadraceError, match="Did you mean 'my_recipe'"):
        load_config("my_recip", file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_as_people_save_it(tmp_path, encoding):
    text = "---\r\n# café\r\n\r\nBase: quickstart\r\nLR:\t3E-4 \r\n"
    text += "Micro-Batch-Size: '8'\r\nOptimizer: SGD"
    found = load_config(write(tmp_path / "mine.yaml", text.encode(encoding)))
    assert found == load_config("quickstart", lr=0.0003, micro_batch_size=8, optimizer="sgd")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nepohcs: 3", "line 2.*Did you mean 'epochs'"),
        ("lr: 1\nlr: 2", "line 2.*lr is given twice"),
        ("lr: 1\nlearning_rate: 2", "lr is given twice"),
        ("lr: 0,1", "lr must be a number"),
        ("lr: .nan", "lr must be a number"),
        ("lr:", "lr has no value"),
        ("epochs: 1.5", "whole number"),
        ("epochs: [1, 2]", "one value"),
        ("momentum: 9", "below 1"),
        ("optimizer: adamW2", "Did you mean 'adamw'"),
        ("wandb: maybe", "true or false"),
        ("lr: 1\n  epochs: 2", "line 2.*not valid YAML"),
        ("lr: 1\ndata:\n  path: x", "check the indentation"),
        ("a: &a\n  <<: *a", "anchor"),
        ("- lr", "name: value"),
        ("base: mine.yaml", "its own base"),
        ("format_version: 3", "Upgrade"),
        ("lr: !!python/object/apply:os.getpid []", "one value"),
    ],
)
def test_a_bad_recipe_file_gets_its_line_and_its_cause(tmp_path, text, message):
    with pytest.raises(HeadraceError, match=message):
        load_config(write(tmp_path / "mine.yaml", text))


@pytest.mark.parametrize(
    "settings",
    [
        {"data": "generated", "data_path": "x"},
        {"pretrained": True, "weights": "x"},
        {"pretrained": True, "norm_type": "group"},
        {"efficientnet_group_dim": 16, "model": "resnet50"},
        {"cutmix_lambda_low": 0.9, "cutmix_lambda_high": 0.5},
        {"mixup_alpha": 0.2, "micro_batch_size": 1},
        {"lr_epoch_decay": [3], "lr_schedule": "cosine"},
        {"initial_loss_scaling": 8, "loss_scaling": 4},
        {"half_res_training": True, "fine_tune_epoch": 0},
        {"use_bbox_info": True, "train_crop": "center"},
        {"recompute_mode": "manual", "recompute_checkpoints": []},
        {"available_memory_proportion": [0.1, 0.2], "pipeline_splits": []},
    ],
)
def test_a_contradiction_names_both_settings(settings):
    with pytest.raises(HeadraceError) as raised:
        load_config(**settings)
    assert all(name in str(raised.value) for name in settings)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("[a, b/1]", ("a", "b/1")),
        ("a b", ("a", "b")),
        (["b/[12]"], ("b/[12]",)),
        ("b{1,2},c", ("b{1,2}", "c")),
    ],
)
def test_a_list_as_one_word(given, expected):
    assert load_config(recompute_checkpoints=given).recompute_checkpoints == expected


def test_a_flag_displaces_what_the_recipe_said_instead():
    c = load_config("vit_b16_cifar10", epochs=1, warmup_epochs=0, weights="x", model="resnet18")
    assert (c.training_steps, c.warmup_steps, c.pretrained, c.pipeline_splits) == (
        None,
        None,
        False,
        (),
    )
    assert load_config("quickstart", data_path="x").data == "auto"
    assert load_config("finetune", weights="w.pt").frozen_batchnorm
    assert not load_config("finetune", pretrained=False).frozen_batchnorm
    assert [load_config("cifar10", model=m).small_stem for m in ("resnet34", "vit")] == [
        True,
        False,
    ]
    same = load_config("efficientnet_b0_g16_gn_pod16", model="efficientnet_b0")
    larger = load_config("efficientnet_b0_g16_gn_pod16", model="efficientnet-b2")
    assert (
        same.pipeline_splits and not larger.pipeline_splits and larger.efficientnet_group_dim == 16
    )
    assert load_config(efficientnet_group_dim=16).model == "efficientnet-b0"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["train", "--config", "quickstrat"], 1, "Did you mean 'quickstart'"),
        (["train", "--micro-bach-size", "3"], 2, "Did you mean '--micro-batch-size'"),
        (["trian"], 2, "Did you mean 'train'"),
        (["train", "--config", "resnet50_pod16"], 1, "--data-path PATH.*--data generated"),
        (["train", "--data", "generated", "--model", "resnet5o"], 1, "Did you mean 'resnet5"),
        (["train", "--data-path", "nowhere"], 1, "nowhere does not exist"),
        (["train", "--data-path", "."], 1, "holds no image dataset"),
        (["validate"], 1, "--checkpoint PATH"),
        (["validate", "--checkpoint", "."], 1, "holds no checkpoint"),
    ],
)
def test_a_mistake_gets_a_sentence_and_leaves_nothing(cli, arguments, status, message, tmp_path):
    outcome = cli(*arguments, "--json", status=status)
    assert re.search(f"error: .*{message}", outcome.err) and not outcome.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            "RANK=3 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 "
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4",
            ("torchrun", 3, 8, 1, 2),
        ),
        ("HOROVOD_RANK=1 HOROVOD_SIZE=2", ("horovodrun", 1, 2, 0, 1)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", ("mpirun", 1, 2, 0, 1)),
        (
            "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2)",
            ("slurm", 5, 8, 1, 4),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (None, 0, 1, 0, 1)),
    ],
)
def test_launchers_are_detected(variables, expected):
    environment = dict(pair.split("=") for pair in variables.split())
    assert launch.detect_launch(environment) == launch.Launch(*expected)


def test_default_workers_respect_affinity_quota_and_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(32)), raising=False)
    assert launch.cores_per_process(tmp_path) == 32
    for name, value in {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert launch.cores_per_process(tmp_path) == 8
    write(tmp_path / "cpu.max", "1150000 100000\n")
    assert launch.cores_per_process(tmp_path) == 3
    write(tmp_path / "cpu/cpu.cfs_quota_us", "800000\n")
    write(tmp_path / "cpu/cpu.cfs_period_us", "100000\n")
    assert launch.cores_per_process(tmp_path) == 2


def test_the_docs_list_every_setting_and_alias():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in (*FIELDS, *ALIASES) if f"`{name}`".lower() not in page.lower()] == []
    current = runpy.run_path(str(ROOT / "run_scripts/settings_page.py"))["current_page"]()
    assert page == current, "Run python run_scripts/settings_page.py"


def test_another_schedule_displaces_the_step_decays(tmp_path):
    (tmp_path / "a.yaml").write_text("lr_schedule: step\nlr_epoch_decay: [3, 6]")
    assert load_config("a.yaml", lr_schedule="cosine").lr_epoch_decay == ()


def test_a_dry_run_knows_what_no_ipu_can_do(cli):
    flags = "train", "--config", "resnet50_pod16", "--dry-run", "--precision", "bfloat16"
    assert "no bfloat16" in cli(*flags, "--device", "ipu", status=1).err
    assert "global batch" in cli(*flags).out
