"""Parquet files give the bytes that their writer was given, however it stored them."""

import pickle
import random
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from datasets_for_tests import CLASSES, samples, write_parquet
from runs_for_tests import epoch_of

import headrace
from headrace import HeadraceError, open_dataset
from headrace.errors import CorruptImage

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

PLAIN = {"compression": "none", "use_dictionary": False}
SMALL_PAGES = {"data_page_size": 2000, "write_batch_size": 2}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))


def jpegs(count):
    return [jpeg for _, _, jpeg in samples("train", count)]


def write_rows(images, field=None, row_group_size=10, **options):
    schema = arrow.schema([field or ("image", arrow.binary()), ("label", arrow.int64())])
    table = arrow.table({"image": images, "label": [n % 3 for n in range(len(images))]}, schema)
    parquet.write_table(table, "train.parquet", row_group_size, **options)
    return "train.parquet"


def stored(source):
    found = source.read(np.arange(len(source))[::-1])[::-1]
    return [None if isinstance(each, CorruptImage) else bytes(each) for each in found]


def decoded_row_groups():
    return len(list(Path("cache/remote").glob("*/" + "[0-9a-f]" * 16)))


def test_what_datasets_writes_gives_the_folders_batches_with_no_copy(tmp_path, photos):
    folder = write_parquet(tmp_path / "set", train=48, validation=21, test=5)
    for _ in range(2):
        source = open_dataset(folder)
        found, expected = epoch_of(source, workers=2), epoch_of(open_dataset(photos))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert source.classes == list(CLASSES)
    assert list(headrace.check(folder)["splits"]) == ["train", "validation"]
    assert decoded_row_groups() == 0


@pytest.mark.parametrize("is_nullable", [True, False])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    ("options", "is_in_place"),
    [
        (PLAIN, True),
        ({**PLAIN, **SMALL_PAGES, "write_page_checksum": True}, True),
        ({**PLAIN, **SMALL_PAGES, "write_statistics": False, "write_page_index": True}, True),
        ({**PLAIN, "column_encoding": {"image": "DELTA_LENGTH_BYTE_ARRAY"}}, False),
        ({**PLAIN, "compression": "zstd"}, False),
        ({"compression": "none"}, False),
        ({}, False),
    ],
)
def test_only_plain_pages_are_read_in_place(options, is_in_place, version, is_nullable):
    images, field = jpegs(25), arrow.field("image", arrow.binary(), is_nullable)
    source = open_dataset(write_rows(images, field, data_page_version=version, **options))
    assert stored(source) == stored(pickle.loads(pickle.dumps(source))) == images
    assert decoded_row_groups() == (0 if is_in_place else 3)


@pytest.mark.parametrize("options", [{}, PLAIN])
@pytest.mark.parametrize("kind", ["binary", "large_binary"])
@pytest.mark.parametrize("in_struct", [False, True])
def test_rows_keep_their_bytes_among_rows_that_have_none(kind, in_struct, options):
    a, b, c, d = jpegs(4)
    images = [a, None, b, None, None, None, c, b"", d]
    cells, cell_type = images, getattr(arrow, kind)()
    if in_struct:
        cells = [None if row == 1 else {"bytes": image} for row, image in enumerate(images)]
        cell_type = arrow.struct([("path", arrow.string()), ("bytes", cell_type)])
    file = write_rows(cells, ("image", cell_type), 3, **options)
    for settings in ({"cache_size": 1}, {}, {}):
        source = open_dataset(file, **settings)
        assert stored(source) == stored(source) == [image or None for image in images]


def test_images_that_begin_alike_and_have_one_size_keep_their_own_bytes():
    images = [bytes(40) + bytes([n % 5]) for n in range(25)]
    assert stored(open_dataset(write_rows(images, **PLAIN, **SMALL_PAGES))) == images
    assert decoded_row_groups() == 0


def test_padding_after_a_pages_values_is_not_taken_for_its_null_rows():
    """fastparquet ends each page with zeros, and each four of them look like an empty value."""
    a, b = jpegs(2)
    options = {**PLAIN, "write_statistics": False, "data_page_version": "1.0"}
    file = Path(write_rows([a, b, b"", b"", None], **options))
    four_then_a_null = b"\2\0\0\0\3\x0f"
    data = file.read_bytes().replace(four_then_a_null, b"\2\0\0\0\3\x0a", 1)
    # Five rows need five values for the page to seem full, so the last image gives up four bytes.
    shorter = len(b[:-4]).to_bytes(4, "little") + b[:-4] + bytes(4)
    file.write_bytes(data.replace(len(b).to_bytes(4, "little") + b, shorter))
    expected = parquet.read_table(file)["image"].to_pylist()
    assert stored(open_dataset(file)) == expected == [None, a, None, b[:-4], None]


