import contextlib
import gc
import logging
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from datasets_for_tests import write_folder, write_shards
from torchvision import transforms

import headrace
from headrace import HeadraceError, Loader, get_preprocessing_pipeline, open_dataset
from headrace.datasets.loading import threads
from headrace.datasets.sources.base import Selection
from headrace.errors import CorruptImage

TRAIN = get_preprocessing_pipeline(True, 16, eightbit=True)
CENTRE = get_preprocessing_pipeline(False, 16, eightbit=True)


def joined(batches):
    images, labels = zip(*batches)
    return torch.cat(images).contiguous().numpy().tobytes(), torch.cat(labels).tolist()


def across_ranks(loaders):
    assert len({len(loader) for loader in loaders}) == 1
    return [batch for step in zip(*loaders) for batch in step]


@pytest.fixture(scope="module")
def stores(tmp_path_factory, photos):
    sizes = (30, 0, 1, 17)  # fewer shards than ranks × workers, uneven, and one empty
    shards = [
        write_shards(tmp_path_factory.mktemp(f), f, sizes) for f in ("webdataset", "tfrecord")
    ]
    return [photos, *shards]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("world", [1, 3])
def test_batches_are_the_same_for_any_format_workers_and_ranks(stores, workers, world):
    def make(path, rank, world, workers, batch=21):
        loader = Loader(open_dataset(path), TRAIN, batch // world, True, 5, workers, rank, world)
        loader.set_epoch(2)
        return loader

    expected = list(make(stores[0], 0, 1, 0))
    first = make(stores[0], 1, 3, 2)
    next(iter(first))
    for path in stores:
        assert joined(
            across_ranks([make(path, r, world, workers) for r in range(world)])
        ) == joined(expected)
        resumed = [make(path, rank, world, workers, batch=6) for rank in range(world)]
        for loader in resumed:
            loader.load_state_dict(first.state_dict())
        assert joined(across_ranks(resumed)) == joined(expected[1:])


def test_each_sample_comes_once_per_epoch_and_sorted_shards_are_mixed(stores):
    for source in map(open_dataset, stores):
        identities = {CENTRE(image).numpy().tobytes(): i for i, (image, _) in enumerate(source)}
        loader, orders = Loader(source, CENTRE, 10, shuffle=True), []
        for epoch in (0, 1):
            loader.set_epoch(epoch)
            batches = list(loader)
            orders.append(
                [identities[i.numpy().tobytes()] for images, _ in batches for i in images]
            )
            assert sorted(orders[-1]) == list(range(48)) and len(set(batches[0][1].tolist())) > 1
            assert joined(batches)[1] == source.labels[orders[-1]].tolist()
        assert orders[0] != orders[1]


def test_augmentation_differs_by_epoch_and_seed(photos):
    source, found = open_dataset(photos), set()
    for seed, epoch in ((0, 0), (0, 1), (1, 0)):
        loader = Loader(source, TRAIN, 48, seed=seed)
        loader.set_epoch(epoch)
        found.add(joined(loader)[0])
    assert len(found) == 3


@pytest.mark.parametrize("pipeline", [CENTRE, lambda image: CENTRE(image)])
def test_last_batches_are_short_and_empty_only_when_samples_run_out(photos, pipeline):
    source = open_dataset(photos, "validation")
    loaders = [Loader(source, pipeline, 5, workers=0, rank=rank, world_size=4) for rank in range(4)]
    shapes = [tuple(images.shape) for images, _ in across_ranks(loaders)]
    assert shapes == [(n, 3, 16, 16) for n in (5, 5, 5, 5, 1, 0, 0, 0)]
    assert [len(y) for _, y in Loader(source, pipeline, 5, workers=0, drop_last=True)] == [5] * 4


def test_state_counts_what_was_handed_out_and_survives_set_epoch(photos):
    loader = Loader(open_dataset(photos), TRAIN, 8, shuffle=True)
    loader.set_epoch(3)
    whole = list(loader)
    assert loader.state_dict() == {"epoch": 3, "position": 48}
    loader.load_state_dict({"epoch": 3, "position": 16})
    loader.set_epoch(3)
    iterator = iter(loader)
    assert joined([next(iterator)]) == joined(whole[2:3])
    assert loader.state_dict() == {"epoch": 3, "position": 24}
    assert joined(loader) == joined(whole)
    with pytest.raises(HeadraceError, match="not a place in a dataset of 48"):
        loader.load_state_dict({"epoch": 0, "position": 49})


def test_repeating_a_shuffled_epoch_by_accident_is_pointed_out(photos, caplog):
    loader = Loader(open_dataset(photos), TRAIN, 48, shuffle=True)
    list(loader)
    assert not caplog.text
    list(loader)
    assert "set_epoch" in caplog.text


def test_a_batch_is_the_callers_to_keep_even_through_a_view(photos):
    loader = Loader(open_dataset(photos), get_preprocessing_pipeline(True), 4, shuffle=True)
    kept, addresses = [], []
    for epoch in range(3):
        loader.set_epoch(epoch)
        for i, (images, _) in enumerate(loader):
            addresses.append(images.data_ptr())
            kept += [(images[1].numpy(), images[1].clone())] if i % 3 == 0 else []
    assert all(np.array_equal(view, copy) for view, copy in kept)
    assert len(set(addresses)) < len(addresses)


def usage():
    gc.collect()
    with open("/proc/self/statm") as file:
        megabytes = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    children = len(multiprocessing.active_children())
    return threading.active_count(), len(os.listdir("/proc/self/fd")), children, megabytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_leaving_early_200_times_leaks_nothing(stores):
    loader = Loader(open_dataset(stores[1]), get_preprocessing_pipeline(True), 8, workers=2)
    for attempt in range(220):
        next(iter(loader))
        if attempt == 19:
            before = usage()
    after = usage()
    assert after[:3] <= before[:3] and after[3] - before[3] < 100


def test_close_stops_threads_and_processes_that_are_under_way(photos):
    before = threading.active_count()
    for pipeline in (TRAIN, lambda image: TRAIN(image)):
        with Loader(open_dataset(photos), pipeline, 2, workers=2) as loader:
            iterator = iter(loader)
            next(iterator)
            assert threading.active_count() > before
        assert not multiprocessing.active_children()
        assert not [t for t in threading.enumerate() if t.name.startswith("headrace")]


class Watched(Selection):
    def __init__(self, source, length, on_read):
        super().__init__(source, np.arange(length) % len(source))
        self.on_read = on_read

    def read(self, indices):
        self.on_read(indices)
        return super().read(indices)


@pytest.mark.parametrize("workers", [0, 2])
def test_prefetch_is_bounded_in_bytes(photos, monkeypatch, workers):
    monkeypatch.setattr(threads, "PREFETCH_BYTES", 100 * 3 * 224 * 224)
    seen = []
    source = Watched(open_dataset(photos), 5000, seen.extend)
    iterator = iter(
        Loader(source, get_preprocessing_pipeline(True, eightbit=True), 300, workers=workers)
    )
    next(iterator)
    time.sleep(0.3)
    assert len(seen) == (400 if workers else 300)


@pytest.mark.parametrize("on_damage", ["raise", "skip"])
def test_small_batches_that_are_filled_together_each_answer_for_their_own_images(
    tmp_path, on_damage
):
    write_folder(tmp_path, train=30)
    (tmp_path / "train/ant/train0003.jpg").write_bytes(b"")
    source = open_dataset(tmp_path).subset(np.r_[[0] * 301, 3, [1] * 698])
    sizes = []
    with pytest.raises(CorruptImage) if on_damage == "raise" else contextlib.nullcontext():
        for _, labels in Loader(source, TRAIN, 4, workers=1, on_damage=on_damage):
            sizes.append(len(labels))
    assert sizes == [4] * 75 + ([3] + [4] * 174) * (on_damage == "skip")


def test_slow_storage_is_read_by_more_threads_than_decode(photos):
    readers = set()

    def slowly(indices):
        readers.add(threading.get_ident())
        time.sleep(0.05)

    quick, slow = (Watched(open_dataset(photos), 320, hook) for hook in (len, slowly))
    assert joined(Loader(slow, TRAIN, 16, workers=1)) == joined(Loader(quick, TRAIN, 16, workers=0))
    assert len(readers) > 4


@pytest.mark.parametrize(("stall", "starts_readers"), [(60, False), (0.01, True)])
def test_one_slow_read_starts_readers_only_if_it_stalls(photos, monkeypatch, stall, starts_readers):
    monkeypatch.setattr(threads, "SLOW_READ_SECONDS", 0.05)
    monkeypatch.setattr(threads, "STALL_SECONDS", stall)
    readers = set()

    def slow_at_first(indices):
        time.sleep(0 if readers else 0.1)
        readers.add(threading.get_ident())

    list(Loader(Watched(open_dataset(photos), 320, slow_at_first), TRAIN, 16, workers=1))
    assert (len(readers) > 1) == starts_readers


def noisy(image):
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def test_a_users_transform_is_seeded_per_sample_and_epoch(photos):
    def load(workers, epoch=0, batch=7):
        loader = Loader(open_dataset(photos), noisy, batch, workers=workers)
        loader.set_epoch(epoch)
        return torch.cat([values for values, _ in loader])

    before = torch.get_rng_state(), random.getstate()
    first = load(0)
    assert torch.equal(first, load(2, batch=20))
    assert len(torch.cat([first, load(2, epoch=1)]).unique()) == 2 * 48 * 3
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_a_users_transform_runs_in_processes_without_shared_memory(photos, monkeypatch):
    def refuse(*arguments):
        raise OSError("No space left on device")

    for method in ("_share_fd_cpu_", "_share_filename_cpu_", "_new_shared"):
        monkeypatch.setattr(torch.UntypedStorage, method, refuse)
    plain = transforms.Compose([transforms.CenterCrop(20), transforms.ToTensor()])
    source = open_dataset(photos)
    loader = Loader(source, lambda image: (plain(image), os.getpid()), 48, workers=2)
    (images, pids), _ = next(iter(loader))
    assert torch.equal(images, torch.stack([plain(image) for image, _ in source]))
    assert len(set(pids.tolist()) - {os.getpid()}) == 2


def test_results_of_unequal_sizes_get_a_sentence(photos):
    with pytest.raises(HeadraceError, match="tensors of one size"):
        list(Loader(open_dataset(photos), transforms.ToTensor(), 4, workers=0))


def test_a_source_works_in_torchs_own_loader_and_pickles_small(stores):
    for path in stores:
        source = open_dataset(path, transform=CENTRE)
        copy = pickle.loads(pickle.dumps(source))
        plain = torch.utils.data.DataLoader(copy, 10, num_workers=1)
        assert joined(plain) == joined(Loader(source, CENTRE, 10))
        assert len(pickle.dumps(source)) < 3000


def test_a_script_needs_no_main_guard(tmp_path):
    write_shards(tmp_path / "shards", "webdataset", (4, 4, 4))
    script = tmp_path / "script.py"
    script.write_text(
        "import headrace\nprint('start')\nsource = headrace.open_dataset('shards')\n"
        "pipeline = headrace.get_preprocessing_pipeline(True)\n"
        "loader = headrace.Loader(source, pipeline, 5, workers=2)\n"
        "print(sum(len(labels) for _, labels in loader))\n"
        "left_open = iter(loader); next(left_open)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("start\n12\n", "")


@pytest.fixture
def corrupt(tmp_path):
    write_folder(tmp_path, train=30, validation=9)
    for file in ("train/ant/train0003.jpg", "validation/ant/validation0001.jpg"):
        (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:900])
    return tmp_path


@pytest.mark.parametrize("pipeline", [CENTRE, lambda image: CENTRE(image)])
def test_a_corrupt_image_is_fatal_replaced_or_skipped(corrupt, pipeline, caplog):
    source = open_dataset(corrupt)
    with pytest.raises(HeadraceError, match=r"train0003\.jpg.*Remove or replace"):
        list(Loader(source, pipeline, 8, workers=0))
    sound = {CENTRE(source[i][0]).numpy().tobytes(): source[i][1] for i in range(30) if i != 3}

    skipping = Loader(source, pipeline, 30, workers=0, on_damage="skip")
    assert joined(skipping) == (b"".join(sound), list(sound.values())) and skipping.skipped == 1

    runs = [
        list(Loader(source, pipeline, n, workers=w, on_damage="replace"))
        for n, w in ((30, 0), (4, 2))
    ]
    assert joined(runs[0]) == joined(runs[1])
    images, labels = runs[0][0]
    assert sound[images[3].numpy().tobytes()] == labels[3]
    assert "Replacing" in caplog.text and "train0003.jpg" in caplog.text


def test_too_many_corrupt_images_stop_the_run(corrupt):
    for file in list(corrupt.glob("train/bee/*"))[:4]:
        file.write_bytes(b"")
    with pytest.raises(HeadraceError, match=r"3 of 30 images are unreadable.*max_damaged \(5"):
        list(Loader(open_dataset(corrupt), TRAIN, 8, on_damage="replace"))


def test_get_data_replaces_in_training_and_skips_in_validation(corrupt, caplog):
    config = headrace.load_config(data_path=corrupt, image_size=16, micro_batch_size=5)
    with caplog.at_level(logging.WARNING):
        assert len(joined(headrace.get_data(config))[1]) == 30
        assert len(joined(headrace.get_data(config, train=False, return_remaining=True))[1]) == 8
    strict = headrace.load_config(data_path=corrupt, micro_batch_size=5, max_damaged=0)
    with pytest.raises(HeadraceError, match=r"train0003\.jpg"):
        list(headrace.get_data(strict))


def test_get_data_deals_micro_batches_unevenly_from_one_order(photos, monkeypatch):
    geometry = {"micro_batch_size": 5, "gradient_accumulation": 1, "replicas": 3}
    config = headrace.load_config(data_path=photos, image_size=16, **geometry)
    alone = list(headrace.get_data(config, async_dataloader=False))
    assert [len(labels) for _, labels in alone] == [15] * 3
    assert [len(y) for _, y in headrace.get_data(config, return_remaining=True)] == [15, 15, 15, 3]
    loaders = []
    for rank in "01":
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", rank)
        loaders.append(headrace.get_data(config))
    batches = across_ranks(loaders)
    assert [len(labels) for _, labels in batches] == [10, 5] * 3 and joined(batches) == joined(
        alone
    )


@pytest.mark.parametrize("data", ["generated", "synthetic", "real"])
def test_synthetic_data_has_the_stated_length(data):
    settings = {"replicas": 1, "gradient_accumulation": 2, "iterations": 3}
    config = headrace.load_config("resnet50_pod16", data=data, **settings)
    batches = list(headrace.get_data(config))
    assert [(x.shape, x.dtype) for x, _ in batches] == [((36, 3, 224, 224), torch.uint8)] * 3
    assert len(set(joined(batches)[1])) > 50 and not torch.equal(batches[0][0], batches[1][0])


def test_get_data_for_fine_tuning_gives_centre_crops_of_the_training_set(photos):
    config = headrace.load_config(
        data_path=photos, image_size=16, micro_batch_size=48, normalization_location="host"
    )
    images, _ = next(iter(headrace.get_data(config, fine_tuning=True)))
    plain = get_preprocessing_pipeline(False, 16)
    expected = {plain(image).numpy().tobytes() for image, _ in open_dataset(photos)}
    assert {image.numpy().tobytes() for image in images} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"rank": 2, "world_size": 2}, "rank=2"),
        ({"batch_size": 49, "drop_last": True}, "49 is larger than the 48"),
        ({"on_damage": "ignore"}, "raise, replace, skip"),
    ],
)
def test_bad_arguments_are_named(photos, options, message):
    with pytest.raises(HeadraceError, match=message):
        Loader(open_dataset(photos), TRAIN, **options)


@pytest.mark.parametrize(("name", "value"), [("batch_size", 8.0), ("seed", None), ("rank", "0")])
def test_an_argument_of_the_wrong_type_is_named(photos, name, value):
    pipeline = headrace.get_preprocessing_pipeline(True, 8)
    with pytest.raises(headrace.HeadraceError, match=f"{name} must be a whole number"):
        headrace.Loader(headrace.open_dataset(photos), pipeline, **{name: value})


def test_get_data_says_how_to_load_a_recipe():
    with pytest.raises(headrace.HeadraceError, match="load_config"):
        headrace.get_data("quickstart")


def test_a_transform_that_will_not_run_is_mentioned(photos, caplog):
    source = headrace.open_dataset(photos, transform=np.asarray)
    headrace.Loader(source, headrace.get_preprocessing_pipeline(True, 8))
    assert "not its source's transform" in caplog.text
