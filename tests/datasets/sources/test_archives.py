"""Tars of folders, and tars of tars."""

import bz2
import functools
import gzip
import io
import lzma
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import CLASSES, contents, expected_contents, samples, table, tar_of, write
from servers_for_tests import Quiet, serving

import headrace
from headrace import HeadraceError, open_dataset
from headrace.datasets.sources.files import FileList


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))


def cached_bytes():
    return sum(file.stat().st_size for file in Path("cache").rglob("*") if file.is_file())


def in_folders(top, split="train"):
    return [(f"{top}{CLASSES[c]}/{key}.jpg", jpeg) for key, c, jpeg in samples(split, 12)]


def by_class(ending=".tar", pack=bytes):
    own = ([(f"{k}.JPEG", j) for k, c, j in samples("train", 12) if c == n] for n in range(3))
    return [(name + ending, pack(tar_of(members))) for name, members in zip(CLASSES, own)]


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.tar", bytes),
        ("a-101.tgz", gzip.compress),
        ("a.tar.bz2", bz2.compress),
        ("a.txz", lzma.compress),
    ],
)
def test_a_tar_of_folders_is_read_as_the_folders_are(name, pack):
    members = in_folders("./a/train/") + in_folders("./a/val/", "val")
    file = write(Path("downloads", name), pack(tar_of(members)))
    for path in (file, "downloads", file / "a"):
        assert contents(open_dataset(path)) == expected_contents()
        assert contents(open_dataset(path, "validation")) == expected_contents("val")
    assert (cached_bytes() > file.stat().st_size) == (pack is not bytes)
    source = pickle.loads(pickle.dumps(open_dataset(file)))
    assert contents(FileList([source.name(0)])) == contents(source)[:1]
    assert len(FileList([str(file)])) == 24


def test_a_tar_for_each_class_is_read_in_place():
    for name, data in by_class():
        write(Path("folder/train", name), data)
    outer = write(Path("imagenet/ILSVRC2012_img_train.tar"), tar_of(by_class()))
    held = list(samples("val", 12))
    write(Path("imagenet/ILSVRC2012_img_val.tar"), tar_of((f"{k}.JPEG", j) for k, _, j in held))
    rows = [("ImageId", "PredictionString"), *((k, f"{CLASSES[c]} 1 2 3 4") for k, c, _ in held)]
    write(Path("imagenet/LOC_val_solution.csv"), table(rows))
    for path in ("folder", outer, "imagenet"):
        source = open_dataset(path)
        assert contents(source) == expected_contents() and source.classes == list(CLASSES)
    assert contents(open_dataset("imagenet", "validation")) == expected_contents("val")
    assert not list(Path("cache").rglob("*.shard"))


def test_compressed_tars_inside_a_tar_or_a_zip():
    write(Path("a.tgz"), gzip.compress(tar_of(by_class(".tar.gz", gzip.compress))))
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in by_class():
            archive.writestr(name, data)
    assert contents(open_dataset("a.tgz")) == contents(open_dataset("a.zip")) == expected_contents()


def test_a_table_inside_or_beside_a_tar_gives_the_labels():
    flat = [(f"{key}.jpg", jpeg) for key, _, jpeg in samples("train", 12)]
    labels = table((f"{key}.jpg", label) for key, label, _ in samples("train", 12)).encode()
    write(Path("a.tar"), tar_of([*flat, ("labels.csv", labels)]))
    write(Path("set/images_001.tar.gz"), gzip.compress(tar_of(flat)))
    write(Path("set/labels.csv"), labels)
    assert contents(open_dataset("a.tar")) == contents(open_dataset("set")) == expected_contents()


def test_a_tar_beside_what_it_unpacked_to_is_not_read_twice():
    members = in_folders("photos/")
    write(Path("set/photos.tar"), tar_of(members))
    for name, data in members:
        write(Path("set", name), data)
    assert contents(open_dataset("set")) == expected_contents()


@pytest.mark.slow
def test_tars_and_arrays_on_a_web_server(tmp_path):
    pytest.importorskip("obstore")
    write(Path("a.tar"), tar_of(by_class()))
    write(Path("a.tgz"), gzip.compress(tar_of(in_folders("photos/"))))
    np.savez("a.npz", x=np.arange(48, dtype="u1").reshape(3, 4, 4), y=[2, 0, 1])
    with serving(functools.partial(Quiet, directory=tmp_path)) as server:
        for name in ("a.tar", "a.tgz", "a.npz"):
            source = open_dataset(f"{server.url}/{name}")
            assert contents(source) == contents(open_dataset(name))
            pipeline = headrace.get_preprocessing_pipeline(False)
            assert sum(len(y) for _, y in headrace.Loader(source, pipeline, 3)) == len(source)


def test_a_changed_tar_is_read_again_and_a_cut_one_refused():
    file = write(Path("a.tgz"), gzip.compress(tar_of(in_folders("")[:-1])))
    assert len(open_dataset(file)) == 11
    write(file, gzip.compress(tar_of(in_folders(""))))
    assert len(open_dataset(file)) == 12
    write(file, gzip.compress(tar_of(in_folders(""))[:20_480]))
    with pytest.raises(HeadraceError, match=r"a\.tgz is corrupt"):
        open_dataset(file)


def test_no_member_leads_out_of_the_archive(tmp_path):
    secret, buffer = write(tmp_path / "secret.jpg", in_folders("")[0][1]), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in in_folders("../../"):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, target in {"cat/x.jpg": str(secret), "cat/y.jpg": "../ant/train0000.jpg"}.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    found = contents(open_dataset(write(Path("a.tgz"), buffer.getvalue())))
    assert found == [*expected_contents(), (2, b""), (2, secret.read_bytes())]
    assert sorted(os.listdir()) == ["a.tgz", "cache", "secret.jpg"]


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_bomb_is_refused_and_leaves_nothing(is_inner):
    member = tarfile.TarInfo("cat/huge.jpg")
    member.size = 2000 << 22
    bomb = gzip.compress(member.tobuf()) + gzip.compress(bytes(1 << 22)) * 2000
    write(
        Path("a.tgz"),
        gzip.compress(tar_of([("cat.tgz", bomb), *by_class()[:2]]), 0) if is_inner else bomb,
    )
    with pytest.raises(HeadraceError, match="over 200 times its size"):
        open_dataset("a.tgz")
    assert cached_bytes() < 2 * len(bomb)
