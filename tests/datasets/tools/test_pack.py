import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import CLASSES, contents, picture, samples, write, write_folder
from PIL import Image
from runs_for_tests import tiny

from headrace import HeadraceError, Loader, get_preprocessing_pipeline, open_dataset, pack
from headrace.datasets.tools import packing

tfrecord_loader = pytest.importorskip("tfrecord.reader").tfrecord_loader

STEPS = ["--train-steps", "Resize(256)", "--validation-steps", "Resize(256)", "CenterCrop(224)"]


@pytest.fixture
def boxed(tmp_path):
    rows = "train0001.jpg,0.5,0.25,0.75,1\ntrain0001.jpg,0,0,0.125,0.5\ntrain0007.jpg,0,0,1,0.25\n"
    write(tmp_path / "set/imagenet_2012_bounding_boxes.csv", rows)
    return write_folder(tmp_path / "set")


def everything(path, pipeline, split="train"):
    return next(iter(Loader(open_dataset(path, split), pipeline, 99, shuffle=True)))


@pytest.mark.parametrize("format", ["webdataset", "tfrecord"])
def test_a_pack_gives_the_originals_batches_classes_and_boxes(boxed, cli, format):
    cli("pack", boxed, "packed", "--format", format, "--shard-size", 5)
    source, original = open_dataset("packed"), open_dataset(boxed)
    assert (source.format, source.classes) == (format, list(CLASSES))
    assert all(b"\xff\xdd" in jpeg for _, jpeg in contents(source))
    assert [source.boxes(i).tolist() for i in range(12)] == [
        original.boxes(i).tolist() for i in range(12)
    ]
    pipeline = get_preprocessing_pipeline(True, 32, use_bbox_info=True)
    for split in ("train", "validation"):
        pairs = zip(everything("packed", pipeline, split), everything(boxed, pipeline, split))
        assert all(torch.equal(*pair) for pair in pairs)


def test_other_readers_find_the_original_bytes_in_a_pack(boxed, cli):
    cli("pack", boxed, "tars", "--keep-bytes")
    cli("pack", "tars", "records", "--keep-bytes", "--format", "tfrecord")
    expected = contents(open_dataset(boxed))
    with tarfile.open("tars/train-000000.tar") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    assert [(int(files[f"{i:09d}.cls"]), files[f"{i:09d}.jpg"]) for i in range(12)] == expected
    assert json.loads(files["000000001.json"])["bbox"] == [0.5, 0.25, 0.75, 1]
    kinds = {"image/encoded": "byte", "image/class/label": "int"}
    read = tfrecord_loader("records/train-00000-of-00001", None, kinds)
    assert [(r["image/class/label"][0] - 1, bytes(r["image/encoded"])) for r in read] == expected


def test_steps_applied_ahead_are_stripped_and_give_the_same_tensors(boxed, cli, caplog):
    cli("pack", boxed, "packed", *STEPS)
    assert Image.open(io.BytesIO(contents(open_dataset("packed", "validation"))[0][1])).size == (
        224,
        224,
    )
    for split, fine_tuning in (("validation", False), ("train", True)):
        pipeline = get_preprocessing_pipeline(fine_tuning, fine_tuning=fine_tuning)
        assert torch.equal(
            everything("packed", pipeline, split)[0], everything(boxed, pipeline, split)[0]
        )
    everything("packed", get_preprocessing_pipeline(True))
    assert not caplog.text
    plan = cli("train", "--data-path", "packed", "--dry-run", "--json").json["plans"]["validation"]
    assert "stripped Resize(256), CenterCrop(224)" in plan

    for _ in range(2):
        images, _ = everything("packed", get_preprocessing_pipeline(False, 380), "validation")
    (warning,) = caplog.messages
    assert "CenterCrop(224)" in warning and "CenterCrop(380)" in warning and images.shape[-1] == 380


def test_boxes_follow_a_stored_crop(tmp_path, cli):
    write(tmp_path / "set/imagenet_2012_bounding_boxes.csv", "a.png,0.3,0.2,0.5,0.6")
    pixels = np.zeros((50, 100, 3), np.uint8)
    pixels[10:30, 30:50] = 255
    (tmp_path / "set/train/x").mkdir(parents=True)
    Image.fromarray(pixels).save(tmp_path / "set/train/x/a.png")
    cli("pack", "set", "packed", "--train-steps", "CenterCrop(50)")
    source = open_dataset("packed")
    np.testing.assert_allclose(source.boxes(0)[0] * 50, source[0][0].getbbox(), atol=1e-4)


