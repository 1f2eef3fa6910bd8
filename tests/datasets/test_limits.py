"""Data that changes under a reader, caches that go bad, and input that would fill a machine."""

import bz2
import errno
import gzip
import os
import shutil
from pathlib import Path

import pytest
from datasets_for_tests import (
    TESTS,
    contents,
    expected_contents,
    samples,
    webdataset_record,
    write,
    write_shards,
    write_webdataset,
)

import headrace
from headrace import HeadraceError, open_dataset
from headrace.datasets.sources import UNFINISHED_MARKER, index


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))


def test_a_shard_that_is_replaced_by_one_of_its_size_is_an_error():
    records = [webdataset_record(*sample) for sample in samples("train", 12)]
    write_webdataset(Path("set/train-0.tar"), records)
    source = open_dataset("set")
    write_webdataset(Path("other.tar"), records[::-1])
    assert os.path.getsize("other.tar") == os.path.getsize("set/train-0.tar")
    os.replace("other.tar", "set/train-0.tar")
    with pytest.raises(HeadraceError, match="has changed"):
        contents(source)


@pytest.mark.parametrize("column", ["labels", "offsets", "sizes"])
def test_an_index_with_a_zeroed_column_is_rebuilt(tmp_path, column):
    write_shards(tmp_path / "set", "webdataset")
    open_dataset("set")
    (file,) = Path("cache").rglob(column)
    file.write_bytes(bytes(file.stat().st_size))
    assert contents(open_dataset("set")) == expected_contents()


def test_one_archive_leaves_anothers_unpacked_copy_alone(tmp_path):
    write_shards(tmp_path / "plain", "webdataset", (12,))
    for name in ("cats", "dogs"):
        write(Path(f"{name}.tar.gz"), gzip.compress(next(Path("plain").iterdir()).read_bytes()))
    cats = open_dataset("cats.tar.gz")
    assert contents(open_dataset("dogs.tar.gz")) == contents(cats) == expected_contents()


def test_an_archive_of_zeros_is_refused_and_leaves_nothing():
    write(Path("set/train-0.tar.bz2"), bz2.compress(bytes(1 << 22)) * 2000)
    with pytest.raises(HeadraceError, match="times its size"):
        open_dataset("set")
    assert sum(file.stat().st_size for file in Path("cache").rglob("*") if file.is_file()) == 0


def test_a_full_cache_disk_is_not_blamed_on_the_dataset(photos, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(index, "sync", full)
    with pytest.raises(HeadraceError, match=r"not at fault.*HEADRACE_CACHE"):
        open_dataset(photos)


def test_what_a_killed_pack_left_is_removed_by_the_next(photos):
    write(Path(".earlier.partial", UNFINISHED_MARKER), "")
    write(Path(".earlier.partial/train-000000.tar"), "half")
    headrace.pack(photos, "packed")
    assert sorted(os.listdir()) == ["cache", "packed"]


def test_a_checkpoint_that_may_not_be_read_is_not_called_corrupt(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(errno.EACCES, "Permission denied")

    shutil.copytree(TESTS / "saved" / "holdout_run_v1", "run")
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(HeadraceError, match="no permission"):
        headrace.load_model("run")
