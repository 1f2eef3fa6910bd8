"""Class folders as people keep them, odd images, and the tables beside them."""

import os
import pickle
import shutil
import struct
import sys
import time
import unicodedata
import zlib

import numpy as np
import pytest
import torchvision
from datasets_for_tests import (
    CLASSES,
    contents,
    encode,
    expected_contents,
    picture,
    samples,
    write,
    write_folder,
)
from PIL import Image

from headrace import HeadraceError, Loader, get_preprocessing_pipeline, open_dataset
from headrace.datasets.sources import index, tree
from headrace.datasets.sources.holdout import hold_out

BOXES = "imagenet_2012_bounding_boxes.csv"


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "set")


def test_order_and_labels_are_torchvisions(root):
    write(root / "train/bee/2024/may/z.JPG", encode(picture(0)))
    write(root / "train/bee/2024/a.png", encode(picture(0), "PNG"))
    source, theirs = open_dataset(root), torchvision.datasets.ImageFolder(str(root / "train"))
    assert source.classes == theirs.classes
    assert [(source.name(i), label) for i, label in enumerate(source.labels)] == theirs.samples


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("Train", "VAL"),
        ("train", "eval"),
        ("training", "valid"),
        ("train", "test"),
        ("in21k_train", "in21k_val"),
    ],
)
def test_splits_under_their_usual_names(root, train, validation):
    (root / "train").rename(root / train)
    (root / "validation").rename(root / validation)
    assert contents(open_dataset(root)) == expected_contents()
    assert contents(open_dataset(root.parent, "validation")) == expected_contents("validation", 6)


def test_clutter_links_and_loops_change_nothing(root):
    for name in (
        ".DS_Store",
        "train/ant/._x.jpg",
        "train/__MACOSX/ant/x.jpg",
        "train/ant/Thumbs.db",
        "train/.ipynb_checkpoints/x.jpg",
        "train/ant/@eaDir/x.jpg",
        "train/ant/notes.txt",
        "docs/a.txt",
    ):
        write(root / name, b"junk")
    write(root / "ILSVRC2012_img_train.tar", b"the download")
    (root / "train/bee").rename(root.parent / ".elsewhere")
    (root / "train/bee").symlink_to(root.parent / ".elsewhere")
    (root / "train/ant/loop").symlink_to(root / "train/ant")
    assert contents(open_dataset(root)) == expected_contents()


def test_files_that_are_left_out_are_named(root, caplog):
    write(root / "train/stray.jpg", b"")
    write(root / "train/ant/phone.CR2", b"")
    assert len(open_dataset(root)) == 12
    assert "stray.jpg" in caplog.text and "phone.CR2" in caplog.text


def test_a_flat_set_may_have_a_class_called_train(tmp_path):
    for name in ("car", "train", "bullet_train"):
        write(tmp_path / name / "1.jpg", encode(picture(0)))
    assert open_dataset(tmp_path).classes == ["bullet_train", "car", "train"]
    with pytest.raises(HeadraceError, match="no validation split"):
        open_dataset(tmp_path, "validation")


@pytest.mark.parametrize("keep_folder", [True, False])
def test_an_empty_or_missing_validation_class_moves_no_label(root, keep_folder):
    shutil.rmtree(root / "validation/bee")
    if keep_folder:
        (root / "validation/bee").mkdir()
    assert open_dataset(root, "validation").labels.tolist() == [0, 0, 0, 2]


def test_accents_spelt_two_ways_and_names_that_are_not_text(root):
    (root / "train/cat").rename(root / "train" / unicodedata.normalize("NFC", "crème"))
    (root / "validation/cat").rename(root / "validation" / unicodedata.normalize("NFD", "crème"))
    os.rename(root / "train/ant/train0000.jpg", os.fsencode(root) + b"/train/ant/a\xff.jpg")
    assert contents(open_dataset(root, "validation")) == expected_contents("validation", 6)
    assert contents(open_dataset(root)) == expected_contents()


