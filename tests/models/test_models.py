"""Building models, naming places in them, and starting from existing weights."""

import csv
import io
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import small_models
import timm
import torch
from datasets_for_tests import SHARED, encode, needs_shared, picture, write, write_folder
from PIL import Image
from runs_for_tests import read, tiny
from torch import nn

from headrace import HeadraceError, get_preprocessing_pipeline, load_config
from headrace.models import factory, weights
from headrace.models.module_paths import find_modules
from headrace.models.recompute import kept_modules, recomputing


def build(name, classes=10, **settings):
    return factory.create_model(load_config(model=name, **settings), classes)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "settings", "millions"),
    [
        ("resnext50", {}, 25.0),
        ("mobilenet", {}, 3.5),
        ("mobilenet-v3-small", {}, 2.5),
        ("efficientnet-b0", {}, 5.3),
        ("efficientnet_b3", {}, 12.2),
        ("efficientnet-b0", {"efficientnet_group_dim": 16, "efficientnet_expand_ratio": 4}, 5.9),
    ],
)
def test_models_have_their_published_sizes(name, settings, millions):
    assert size(build(name, 1000, **settings)) / 1e6 == pytest.approx(millions, abs=0.05)


def test_our_plain_efficientnet_is_timms():
    theirs, ours = (
        timm.create_model("efficientnet_b1").eval(),
        build("efficientnet-b1", 1000).eval(),
    )
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(1, 3, 40, 40)
    assert torch.equal(ours(images), theirs(images))


def test_a_group_norm_keeps_the_activation_that_timm_folded_in():
    model = build("mobilenet", norm_type="group", norm_num_groups=16, norm_eps=0.01)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    assert {m.num_channels: m.num_groups for m in model.modules() if isinstance(m, nn.GroupNorm)}[
        24
    ] == 12
    x = 9 * torch.randn(2, 32, 5, 5)
    torch.testing.assert_close(model.bn1(x), nn.functional.group_norm(x, 16, eps=0.01).clamp(0, 6))
    assert torch.equal(build("mobilenet", norm_type="none").bn1(x.clone()), x.clamp(0, 6))
    assert build("resnet18", batchnorm_momentum=0.3).layer4[1].bn2.momentum == 0.3


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (
            "resnet50",
            {
                "add": "layer1.0",
                "add/3": "layer2.0",
                "add_13": "layer4.0",
                "layer4/0/downsample_0": "layer4.0.downsample.0",
                "avgpool": "global_pool",
            },
        ),
        (
            "mobilenet-v3-large",
            {
                "mb_block/2/seq/0": "blocks.1.1",
                "mb_block/7": "blocks.3.1",
                "mb_block/11/seq/0": "blocks.4.1",
            },
        ),
        ("efficientnet-b0", {"blocks/3/0/conv_pw": "blocks.3.0.conv_pw", "add_1": "blocks.2.1"}),
    ],
)
def test_graphcores_names_for_places(model, names):
    built = build(model)
    assert {name: find_modules(built, name, "x") for name in names} == {
        k: [v] for k, v in names.items()
    }
    with pytest.raises(HeadraceError, match="pipeline_splits names 'block/3/0x'"):
        find_modules(built, "block/3/0x", "pipeline_splits")


@pytest.mark.parametrize("name", ["resnet18", "test_vit", "test_efficientnet"])
def test_recomputation_stores_less_and_changes_nothing(name):
    def step(mode):
        model, stored = build(name, image_size=64, drop_path=0.3), []
        torch.manual_seed(0)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: stored.append(t.numel()) or t, lambda t: t
        )
        with recomputing(model, kept_modules(model, mode, ())):
            with hooks:
                loss = model(torch.randn(4, 3, 64, 64)).square().sum()
            loss.backward()
        return sum(stored), [p.grad for p in model.parameters()], model.state_dict()

    plain, recomputed = step("none"), step("auto")
    assert recomputed[0] < 0.7 * plain[0]
    torch.testing.assert_close(recomputed[1:], plain[1:])


def test_a_users_module_in_the_current_folder(tmp_path, monkeypatch, cli, photos):
    monkeypatch.setattr("sys.path", list(sys.path))
    source = (
        "from torch import nn\ndef make(n): return nn.Sequential(nn.Flatten(), nn.Linear(768, n))\n"
    )
    write(tmp_path / "my_own_net.py", source + "def fixed(): return make(7)\n")
    assert build("my_own_net:make", 4)[1].out_features == 4
    for name, message in (
        ("my_own_net:mak", "Did you mean 'make'"),
        ("gone:make", "Cannot import"),
        ("my_own_net:fixed", "honour num_classes"),
    ):
        assert message in cli("train", *tiny(photos), "--model", name, status=1).err