def test_metadata_that_lies_about_its_steps_is_an_error(boxed, cli, tmp_path):
    cli("pack", boxed, "packed")
    write(tmp_path / "packed/metadata.json", '{"train_transform_pipeline": ["Resize(256)"]}')
    with pytest.raises(HeadraceError, match=r"metadata.json says that Resize\(256\) was applied"):
        everything("packed", get_preprocessing_pipeline(False))


def test_an_interrupted_pack_is_never_taken_for_a_whole_one(boxed, cli, tmp_path, monkeypatch):
    def killed(path):
        shutil.copytree(path.parent, tmp_path / "as_a_kill_leaves_it")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(packing, "sync", killed)
        cli("pack", boxed, "packed", "--shard-size", 5, status=130)
    assert not (tmp_path / "packed").exists()
    assert "did not finish" in cli("check", "as_a_kill_leaves_it", status=1).err
    (tmp_path / "as_a_kill_leaves_it").rename(tmp_path / ".packed.partial")
    cli("pack", boxed, "packed")
    assert len(open_dataset("packed")) == 12
    assert "already holds" in cli("pack", boxed, "packed", status=1).err


def test_a_corrupt_image_stops_a_pack_unless_told_otherwise(boxed, cli):
    write(boxed / "train/bee/bad.jpg", b"")
    assert "bad.jpg" in cli("pack", boxed, "packed", status=1).err
    assert "bad.jpg" in cli("pack", boxed, "packed", "--skip-damaged").err
    assert len(open_dataset("packed")) == 12
    assert "Blur(3)" in cli("pack", boxed, "other", "--train-steps", "Blur(3)", status=1).err


def test_a_folder_that_exists_is_filled_and_not_replaced(boxed, cli, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir("here")
    move = os.replace

    def killed_among_the_moves(source, target):
        move(source, target)
        if Path(target) == tmp_path / "here/train-000001.tar":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", killed_among_the_moves)
        cli("pack", boxed, ".", "--shard-size", 5, status=130)
    assert "did not finish" in cli("check", ".", status=1).err
    cli("pack", boxed, ".")
    assert sorted(os.listdir()) == [
        "metadata.json",
        "train-000000.tar",
        "train.index.gz",
        "validation-000000.tar",
        "validation.index.gz",
    ]
    assert len(open_dataset(".")) == 12


def test_steps_for_a_split_that_is_not_there_are_an_error(boxed, cli):
    flags = "--validation-steps", "Resize(32)"
    assert "no validation split" in cli("pack", boxed / "train", "packed", *flags, status=1).err


@pytest.mark.parametrize("format", ["webdataset", "tfrecord"])
def test_a_pack_keeps_ids_the_holdout_and_unlabelled_images(cli, format):
    for key, _, jpeg in samples("train", 18):
        write(Path(f"set/train/{key}.jpg"), jpeg)
    for key, _, jpeg in samples("test", 3):
        write(Path(f"set/test/{key}.jpg"), jpeg)
    rows = [f"{key},{CLASSES[label]}" for key, label, _ in samples("train", 18)]
    write(Path("set/train.csv"), "\n".join(["id,label", *rows]))
    assert "3 unlabelled" in cli("pack", "set", "first", "--format", format).out
    cli("pack", "first", "second")
    cli("train", *tiny("set"))
    command = "predict", "--checkpoint", "run", "--split", "test", "--json"
    own = [{**each, "file": 0} for each in cli(*command, "set").json["predictions"]]
    for packed in ("first", "second"):
        source = open_dataset(packed)
        assert [source.id(i) for i in range(18)] == [row.split(",")[0] for row in rows]
        held = [open_dataset(path, "validation", holdout=0.3) for path in ("set", packed)]
        assert len({tuple(map(part.id, range(len(part)))) for part in held}) == 1
        assert [{**each, "file": 0} for each in cli(*command, packed).json["predictions"]] == own


def test_bands_apply_once_to_a_pack_of_stored_arrays():
    pixels, tensor = np.array(picture(0)), io.BytesIO()
    torch.save(torch.tensor(pixels).permute(2, 0, 1), tensor)
    Path("set").mkdir()
    with pytest.importorskip("webdataset").TarWriter("set/train-000000.tar") as writer:
        writer.write({"__key__": "a", "pth": tensor.getvalue(), "cls": 0})
    pack("set", "packed", bands=(3, 2, 1))
    np.testing.assert_array_equal(open_dataset("packed")[0][0], pixels[..., ::-1])
