"""Loaders over anyone's datasets and transforms, and from any thread or process."""

import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import contents, encode, write, write_shards
from PIL import Image
from runs_for_tests import TRAIN, epoch_of, finish, launch
from torchvision import datasets

from headrace import HeadraceError, Loader, open_dataset
from headrace import transforms as T


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return Image.new(
            "RGB", (20, 20), (random.randrange(256), np.random.randint(256), 0)
        ), index % 2


@pytest.mark.parametrize("workers", [0, 2])
def test_any_map_style_dataset_gives_the_folders_batches(photos, workers):
    folder, expected = datasets.ImageFolder(photos / "train"), epoch_of(open_dataset(photos))
    opened = datasets.ImageFolder(photos / "train", transform=lambda image: image)
    encoded = [(Path(path).read_bytes(), label) for path, label in folder.samples]
    for dataset in (folder, torch.utils.data.Subset(opened, range(48)), folder.samples, encoded):
        torch.testing.assert_close(epoch_of(dataset, workers=workers), expected, atol=0, rtol=0)


def test_a_datasets_own_randomness_follows_the_seed():
    first = epoch_of(Noisy())[0]
    assert (
        torch.equal(first, epoch_of(Noisy(), workers=2)[0]) and len(first[:, 0, 0, 0].unique()) > 8
    )
    assert not torch.equal(first.sum(0), epoch_of(Noisy(), epoch=1)[0].sum(0))


def test_albumentations_in_a_plain_function_differs_by_sample_and_epoch_and_follows_the_seed(
    photos,
):
    albumentations = pytest.importorskip("albumentations")
    crop, same = (
        albumentations.Compose([albumentations.RandomCrop(8, 8)]),
        open_dataset(photos).subset([0] * 40),
    )

    def crops(**options):
        return epoch_of(same, lambda image: crop(image=np.array(image))["image"], **options)[0]

    first = crops(workers=2)
    assert len(first.unique(dim=0)) > 35 and torch.equal(first, crops())
    assert not torch.equal(first, crops(epoch=1)) and not torch.equal(first, crops(seed=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_transform_is_an_error(photos, workers):
    few = iter(range(20))
    with pytest.raises(HeadraceError, match="StopIteration"):
        epoch_of(open_dataset(photos), lambda image: torch.tensor(next(few)), workers=workers)


def test_leaving_the_native_path_is_said_once_with_the_step(photos, caplog):
    def sharpen(image):
        return image

    for _ in range(2):
        Loader(open_dataset(photos), T.Compose([T.Resize((8, 8)), sharpen, T.ToTensor()]))
    assert caplog.text.count("no step sharpen") == 1


def test_another_thread_may_close_a_loader_and_a_fork_is_told(photos, monkeypatch):
    source, entered, go = open_dataset(photos), threading.Event(), threading.Event()
    loader = Loader(source, TRAIN, 4, workers=2)
    batches = iter(loader)
    next(batches)
    if not os.fork():
        try:
            next(batches)
        except HeadraceError:
            os._exit(0 if len(list(loader)) == 12 else 1)
        os._exit(1)
    assert os.wait()[1] == 0
    loader.close()
    read = source.read
    monkeypatch.setattr(
        source, "read", lambda indices: entered.set() or (go.wait() and read(indices))
    )
    with ThreadPoolExecutor(1) as pool:
        count = pool.submit(lambda: len(list(loader)))
        entered.wait()
        threading.Timer(0.1, go.set).start()
        loader.close()
        assert count.result() == 1


def test_threads_may_open_one_dataset_on_a_cold_cache(tmp_path):
    write_shards(tmp_path / "shards", "webdataset", (12,))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: contents(open_dataset("shards")), range(4)))
    assert len(found[0]) == 12 and found == found[:1] * 4


@pytest.mark.slow
def test_memory_follows_the_batch_and_not_the_originals():
    large, sliver = (
        encode(Image.new("RGB", (4000, 3000)), "PNG"),
        encode(Image.new("RGB", (1, 20000)), "PNG"),
    )
    for number in range(30):
        write(Path(f"large/{number % 2}/{number}.png"), large)
    write(Path("sliver/a/0.png"), sliver)
    script = """
import resource, headrace as h, headrace.transforms as T
def grown(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
steps = h.get_preprocessing_pipeline(False)
loader = h.Loader(h.open_dataset('large'), steps, workers=1)
before = grown(); list(loader)
list(h.Loader(h.open_dataset('sliver'), T.Compose([*steps.transforms, lambda x: x]), workers=0))
h.pack('sliver', 'packed', train_steps=['Resize(256)'])
print(grown() - before)
"""
    assert int(finish(launch([sys.executable, "-c", script]))[0]) < 350
