"""Seek points in the cache change the time, and never a batch."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import write
from runs_for_tests import epoch_of, finish, launch, wait_until

import headrace
from headrace.datasets.decode import native
from headrace.datasets.decode.seek_store import INDEX_BYTES
from headrace.datasets.sources.formats.synthetic import photo_like_jpeg
from headrace.storage.cache_folder import cache_folder

FILLING = """
import itertools, sys, headrace
pipeline = headrace.get_preprocessing_pipeline(True, 16, eightbit=True)
loader = headrace.Loader(headrace.open_dataset(sys.argv[1]), pipeline, 4, True, int(sys.argv[2]), 2)
for epoch in itertools.count():
    loader.set_epoch(epoch)
    list(loader)
"""


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jpegs")
    for number in range(24):
        write(folder / str(number % 2) / f"{number}.jpg", photo_like_jpeg(number, (320, 240)))
    return folder


@pytest.fixture(scope="module")
def by_pillow(jpegs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(native.KERNEL_VARIABLE, "off")
        return epoch_of(headrace.open_dataset(jpegs))[0]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
    native.kernel().forget()


def stores():
    return list(Path("cache").glob("remote/*/store"))


def test_check_fills_a_store_that_training_then_needs_no_memory_beside(cli, jpegs, by_pillow):
    cli("check", jpegs, "--no-audit")
    assert not stores()
    cli("check", jpegs, "--no-audit", "--seek-points")
    (store,) = stores()
    filled, files = store.read_bytes(), sum(each.stat().st_size for each in jpegs.rglob("*.jpg"))
    assert files / 100 < len(filled) - INDEX_BYTES < files / 25
    assert torch.equal(epoch_of(headrace.open_dataset(jpegs))[0], by_pillow)
    assert native.kernel().forget() == 0 and store.read_bytes() == filled


def test_an_image_whose_record_is_lost_gets_a_new_one(cli, jpegs):
    cli("check", jpegs, "--no-audit", "--seek-points")
    (store,) = stores()
    size = store.stat().st_size
    with store.open("r+b") as file:
        file.write(bytes(INDEX_BYTES))
    epoch_of(headrace.open_dataset(jpegs))
    assert store.stat().st_size - size == size - INDEX_BYTES


@pytest.mark.parametrize("fault", ["bytes", "slots", "cut", "emptied"])
def test_a_store_that_is_damaged_while_in_use_gives_the_same_batches(cli, jpegs, by_pillow, fault):
    cli("check", jpegs, "--no-audit", "--seek-points")
    (store,) = stores()
    content, chance = np.memmap(store, np.uint8), np.random.default_rng(0)
    slots = content[:INDEX_BYTES].view(np.uint64)
    used = np.flatnonzero(slots)
    assert len(used) == 24
    if fault == "bytes":
        content[chance.integers(INDEX_BYTES, len(content), 60)] ^= 1
    elif fault == "slots":  # each now leads to another image's record
        slots[used] = slots[used] >> 44 << 44 | np.roll(slots[used], 1) % 2**44
    else:
        os.truncate(store, INDEX_BYTES + 1000 if fault == "cut" else 0)
    for _ in range(2):
        assert torch.equal(epoch_of(headrace.open_dataset(jpegs))[0], by_pillow)


@pytest.mark.parametrize("content", [b"", b"\xff\0"])
def test_a_corrupt_record_of_the_caches_use_is_counted_again(jpegs, by_pillow, content):
    write(Path("cache/remote/other/reserved"), content)
    os.truncate(write(Path("cache/remote/other/shard"), b""), 80_000_000)
    for size, count in (("100MB", 0), ("200MB", 1)):
        assert torch.equal(epoch_of(headrace.open_dataset(jpegs, cache_size=size))[0], by_pillow)
        assert len(stores()) == count


def test_an_unwritable_cache_leaves_the_points_in_memory(jpegs, by_pillow, monkeypatch, caplog):
    monkeypatch.setenv("HEADRACE_CACHE", str(write(Path("file"), b"") / "cache"))
    assert torch.equal(epoch_of(headrace.open_dataset(jpegs))[0], by_pillow)
    assert not list(cache_folder().rglob("store")) and "seek points" not in caplog.text
    headrace.check(jpegs, audit=False, seek_points=True)
    assert "no room for all the seek points" in caplog.text


def test_a_cache_that_is_too_small_leaves_the_points_in_memory(jpegs, by_pillow):
    for _ in range(2):
        assert torch.equal(epoch_of(headrace.open_dataset(jpegs, cache_size="40MB"))[0], by_pillow)
    assert not stores() and native.kernel().forget() > 0


@pytest.mark.slow
def test_two_processes_that_are_killed_as_they_fill_one_store_leave_it_sound(jpegs, monkeypatch):
    for number in range(3000):  # each of these is another file to the store
        jpeg = (jpegs / "0" / "0.jpg").read_bytes()
        write(Path("many", str(number % 2), f"{number}.jpg"), jpeg + b"%d" % number)
    ranks = [launch([sys.executable, "-c", FILLING, "many", seed]) for seed in (0, 1)]
    wait_until(
        lambda: any(each.stat().st_size > INDEX_BYTES + 400_000 for each in stores()), ranks[0]
    )
    for rank in ranks:
        rank.kill()
        finish(rank, -signal.SIGKILL)
    source = headrace.open_dataset("many")
    found = epoch_of(source)[0]
    monkeypatch.setenv("HEADRACE_CACHE", "no_store")
    assert torch.equal(found, epoch_of(headrace.open_dataset("many", cache_size=1))[0])