def flatten_validation(root):
    for file in list(root.glob("validation/*/*")):
        write(root / "val" / file.name, file.read_bytes())
    shutil.rmtree(root / "validation")


def test_kaggles_layout(tmp_path):
    flatten_validation(write_folder(tmp_path / "ILSVRC/Data/CLS-LOC"))
    rows = [f"{key};{CLASSES[label]} 1 2 3 4" for key, label, _ in samples("validation", 6)]
    table = write(
        tmp_path / "LOC_val_solution.csv",
        "\r\n".join(["Labels", "ImageId;PredictionString", *rows[::-1]]),
    )
    for path in (tmp_path, tmp_path / "ILSVRC/Data/CLS-LOC"):
        assert contents(open_dataset(path, "validation")) == expected_contents("validation", 6)
    write(table, "\n".join(rows[1:]))
    with pytest.raises(HeadraceError, match="no class for validation0000"):
        open_dataset(tmp_path, "validation")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (flatten_validation, "labels are unknown"),
        (
            lambda root: write(root / "validation/dog/1.jpg", b""),
            "dog is a class that the training",
        ),
        (lambda root: write(root / "val/ant/1.jpg", b""), "both validation/ and val/"),
        (
            lambda root: [file.unlink() for file in root.glob("*/*/*")],
            "no class folders with images",
        ),
        (shutil.rmtree, "set does not exist"),
    ],
)
def test_a_layout_that_would_give_a_meaningless_score_is_an_error(root, change, message):
    change(root)
    with pytest.raises(HeadraceError, match=message):
        open_dataset(root, "validation")


def test_a_pipe_is_not_run():
    with pytest.raises(HeadraceError, match="runs no command"):
        open_dataset("pipe:cat a")


def test_heic_files_are_left_out_without_their_extra(root, monkeypatch, caplog):
    write(root / "train/ant/phone.HEIC", b"")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert len(open_dataset(root)) == 12 and "headrace[heic]" in caplog.text


def test_the_index_is_reused_until_a_folder_changes(root, monkeypatch):
    monkeypatch.setattr(index, "RECENT_SECONDS", 0)
    before, early = sorted(root.rglob("*")), open_dataset(root)
    with monkeypatch.context() as patch:
        patch.setattr(tree, "walk", None)
        assert contents(open_dataset(root)) == expected_contents()
    assert sorted(root.rglob("*")) == before  # so a read-only dataset works
    time.sleep(0.02)
    write(root / "train/cat/deep/new.jpg", b"new")
    assert contents(open_dataset(root))[-1] == (2, b"new")
    assert contents(pickle.loads(pickle.dumps(early))) == expected_contents()