def test_our_checkpoint_starts_a_run_on_other_classes(cli, photos):
    cli("train", *tiny(photos, "first"), "--norm-type", "group", "--mean", 0.1, 0.2, 0.3)
    shutil.copytree(photos, "other")
    for split in ("train", "validation"):
        Path(f"other/{split}/cat").rename(f"other/{split}/dog")
    for data, run in ((photos, "same"), ("other", "new")):
        cli(
            "train",
            "--data-path",
            data,
            "--weights",
            "first",
            "--lr",
            0,
            "--epochs",
            1,
            "--run-dir",
            run,
        )
    first, same, new = read("first", "best"), read("same"), read("new")
    assert new["preprocessing"] == first["preprocessing"] and new["classes"][2] == "dog"
    torch.testing.assert_close(same["model"], first["model"])
    changed = {
        key for key, value in new["model"].items() if not torch.equal(value, first["model"][key])
    }
    assert changed == {"head.weight", "head.bias"}
    error = cli("train", *tiny(photos), "--weights", "first", "--model", "resnet10t", status=1).err
    assert "do not fit resnet10t" in error and "--model" in error


@pytest.mark.parametrize("file", ["w.safetensors", "w.pth"])
def test_a_local_file_brings_its_models_preprocessing(file):
    state = timm.create_model("test_vit").state_dict()
    wrapped = {"state_dict": {f"module.{key}": value for key, value in state.items()}}
    safetensors.torch.save_file(state, file) if "safe" in file else torch.save(wrapped, file)
    c = weights.with_weights_preprocessing(
        load_config(model="test_vit", weights=file), weights.open_weights(file)
    )
    published = timm.data.resolve_data_config({}, model=timm.create_model("test_vit"))
    assert (c.image_size, c.interpolation, c.crop_ratio, c.mean, c.std) == (
        published["input_size"][1],
        *(published[key] for key in ("interpolation", "crop_pct", "mean", "std")),
    )
    model, _ = weights.starting_model(
        load_config(model="test_vit", weights=file, image_size=64),
        ["a", "b"],
        weights.open_weights(file),
    )
    assert torch.equal(model.blocks[0].attn.qkv.weight, state["blocks.0.attn.qkv.weight"])
    assert model(torch.zeros(1, 3, 64, 64)).shape == (1, 2)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"model": "resnet18.a1_in1k"}, 256),
        ({"model": "resnet18.a1_in1k", "image_size": 128}, 128),
        ({"model": "tf_efficientnet_b4"}, 380),
        ({"model": "vit_base_patch16_224"}, 224),
    ],
)
def test_finetune_enlarges_only_small_sizes_that_are_free(settings, size):
    config = weights.with_weights_preprocessing(load_config("finetune", **settings), None)
    assert config.image_size == size


def test_a_hub_that_cannot_be_reached(cli, photos, monkeypatch):
    def unreachable(*arguments, **options):
        raise ConnectionError("Name or service not known")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", unreachable)
    error = cli(
        "train", "--config", "finetune", "--model", "resnet18", "--data-path", photos, status=1
    ).err
    assert "model hub" in error and "--weights" in error


@needs_shared
@pytest.mark.slow
def test_pretrained_weights_score_on_a_subset_of_imagenet_as_in_timm(cli, photos):
    model = ["validate", "--model", "resnet18.a1_in1k", "--pretrained", "--data-path"]
    found = cli(*model, SHARED / "data/imagenet-photos", "--split", "train", "--json").json
    assert found["samples"] == 200 and abs(found["top1_correct"] - 167) <= 2
    assert "does not know these classes" in cli(*model, photos, status=1).err


def test_predict_as_a_table_csv_and_json(cli, tmp_path):
    write_folder(tmp_path / "set", train=24)
    (tmp_path / "set/train/ant").rename("set/train/=SUM(A1)")
    cli("train", *tiny("set"))
    write(tmp_path / "new/deep/@a.png", encode(picture(0), "PNG"))
    write(tmp_path / "+b.jpg", encode(picture(1)))
    command = ["predict", "--checkpoint", "run", "new", "+b.jpg"]
    found = cli(*command, "--json").json["predictions"]
    assert [each["file"] for each in found] == ["new/deep/@a.png", "+b.jpg"]

    model = small_models.plain(3).eval()
    model.load_state_dict(read("run", "best")["model"])
    pipeline = get_preprocessing_pipeline(False, 16)
    odds = model(pipeline(Image.open("+b.jpg"))[None]).softmax(1)[0].tolist()
    expected = dict(zip(["=SUM(A1)", "bee", "cat"], odds))
    assert {each["class"]: each["probability"] for each in found[1]["top"]} == pytest.approx(
        expected, abs=1e-5
    )

    rows = list(csv.DictReader(io.StringIO(cli(*command, "--csv").out)))
    assert {row["class"] for row in rows} == {"'=SUM(A1)", "bee", "cat"} and rows[-1][
        "file"
    ] == "'+b.jpg"
    write(tmp_path / "new/bad.jpg", b"")
    write(tmp_path / "new/phone.heic", b"")
    table = cli(*command, "--top-k", 1, status=1)
    assert (
        f"{max(odds):.1%}" in table.out
        and len(table.out.splitlines()) == 3
        and "bad.jpg" in table.err
    )
    assert "phone.heic" in table.err
