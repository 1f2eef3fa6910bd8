"""WebDataset, TFRecord and CIFAR files, sound and corrupt."""

import bz2
import codecs
import collections
import gzip
import io
import json
import lzma
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import (
    CLASSES,
    Trap,
    contents,
    expected_contents,
    imagenet_record,
    picture,
    samples,
    tar_of,
    webdataset_record,
    write,
    write_shards,
    write_tfrecord,
    write_webdataset,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import HeadraceError, open_dataset
from headrace.storage import unpacking

webdataset = pytest.importorskip("webdataset")
tfrecord_loader = pytest.importorskip("tfrecord.reader").tfrecord_loader

FORMATS = ["webdataset", "tfrecord"]
KEY, LABEL, JPEG = next(samples("train", 1))
records = st.tuples(
    st.text("ab/ é", min_size=0, max_size=130),
    st.integers(0, 999),
    st.binary(min_size=1, max_size=1100),
)


@settings(max_examples=40)
@given(st.lists(st.lists(records, max_size=4), min_size=1, max_size=3).filter(any))
def test_readers_agree_with_the_webdataset_and_tfrecord_packages(shards):
    with tempfile.TemporaryDirectory() as name:
        tars, files = Path(name, "tars"), Path(name, "records")
        for i, shard in enumerate(shards):
            keyed = [(f"k{key}{j}", label, data) for j, (key, label, data) in enumerate(shard)]
            write_webdataset(tars / f"train-{i}.tar", (webdataset_record(*s) for s in keyed))
            plain = ({"image": (data, "byte"), "label": (label, "int")} for _, label, data in shard)
            write_tfrecord(files / f"train-{i}.tfrecord", plain)
        streams = (
            {"url": "", "stream": io.BytesIO(p.read_bytes())} for p in sorted(tars.iterdir())
        )
        read = webdataset.tariterators.group_by_keys(
            webdataset.tariterators.tar_file_expander(streams)
        )
        assert contents(open_dataset(tars)) == [(int(s["cls"]), s["jpg"]) for s in read]
        kinds = {"image": "byte", "label": "int"}
        read = (s for p in sorted(files.iterdir()) for s in tfrecord_loader(str(p), None, kinds))
        assert contents(open_dataset(files)) == [(s["label"][0], bytes(s["image"])) for s in read]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("packer", [gzip, zlib, bz2, lzma])
def test_compressed_shards_are_unpacked_once(tmp_path, format, packer, monkeypatch):
    for shard in list(write_shards(tmp_path, format).iterdir()):
        shard.write_bytes(packer.compress(shard.read_bytes()))
    assert contents(open_dataset(tmp_path)) == expected_contents()
    with monkeypatch.context() as patch:
        patch.setattr(unpacking, "replacing", None)
        assert contents(open_dataset(tmp_path)) == expected_contents()
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(HeadraceError, match=f"{shard.name} is corrupt"):
        open_dataset(tmp_path)


def test_unpacking_checks_for_space_first(tmp_path, monkeypatch):
    for shard in list(write_shards(tmp_path / "a", "webdataset").iterdir()):
        write(tmp_path / "b" / f"{shard.name}.gz", gzip.compress(shard.read_bytes()))
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(1e6)
    )
    with pytest.raises(HeadraceError, match=r"1 MB free. Set HEADRACE_CACHE"):
        open_dataset(tmp_path / "b")


def test_tars_as_other_tools_write_them(tmp_path):
    folder = "./v1.0/" + "long" * 40
    members = [
        ("README.md", b"hello"),
        (f"{folder}/._a.jpg", b"junk"),
        (f"{folder}/a.JPG", b"A"),
        (f"{folder}/b.png", b"B"),
        (f"{folder}/b.mask.png", b"mask"),
        (f"{folder}/a.cls", b"2\r\n"),
        (f"{folder}/b.json", b'{"label": 1, "bbox": [0.1, 0.2, 0.3, 0.9]}'),
        ("c.jpeg", f"{folder}/a.JPG"),
        ("c.cls", b"0"),
    ]
    write(tmp_path / "train/part-0.tar", tar_of(members))
    write(tmp_path / "train/part-0.tar.gz", gzip.compress(tar_of(members)))
    write(tmp_path / "distributed/train-0.tar", tar_of(members))
    source = open_dataset(tmp_path)
    assert contents(source) == [(2, b"A"), (1, b"B"), (0, b"A")]
    np.testing.assert_allclose(source.boxes(1), [[0.1, 0.2, 0.3, 0.9]], rtol=1e-6)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.jpg", b"A")], "no label"),
        ([("a.cls", b"1")], "no images"),
        ([("a.jpg", b"A"), ("a.png", b"A"), ("a.cls", b"1")], "2 images"),
        ([("a.jpg", b"A"), ("a.cls", b"cat")], "label 'cat'"),
        ([("a.jpg", b"A"), ("a.cls", b"-1")], "label -1"),
        ([("a.jpg", b"A"), ("a.json", b"{")], "bad JSON"),
        ([("a.pyd", b"A"), ("a.cls", b"1")], "never opened"),
    ],
)
def test_an_incomplete_sample_is_an_error_and_not_a_gap(tmp_path, members, message):
    write(tmp_path / "train-0.tar", tar_of(members))
    with pytest.raises(HeadraceError, match=f"train-0.tar has.*{message}"):
        open_dataset(tmp_path)