def test_a_corrupt_or_unwritable_cache_is_no_obstacle(root, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(index, "RECENT_SECONDS", 0)
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
    open_dataset(root)
    next(tmp_path.glob("cache/*/*/*/labels")).write_bytes(b"x")
    assert contents(open_dataset(root)) == expected_contents()
    monkeypatch.setenv("HEADRACE_CACHE", str(write(tmp_path / "file", b"") / "cache"))
    assert contents(open_dataset(root)) == expected_contents() and "HEADRACE_CACHE" in caplog.text


COLOUR = picture(0, (40, 30))
GREY = COLOUR.convert("L")
ODD_IMAGES = {
    "cmyk.jpg": (encode(COLOUR.convert("CMYK"), quality=100), COLOUR),
    "png.JPEG": (encode(COLOUR, "PNG"), COLOUR),
    "trailer.jpg": (encode(COLOUR, quality=100, subsampling=0) + b"\xff\xd8video", COLOUR),
    "alpha.png": (encode(COLOUR.convert("RGBA"), "PNG"), COLOUR),
    "palette.png": (encode(GREY.convert("P"), "PNG", transparency=bytes(range(9))), GREY),
    "deep.png": (encode(Image.fromarray(np.asarray(GREY, np.uint16) * 257), "PNG"), GREY),
    "float.tif": (encode(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    "frames.gif": (encode(GREY, "GIF", save_all=True, append_images=[GREY.rotate(90)]), GREY),
    "a.webp": (encode(COLOUR, "WEBP", lossless=True), COLOUR),
    "a.bmp": (encode(COLOUR, "BMP"), COLOUR),
    "dot.png": (encode(COLOUR.resize((1, 1)), "PNG"), COLOUR.resize((1, 1))),
    "strip.png": (encode(COLOUR.resize((2000, 3)), "PNG"), COLOUR.resize((2000, 3))),
}


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_odd_images_look_as_a_viewer_shows_them(tmp_path, name):
    data, shown = ODD_IMAGES[name]
    write(tmp_path / "a" / name, data)
    pipeline = get_preprocessing_pipeline(False, 24, eightbit=True)
    images, _ = next(iter(Loader(open_dataset(tmp_path), pipeline)))
    assert (images[0].int() - pipeline(shown)).abs().max() <= 2


def claiming(width, height):
    jpeg = encode(COLOUR)
    at = jpeg.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    png = encode(COLOUR, "PNG")
    return [
        jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :],
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    ]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (encode(COLOUR)[:-200], "truncated"),
        (encode(COLOUR, "PNG")[:-200], "truncated"),
        *[(data, "60000 × 60000 pixels, over the limit") for data in claiming(60000, 60000)],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_image_is_named_by_check_and_by_the_loader(root, cli, data, reason):
    write(root / "train/bee/bad.jpg", data)
    (problem,) = cli("check", root, "--json", status=1).json["problems"]
    assert "bad.jpg" in problem and reason in problem
    with pytest.raises(HeadraceError, match=f"bad.jpg.*{reason}"):
        list(Loader(open_dataset(root), get_preprocessing_pipeline(True, 8)))


@pytest.mark.parametrize("kernel", ["on", "off"])
def test_a_huge_file_a_pipe_and_a_dead_link_are_refused_unread(root, cli, kernel, monkeypatch):
    monkeypatch.setenv("HEADRACE_KERNEL", kernel)
    os.truncate(write(root / "train/bee/huge.jpg", b""), 1 << 34)
    os.mkfifo(root / "train/bee/pipe.jpg")
    (root / "train/bee/dead.jpg").symlink_to("nowhere")
    dead, huge, pipe = cli("check", root, "--json", status=1).json["problems"]
    assert "No such file" in dead and "over the limit" in huge and "pipe.jpg" in pipe


def test_a_200_megapixel_photo_is_within_the_limits(tmp_path):
    write(tmp_path / "a/big.jpg", encode(Image.new("L", (16320, 12240), 99)))
    pipeline = get_preprocessing_pipeline(False, 32, eightbit=True)
    assert next(iter(Loader(open_dataset(tmp_path), pipeline)))[0].unique().tolist() == [99]


@pytest.mark.parametrize(
    "table",
    [
        "train0001.JPEG,0.1,0.2,0.5,0.9\ntrain0001.JPEG,0,0,1,0.25\n",
        "\ufeffFile,X1,Y1,X2,Y2\r\nTRAIN0001.jpg,0.1,0.2,0.5,0.9\r\n\r\ntrain0001,0,0,1,0.25,,",
        ",train0001.jpg,,0.1,0.2,0.5,0.9\n,train0001.jpg,,0,0,1,0.25\n",
        "Boxes of 2012\n;;;;\ntrain0001.jpg;0,1;0,2;0,5;0,9\ntrain0001.jpg;0;0;1;0,25\n",
        "train0001.jpg\t0.1\t0.2\t0.5\t0.9\ntrain0001.jpg\t0\t0\t1\t0.25".encode("utf-16"),
        'id,xmin,xmax,ymin,ymax,path\n0,0.1,0.5,0.2,0.9,"ant\\train0001.jpg"\n1,1.01,0,0,0.25,ant/train0001',
    ],
)
def test_box_tables_as_people_save_them(root, table):
    write(root / BOXES, table)
    source = open_dataset(root)
    np.testing.assert_allclose(source.boxes(1), [[0.1, 0.2, 0.5, 0.9], [0, 0, 1, 0.25]], rtol=1e-6)
    assert sum(len(source.boxes(i)) for i in range(12)) == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a.jpg,10,20,300,200", "line 1.*fractions"),
        ("a.jpg,0,0,1,1\nb.jpg,0,0,1", "line 2.*four numbers"),
        ("a.jpg,0,1,0,2,0,5,0,9", "line 1.*four numbers"),
        ("name,x,y,width,height\na.jpg,0,0,1,1", "corners"),
        ("", "no rows"),
    ],
)
def test_a_box_table_that_cannot_be_trusted_is_an_error(root, table, message):
    write(root / BOXES, table)
    with pytest.raises(HeadraceError, match=message):
        open_dataset(root)


