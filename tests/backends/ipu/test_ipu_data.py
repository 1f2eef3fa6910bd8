"""get_data through PopTorch's loader, against the loader of the other devices."""

import collections
import os
import shutil
import signal

import pytest
import torch
from datasets_for_tests import write_folder
from ipu_for_tests import TINY, standin, trainer, weight_gap  # noqa: F401

import headrace


@pytest.fixture
def config(photos):
    return headrace.load_config(**{**TINY, "data_path": str(photos), "workers": 2})


def options(poptorch, iterations=1, replicas=2, accumulation=3, instance=(0, 1)):
    opts = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    opts.Training.gradientAccumulation(accumulation)
    opts.Distributed.configureProcessId(*instance)
    return opts


def epoch_of(loader, epoch=0):
    """The batches are joined only at the end, by when a reused buffer would show."""
    loader.set_epoch(epoch)
    return [torch.cat(parts) for parts in zip(*list(loader))]


def same(first, second):
    return len(first) == len(second) == 2 and all(map(torch.equal, first, second))


@pytest.mark.parametrize("asynchronous", [True, False])
def test_epochs_in_any_order_are_those_of_any_device(poptorch, config, asynchronous):
    plain = headrace.get_data(config)
    opts = options(poptorch, iterations=2)
    with headrace.get_data(config, opts, async_dataloader=asynchronous) as loader:
        assert (len(loader), loader.combinedBatchSize) == (2, 24)
        for epoch in (0, 1, 7):
            found = epoch_of(loader, epoch)
            assert same(found, epoch_of(plain, epoch)) and found[0].dtype == torch.uint8
    mode = "AsyncRebatched" if asynchronous else "Sync"
    made = [(each.mode.name, each.num_workers) for each in poptorch._loader.created]
    assert made == [(mode, 2 * asynchronous)] * 2


@pytest.mark.slow
def test_the_state_moves_between_an_ipus_loader_and_another(poptorch, config):
    images, labels = epoch_of(headrace.get_data(config), 3)
    with headrace.get_data(config, options(poptorch)) as loader:
        loader.set_epoch(3)
        next(iter(loader))
        assert loader.state_dict() == {"epoch": 3, "position": 12}
        loader.load_state_dict({"epoch": 3, "position": 5})
        assert same(epoch_of(loader, 3), [images[5:41], labels[5:41]])
        assert same(epoch_of(loader, 4), epoch_of(headrace.get_data(config), 4))


def test_instances_share_each_update_and_make_equally_many_calls(poptorch, config):
    images, _ = epoch_of(headrace.get_data(config, train=False, return_remaining=True))
    shares = []
    for index in (0, 1):
        opts = options(poptorch, 2, 2, 1, (index, 2))
        shares.append([each for each, _ in headrace.get_data(config, opts, False, False, True)])
    assert [[len(batch) for batch in share] for share in shares] == [[8, 4], [8, 1]]
    assert torch.equal(torch.cat(shares[0]), images[[*range(4), *range(8, 12), *range(16, 20)]])
    assert torch.equal(torch.cat(shares[1]), images[[*range(4, 8), *range(12, 16), 20]])


@pytest.mark.parametrize(
    ("shape", "stated", "mode", "size"),
    [
        ((1, 1, 1, (0, 1)), None, "Async", 1),
        ((2, 2, 3, (0, 1)), None, "AsyncRebatched", 12),
        ((1, 4, 300, (1, 2)), None, "AsyncRebatched", 512),
        ((1, 2, 1, (0, 4)), None, "AsyncRebatched", 1),
        ((2, 2, 3, (0, 1)), 5, "AsyncRebatched", 5),
        ((2, 2, 3, (0, 1)), 99, "AsyncRebatched", 12),
    ],
)
def test_the_rebatch_size(poptorch, shape, stated, mode, size):
    settings = {"data": "generated", "iterations": 3, "image_size": 8, "micro_batch_size": 1}
    config = headrace.load_config(**settings, workers=0, dataloader_rebatch_size=stated)
    with headrace.get_data(config, options(poptorch, *shape)) as loader:
        assert [len(labels) for _, labels in loader] == [shape[0] * shape[1] * shape[2]] * 3
    (made,) = poptorch._loader.created
    assert (made.mode.name, made.worker_batch_size) == (mode, size)