@pytest.mark.parametrize("options", [{}, PLAIN])
def test_a_file_that_is_written_again_is_an_error_and_then_opens_anew(options):
    images = jpegs(12)
    source = open_dataset(write_rows(images, **options), cache_size=1)
    file = write_rows(images[::-1], **options)
    with pytest.raises(HeadraceError, match="has changed"):
        stored(source)
    source = open_dataset(file)
    assert stored(source) == images[::-1]


def test_a_file_that_goes_missing_is_no_corrupt_image():
    source = open_dataset(write_rows(jpegs(12), **PLAIN))
    Path("train.parquet").unlink()
    with pytest.raises(HeadraceError, match=r"Cannot read .*train\.parquet"):
        epoch_of(source, on_damage="skip")


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_corrupt_pages_are_refused_or_give_each_row_its_own_bytes(version):
    """The values are short, so that most changes fall on headers and lengths."""
    values = [bytes([n]) * 6 for n in range(1, 13)]
    options = {**PLAIN, "data_page_size": 20, "write_batch_size": 3, "data_page_version": version}
    file, chance = Path(write_rows(values, row_group_size=12, **options)), random.Random(0)
    chunk, sound = parquet.read_metadata(file).row_group(0).column(0), file.read_bytes()
    refusals = 0
    for _ in range(150):
        data = bytearray(sound)
        data[chunk.data_page_offset + chance.randrange(chunk.total_compressed_size)] ^= 0x81
        file.write_bytes(data)
        try:
            found = stored(open_dataset(file))
        except HeadraceError as error:
            assert "is corrupt" in str(error)
            refusals += 1
        else:
            assert all(new is None or new.count(old[0]) >= 5 for new, old in zip(found, values))
    assert 20 < refusals < 130


def test_columns_are_chosen_as_a_tables_are():
    columns = {"photo": jpegs(4), "class": list("abab"), "species": list("xxyy")}
    parquet.write_table(arrow.table(columns), "train.parquet")
    with pytest.raises(HeadraceError, match=r"could be in column class, species.*label_column"):
        open_dataset("train.parquet")
    for given in ("Species", 3):
        assert open_dataset("train.parquet", label_column=given).labels.tolist() == [0, 0, 1, 1]


def test_numeric_columns_are_regression_targets():
    columns = {"image": jpegs(3), "id": [7, 8, 9], "age": [-1, 0.1, 1e-9], "kg": ["1,5", "2", "3"]}
    parquet.write_table(arrow.table(columns), "train.parquet")
    parquet.write_table(arrow.table({"image": jpegs(2)}), "test.parquet")
    source = open_dataset(".", task="regression")
    assert (source.classes, source.labels.tolist()) == (["age"], [[-1], [0.1], [1e-9]])
    source = open_dataset(".", task="regression", label_column="kg,id")
    assert (source.task, source.labels.tolist()) == ("regression", [[1.5, 7], [2, 8], [3, 9]])
    with pytest.raises(HeadraceError, match="--task regression"):
        open_dataset(".", label_column="age,id")
    for cell, problem in ((None, "blank"), (float("nan"), "'nan'")):
        parquet.write_table(arrow.table({**columns, "age": [1.0, cell, 2.0]}), "train.parquet")
        with pytest.raises(HeadraceError, match=rf"train\.parquet, row 1, column age is {problem}"):
            open_dataset(".", task="regression")


@pytest.mark.slow
def test_a_row_group_may_hold_over_2_gib():
    """The writer holds each large image once, and the file is small."""
    images = [bytes([1]) * (60 << 20), bytes([2]) * (60 << 20), *jpegs(1)]
    cells, labels = [arrow.array([{"bytes": image}]) for image in images], [0, 1] * 18 + [2]
    table = arrow.table({"image": arrow.chunked_array([cells[n] for n in labels]), "label": labels})
    parquet.write_table(table, "train.parquet", use_dictionary=False, write_statistics=False)
    assert parquet.read_metadata("train.parquet").row_group(0).total_byte_size > 1 << 31
    source = open_dataset("train.parquet", cache_size=1)
    assert [bytes(each) for each in source.read(np.array([0, 35, 36]))] == images


def test_a_row_group_that_is_too_large_for_an_array_or_for_memory_is_not_corrupt(monkeypatch):
    """As where a dictionary hides its size."""
    images, overflow = jpegs(12), Mock(side_effect=arrow.ArrowInvalid("offset overflow"))
    file = write_rows(images)
    monkeypatch.setattr(parquet.ParquetFile, "read_row_group", overflow)
    assert stored(open_dataset(file, cache_size=1)) == stored(open_dataset(file)) == images
    no_memory = Mock(side_effect=arrow.ArrowMemoryError("malloc failed"))
    monkeypatch.setattr(parquet.ParquetFile, "iter_batches", no_memory)
    with pytest.raises(HeadraceError, match="does not fit in memory"):
        stored(open_dataset(write_rows(images[1:])))