def test_tensor_members_load_and_nothing_else_is_unpickled(tmp_path, cli):
    pixels = torch.from_numpy(np.array(picture(0))).permute(2, 0, 1).contiguous()
    values = [pixels, Trap(), pixels.float()]
    write_webdataset(
        tmp_path / "train-0.tar",
        ({"__key__": f"k{i}", "pth": v, "cls": 0} for i, v in enumerate(values)),
    )
    assert open_dataset(tmp_path)[0][0].tobytes() == picture(0).tobytes()
    problems = cli("check", tmp_path, "--json", status=1).json["problems"]
    assert "k1.pth" in problems[0] and "uint8" in problems[1] and not Path("sprung").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_a_shard_cut_anywhere_is_named(tmp_path, format):
    (shard,) = write_shards(tmp_path, format, (2,)).iterdir()
    data = shard.read_bytes()
    end = len(data.rstrip(b"\0")) // 512 * 512 + 513 if format == "webdataset" else len(data)
    for cut in [*range(512, end, 512), 1, 11, 700, end - 1]:
        shard.write_bytes(data[:cut])
        with pytest.raises(HeadraceError, match=shard.name):
            open_dataset(tmp_path)


@pytest.mark.parametrize("filler", [b"\0", b"x"])
def test_a_tar_with_a_bad_header_in_the_middle_is_not_read_halfway(tmp_path, filler):
    data = bytearray(tar_of([(f"{k}.{e}", b"1") for k in "abc" for e in ("jpg", "cls")]))
    data[2048:2560] = filler * 512
    write(tmp_path / "train-0.tar", bytes(data))
    with pytest.raises(HeadraceError, match="past byte 2,048"):
        open_dataset(tmp_path)


def test_record_checksums_are_checked_when_indexing_and_when_reading(tmp_path):
    (shard,) = write_shards(tmp_path, "tfrecord", (2,)).iterdir()
    source, data = open_dataset(tmp_path), shard.read_bytes()
    for at in (2, 9, len(data) - 1, 500):
        shard.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(HeadraceError, match=f"{shard.name}.*checksum"):
            open_dataset(tmp_path)
    with pytest.raises(HeadraceError, match="has changed"):
        source[0]
    # A disk that rots does not move the timestamp.
    source._files = [(key, 0) for key, _ in source._files]
    with pytest.raises(HeadraceError, match="checksum"):
        source[0]


def test_an_oversized_record_is_refused_before_it_is_read(tmp_path):
    from tfrecord import TFRecordWriter

    length = (1 << 40).to_bytes(8, "little")
    write(tmp_path / "train.tfrecord", length + TFRecordWriter.masked_crc(length))
    with pytest.raises(HeadraceError, match="over the limit"):
        open_dataset(tmp_path)


def test_imagenet_records_have_labels_from_one_names_and_boxes(tmp_path):
    corners = {"xmin": [0.1, 0.5], "ymin": [0.2, 0.0], "xmax": [0.3, 1.0], "ymax": [0.9, 0.1]}
    boxes = {f"image/object/bbox/{name}": (values, "float") for name, values in corners.items()}
    write_shards(tmp_path, "tfrecord")
    write_tfrecord(
        tmp_path / "validation-00000-of-00001", [{**imagenet_record(KEY, 1, JPEG), **boxes}]
    )
    source = open_dataset(tmp_path, "validation")
    assert source.classes == list(CLASSES) and source.labels.tolist() == [1]
    np.testing.assert_allclose(source.boxes(0), [[0.1, 0.2, 0.3, 0.9], [0.5, 0, 1, 0.1]], rtol=1e-6)
    (tmp_path / "train-00001-of-00002").unlink()
    with pytest.raises(HeadraceError, match=r"1 of the 2 shards.*lacks number 1"):
        open_dataset(tmp_path)


def test_imagenet_style_records_that_count_from_zero_are_noticed(tmp_path, caplog):
    made = ({"image/encoded": (JPEG, "byte"), "image/class/label": (i, "int")} for i in (2, 0))
    write_tfrecord(tmp_path / "train.tfrecords", made)
    assert open_dataset(tmp_path).labels.tolist() == [2, 0] and "counted from 0" in caplog.text