def test_halves_are_normalised_on_the_host_where_asked(poptorch, photos):
    asked = {"eight_bit_io": False, "normalization_location": "host", "precision": "16.16"}
    config = headrace.load_config(**TINY, **asked, data_path=str(photos))
    found = epoch_of(headrace.get_data(config, options(poptorch), True, False, fine_tuning=True))
    assert same(found, epoch_of(headrace.get_data(config, fine_tuning=True)))
    assert found[0].dtype == torch.half and found[0].min() < 0


@pytest.fixture
def corrupt(tmp_path):
    root = write_folder(tmp_path / "corrupt", train=24, validation=7)
    for split in ("train", "validation"):
        (root / split / "ant" / f"{split}0001.jpg").write_bytes(b"not an image")
    return root


def test_a_corrupt_image_is_named_once_and_counted(poptorch, train, corrupt):
    train("cpu", data_path=corrupt)
    outcome = train("ipu", None, "--json", data_path=corrupt, workers=1)
    assert outcome.err.count("train0001.jpg") == outcome.err.count("validation0001.jpg") == 1
    assert [outcome.json["validation"][key] for key in ("samples", "skipped")] == [6, 1]
    assert weight_gap("cpu", "ipu") < 1e-4


@pytest.mark.slow
def test_a_fatal_image_is_named_and_the_workers_end(poptorch, train, corrupt):
    error = train("ipu", data_path=corrupt, workers=1, max_damaged=0, status=1).err
    assert "error: Cannot use" in error and "train0001.jpg" in error
    assert [loader.process.is_alive() for loader in poptorch._loader.created] == [False]


def test_a_workers_error_arrives_in_its_own_words(poptorch, tmp_path):
    root = write_folder(tmp_path / "vanishing", train=12)
    loader = headrace.get_data(headrace.load_config(**TINY, data_path=str(root)), options(poptorch))
    for file in root.glob("train/*/*.jpg"):
        file.write_bytes(b"not an image")
    with loader, pytest.raises(headrace.HeadraceError, match="in a row are unreadable"):
        list(loader)


@pytest.mark.slow
def test_the_loading_process_leaves_a_stop_to_the_trainer_and_its_death_is_explained(
    poptorch, config
):
    with headrace.get_data(config, options(poptorch)) as loader:
        epoch_of(loader)
        process = poptorch._loader.created[0].process
        assert os.getpgid(process.pid) != os.getpgid(0)
        os.kill(process.pid, signal.SIGUSR1)
        assert len(epoch_of(loader, 1)[1]) == 48
        os.killpg(process.pid, signal.SIGKILL)
        with pytest.raises(headrace.HeadraceError, match=r"loading process stopped.*lower workers"):
            epoch_of(loader, 2)


def test_the_loader_needs_no_fork_server_which_a_sigterm_to_the_group_would_end(poptorch, config):
    with headrace.get_data(config, options(poptorch)) as loader:
        next(iter(loader))
    asked = poptorch._loader.created[0].async_options["sharing_strategy"]
    assert asked == poptorch.SharingStrategy.SharedMemory


def test_too_little_shared_memory_is_found_first(poptorch, config, monkeypatch):
    usage = collections.namedtuple("usage", "free")(1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(headrace.HeadraceError, match="--shm-size"):
        list(headrace.get_data(config, options(poptorch)))


def test_opts_of_another_kind_are_refused(poptorch, config):
    with pytest.raises(headrace.HeadraceError, match=r"poptorch\.Options, not dict"):
        headrace.get_data(config, {})