def test_a_holdout_is_stratified_disjoint_and_repeatable(photos):
    source = open_dataset(photos)
    train, validation = hold_out(source, 0.25, "position")
    assert np.bincount(validation.labels).tolist() == [6, 4, 2]
    assert sorted(contents(train) + contents(validation)) == sorted(contents(source))
    assert contents(hold_out(source, 0.25, "position")[1]) == contents(validation)
    assert np.bincount(hold_out(source, 0.01, "position")[1].labels).tolist() == [1, 1, 1]


def test_check_reports_counts_and_draws(root, cli, tmp_path):
    report = cli("check", root, "--json", "--samples", "s.png", "--chart", "c.png").json
    assert (report["format"], report["classes"], report["problems"]) == (
        "folder",
        list(CLASSES),
        [],
    )
    assert report["splits"]["train"]["label_counts"] == [6, 4, 2]
    assert all(np.asarray(Image.open(name)).std() > 20 for name in ("s.png", "c.png"))
    assert "bee      4           2" in cli("check", root).out


def with_images(root, *paths):
    for path in paths:
        write(root / path, encode(picture(0)))
    return root


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_folder_that_could_be_a_class_or_a_split_is_not_guessed_at(tmp_path, split):
    with_images(tmp_path / "set", "bus/1.jpg", f"{split}/day/1.jpg", f"{split}/night/1.jpg")
    with pytest.raises(HeadraceError, match=f"{split} could be a split or a class.*bus"):
        open_dataset("set")
    assert open_dataset(f"set/{split}").classes == ["day", "night"]
    (tmp_path / "moved").mkdir()
    (tmp_path / "set").rename("moved/train")
    assert open_dataset("moved").labels.tolist() == [0, 1, 1]


def test_a_class_that_mentions_a_split_may_have_subfolders(tmp_path):
    with_images(tmp_path, "bus/1.jpg", "bullet_train/day/1.jpg")
    assert open_dataset(tmp_path).classes == ["bullet_train", "bus"]


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("train_extra/ant/1.jpg", "train_extra"),
        ("test/1.jpg", "left out: test"),
        ("train/ant/photo", "ant/photo"),
        ("train/ant/1.jpg?w=640", "1.jpg?w=640"),
        ("train/ant/1.tga", "1.tga"),
    ],
)
def test_check_and_pack_name_every_image_that_they_leave_out(root, cli, path, named):
    assert cli("check", root, "--json").json["warnings"] == []
    (warning,) = cli("check", with_images(root, path), "--json").json["warnings"]
    assert named in warning and named in cli("pack", root, "packed").err


@pytest.mark.parametrize("place", ["train/bee", "validation/bee", "validation"])
def test_a_class_or_split_on_a_disk_that_is_not_mounted_is_an_error(root, place):
    shutil.rmtree(root / place)
    (root / place).symlink_to(root.parent / "unmounted")
    with pytest.raises(HeadraceError, match=f"{place} is a link to .*unmounted"):
        open_dataset(root, "validation")


def test_a_path_one_folder_too_high_finds_the_dataset(tmp_path):
    write_folder(tmp_path / "set/images")
    write(tmp_path / "set/annotations/1.xml", "")
    assert contents(open_dataset("set")) == expected_contents()
