"""Folders as they come, splits that can be trusted, and the audit."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import SHARED, encode, needs_shared, picture, write, write_folder
from PIL import Image, ImageEnhance, ImageOps
from runs_for_tests import quick

import headrace
from headrace import HeadraceError, open_dataset
from headrace.tasks.classification import Classification

TWO = {"train": [20, 20]}
CASES = {
    "twelve_bit_png": ({}, TWO, ""),
    "signed_ct_tiff": ({}, TWO, ""),
    "satellite_rgb_tiff": ({}, TWO, ""),
    "float_tiff_one_bright_pixel": ({}, TWO, ""),
    "thirteen_band_tiff": ({"bands": [4, 3, 2]}, TWO, "bands"),
    "black_ink_on_transparent": ({}, TWO, ""),
    "class_in_file_name": ({"label_pattern": r"^([^.]+)\."}, TWO, "label_pattern"),
    "classes_under_letters": ({"class_depth": "leaf"}, {"train": [8] * 5}, "class_depth"),
    "tiny_imagenet": ({}, {"train": [12] * 3, "validation": [3] * 3}, ""),
    "labels_in_csv": ({}, TWO, ""),
    "flat_validation_with_spaces": ({}, {**TWO, "validation": [2, 2]}, ""),
    "zip_archive/photos.zip": ({}, TWO, ""),
    "imagenet_numbers": ({}, {"train": [2] * 3}, ""),
    "link_to_own_split": ({}, TWO, "train/train"),
    "one_name_in_two_spellings": ({}, {"train": [8, 4]}, ""),
    "validation_copied_from_training": ({}, {**TWO, "validation": [4, 4]}, "8 validation images"),
    "masks_beside_photos": ({"include": "*.jpg"}, TWO, "40 files are like a mask"),
}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    root = tmp_path_factory.mktemp("downloads")
    subprocess.run([sys.executable, SHARED / "make_downloads.py", root], check=True)
    assert len(list(root.iterdir())) == len(CASES)
    return root


@needs_shared
@pytest.mark.parametrize("case", CASES)
def test_each_shared_download_gives_its_stated_result(downloads, case):
    settings, counts, mention = CASES[case]
    if "band" in case or "rgb" in case:
        pytest.importorskip("tifffile")
    untouched, found = (
        headrace.check(downloads / case),
        headrace.check(downloads / case, **settings),
    )
    assert mention in " ".join(untouched["problems"] + untouched["warnings"])
    assert {split: each["label_counts"] for split, each in found["splits"].items()} == counts
    assert not found["problems"]
    levels = np.asarray(open_dataset(downloads / case, **settings)[0][0])
    assert np.percentile(levels, 99) - np.percentile(levels, 1) > 200


def test_classes_named_by_number_are_imagenets(tmp_path):
    for name in ("0", "2", "10"):
        write(Path(f"set/{name}/a.jpg"), encode(picture(0)))
    imagenet = Classification([f"n{i:08d}" for i in range(1000)])
    assert imagenet.align(open_dataset("set")).labels.tolist() == [0, 10, 2]


def test_a_class_called_train_and_wrappers_and_exclusions(tmp_path):
    for name in ("bus", "train", "steam_train", "Not sure"):
        write(Path(f"set/seg_train/seg_train/{name}/a.jpg"), encode(picture(0)))
    write(Path("set/seg_test/seg_test/bus/a.jpg"), encode(picture(1)))
    write(Path("set/seg_test/seg_test/train/a.jpg"), encode(picture(1)))
    assert open_dataset("set/seg_train/seg_train").classes == [
        "Not sure",
        "bus",
        "steam_train",
        "train",
    ]
    test = open_dataset("set", "test", exclude_classes=["Not sure", "bus"])
    assert (test.classes, test.labels.tolist()) == (["steam_train", "train"], [1])
    with pytest.raises(HeadraceError, match="Did you mean 'Not sure'"):
        open_dataset("set", exclude_classes="not sure")


def test_folders_that_name_no_class_are_not_classes():
    for name in ("Dataset/0", "Dataset/1", "Examples"):
        write(Path(f"set/{name}/a.jpg"), encode(picture(0)))
    assert open_dataset("set").classes == ["0", "1"] and "Examples" in open_dataset("set").notes[0]


def test_a_holdout_keeps_its_members_when_images_are_added():
    def sides():
        parts = (open_dataset("set", split, holdout=0.25) for split in ("train", "validation"))
        return [{part.id(index) for index in range(len(part))} for part in parts]

    for number in range(300):
        write(Path(f"set/{number % 3}/{number * 7 % 300}.jpg"), encode(picture(0, (8, 8))))
        if number == 150:
            before = sides()
    after = sides()
    assert before[0] < after[0] and before[1] < after[1] and 55 < len(after[1]) < 95


def test_the_test_split_is_kept_apart_and_scored_once_with_the_best_weights(tmp_path):
    write_folder(tmp_path / "set", train=48, test=12)
    run = headrace.fit(**quick("set", holdout=0.25, lr=0.1))
    assert run.summary["test"] == headrace.load_model("run").evaluate(split="test")
    assert run.summary["test"]["samples"] == 12 and run.summary["best"]["chose_epoch"]
    assert "Test split" in Path("run/report.html").read_text()


def test_check_fails_what_train_would_refuse(cli, tmp_path):
    write(Path("set/images/a.jpg"), encode(picture(0)))
    assert "only the class 'images'" in cli("check", "set", status=1).err


def test_deep_images_train_and_predict_as_their_8_bit_copies():
    for number in range(16):
        levels = np.asarray(ImageOps.autocontrast(picture(number).convert("L")))
        write(Path(f"shallow/{number % 2}/{number}.png"), encode(Image.fromarray(levels), "PNG"))
        deep = Image.fromarray((levels / 255 * 4095).round().astype("u2"))
        write(Path(f"deep/{number % 2}/{number}.png"), encode(deep, "PNG"))
    headrace.pack("deep", "packed")
    models = [
        headrace.load_model(headrace.fit(**quick(name, f"runs/{name}")).path)
        for name in ("shallow", "deep", "packed")
    ]
    answers = [
        model.predict([f"{name}/0/0.png"])
        for model, name in zip(models, ("shallow", "deep", "deep"))
    ]
    assert np.array_equal(answers[0], answers[1]) and np.array_equal(answers[0], answers[2])


@needs_shared
def test_the_audit_finds_what_was_planted_among_real_photos_and_nothing_else(cli):
    files = sorted((SHARED / "data/imagenet-photos").glob("*/*/*"))
    for number, file in enumerate(files):
        write(Path(f"set/train/{'ab'[number % 2]}/{number}.jpg"), file.read_bytes())
    assert cli("check", "set", "--strict", "--json").json["findings"] == []
    photos = [Image.open(file).convert("RGB") for file in files[:8]]
    planted = {
        "val/a/same.jpg": files[0].read_bytes(),
        "val/a/smaller.png": encode(photos[2].reduce(2), "PNG"),
        "val/a/mirrored.jpg": encode(ImageOps.mirror(photos[4])),
        "train/a/darker.jpg": encode(ImageEnhance.Brightness(photos[6]).enhance(0.8)),
        "train/a/other label.jpg": encode(photos[1], quality=60),
        "train/a/blank.png": encode(Image.new("RGB", (50, 50), "grey"), "PNG"),
        "train/c/strip.jpg": encode(picture(0, (400, 20))),
        "train/b/3_mask.png": encode(Image.new("L", photos[3].size), "PNG"),
    }
    for name, data in planted.items():
        write(Path("set", name), data)
    found = {each["kind"]: each["count"] for each in cli("check", "set", "--json").json["findings"]}
    assert found == {
        "leak": 3,
        "duplicate": 2,
        "conflict": 2,
        "companion": 1,
        "blank": 1,
        "imbalance": 1,
        "aspect": 1,
    }
    assert "also in the training split, 1 with" in cli("check", "set", "--strict", status=1).err
    cleaned = headrace.check("set", drop_duplicates=True)
    assert [each["samples"] for each in cleaned["splits"].values()] == [200, 3]
    assert not {"leak", "duplicate"} & {each["kind"] for each in cleaned["findings"]}