def test_tfds_layout(tmp_path):
    home = tmp_path / "insects/1.0.0"
    made = ({"image": (j, "byte"), "label": (label, "int")} for _, label, j in samples("train", 12))
    write_tfrecord(home / "insects-train.tfrecord-00000-of-00001", made)
    write(home / "label.labels.txt", "ant\nbee\ncat\nstick insect\n")
    write(
        home / "dataset_info.json",
        json.dumps({"splits": [{"name": "train", "shardLengths": ["12"]}]}),
    )
    source = open_dataset(tmp_path)
    assert contents(source) == expected_contents() and source.classes[3] == "stick insect"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.json", {"train_length": 500}, "500 train samples, but the shards hold 12"),
        ("metadata.json", {"train_shard_lengths": [5, 7]}, "other lengths than train-000000"),
        ("metadata.json", {"classes": ["a", "b"]}, "lists 2 classes"),
        ("metadata.json", {"format_version": 99}, "Upgrade"),
        ("metadata.json", ["a list"], "cannot be read"),
        ("_info.json", {"splits": {"train": {"shard_lengths": [6, 6, 0]}}}, "3 train shards"),
    ],
)
def test_metadata_that_contradicts_the_shards_is_named(tmp_path, name, content, message):
    write(
        write_shards(tmp_path, "webdataset") / name, codecs.BOM_UTF8 + json.dumps(content).encode()
    )
    with pytest.raises(HeadraceError, match=f"{name}.*{message}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_a_changed_shard_is_indexed_again(tmp_path, format):
    assert len(open_dataset(write_shards(tmp_path, format, (3, 3)))) == 6
    assert contents(open_dataset(write_shards(tmp_path, format, (6, 6)))) == expected_contents()


ONE_SAMPLE = tar_of([("a.jpg", JPEG), ("a.cls", b"0")])


@pytest.mark.parametrize(
    ("name", "count", "warning"),
    [
        ("train/part-2.tar", 3, None),
        ("train/part-1.tar.zst", 2, None),
        ("train/part-1.tar.idx", 2, None),
        ("eval-0.tar", 2, None),
        ("train/part-3.tar", 3, "skip number 2"),
        ("train/copy-0.tar", 3, "several series of shards, in full: copy-…, part-…"),
        ("train/more/part-2.tar", 2, "more/part-2.tar"),
        ("train/part-2.tar.zst", 2, "part-2.tar.zst"),
        ("train/part-2.tar.part", 2, "part-2.tar.part"),
    ],
)
def test_shards_that_may_be_missing_or_doubled_are_named(tmp_path, caplog, name, count, warning):
    for each in ("train/part-0.tar", "train/part-1.tar", name):
        write(tmp_path / each, ONE_SAMPLE)
    assert len(open_dataset(tmp_path)) == count
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_set_that_was_written_twice_is_not_read_twice(tmp_path):
    write_shards(write_shards(tmp_path, "tfrecord", (6, 6)), "tfrecord", (4, 4, 4))
    with pytest.raises(HeadraceError, match="a set of 2 and a set of 3 shards"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("other", ["validation-0", "train-1", "train-0"])
def test_records_that_number_their_classes_differently_are_an_error(tmp_path, other):
    shards = {"train-0": [imagenet_record(KEY, label, JPEG) for label in (0, 1)]}
    shifted = {**imagenet_record(KEY, 1, JPEG), "image/class/label": (1, "int")}
    shards.setdefault(other, []).append(shifted)
    for name, made in shards.items():
        write_tfrecord(tmp_path / f"{name}.tfrecord", made)
    with pytest.raises(HeadraceError, match=f"'ant' in .*train-0.* and 'bee' in .*{other}"):
        open_dataset(tmp_path)
    write(tmp_path / "label.labels.txt", "small\nlarge\n")
    assert open_dataset(tmp_path).classes == ["small", "large"]


def test_more_shards_than_open_files(tmp_path):
    for i in range(300):
        write(tmp_path / f"train-{i:04d}.tar", tar_of([("a.jpg", JPEG), ("a.cls", b"%d" % i)]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        loader = headrace.Loader(
            open_dataset(tmp_path), headrace.get_preprocessing_pipeline(True, 8)
        )
        assert torch.cat([labels for _, labels in loader]).tolist() == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_several_processes_may_start_at_once(tmp_path):
    write_shards(tmp_path, "webdataset", (2,) * 6)
    code = "import headrace; print(headrace.open_dataset('.').labels.tolist())"
    launches = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)
    ]
    expected = [label for label, _ in expected_contents()]
    assert [json.loads(launch.communicate()[0]) for launch in launches] == [expected] * 4
