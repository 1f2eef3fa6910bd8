"""CIFAR's archives and folders."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import torchvision
from datasets_for_tests import (
    Trap,
    cifar_files,
    contents,
    tar_of,
    write,
)

import headrace
from headrace import HeadraceError, open_dataset


@pytest.mark.parametrize(("hundred", "protocol"), [(False, 2), (True, 2), (False, 5)])
def test_cifar_archives_and_folders_read_as_torchvision_reads_them(
    tmp_path, hundred, protocol, monkeypatch
):
    files = cifar_files(hundred, protocol)
    for name, data in files.items():
        write(tmp_path / "unpacked" / name, data)
    archive = f"cifar-{100 if hundred else 10}-python.tar.gz"
    write(tmp_path / "packed" / archive, gzip.compress(tar_of(files.items())))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    kind = torchvision.datasets.CIFAR100 if hundred else torchvision.datasets.CIFAR10
    for split in ("train", "validation"):
        theirs = kind(str(tmp_path / "unpacked"), train=split == "train")
        for path in ("unpacked", "packed", f"packed/{archive}"):
            source = open_dataset(path, split)
            assert source.classes == theirs.classes
            assert contents(source) == [
                (y, x.tobytes()) for x, y in zip(theirs.data, theirs.targets)
            ]


def test_cifars_binary_version(tmp_path):
    write(tmp_path / "cifar-100-binary/fine_label_names.txt", "ant\nbee\ncat\n\n")
    write(
        tmp_path / "cifar-100-binary/train.bin",
        bytes([9, 2, *[10] * 1024, *[20] * 1024, *[30] * 1024]),
    )
    image, label = open_dataset(tmp_path)[0]
    assert (image.getpixel((5, 7)), label) == ((10, 20, 30), 2)


@pytest.mark.parametrize("payload", [Trap(), {"data": np.array([None]), "labels": [0]}])
def test_a_cifar_file_cannot_run_code(tmp_path, payload):
    files = {**cifar_files(False), "cifar-10-batches-py/data_batch_3": pickle.dumps(payload)}
    write(tmp_path / "cifar-10-python.tar.gz", gzip.compress(tar_of(files.items())))
    with pytest.raises(HeadraceError, match=r"data_batch_3.*not a CIFAR file"):
        open_dataset(tmp_path)
    assert not Path("sprung").exists()


def test_cifar_is_downloaded_only_if_absent(tmp_path, monkeypatch):
    asked = []

    def download_url(url, root, filename, md5):
        asked.append(url)
        write(Path(root, filename), gzip.compress(tar_of(cifar_files(False).items())))
        if len(asked) == 1:
            raise OSError("Network is unreachable")

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", download_url)
    config = headrace.load_config("cifar10", data_path=tmp_path / "new", micro_batch_size=20)
    with pytest.raises(HeadraceError, match=r"Cannot download.*unreachable.*--data-path"):
        headrace.get_data(config)
    for _ in range(2):
        assert next(iter(headrace.get_data(config)))[0].shape == (20, 3, 32, 32)
    assert asked == [torchvision.datasets.CIFAR10.url] * 2
