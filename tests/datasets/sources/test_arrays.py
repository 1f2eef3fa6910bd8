"""Images in arrays: NumPy's, HDF5, idx, and pixels in a CSV."""

import gzip
import io
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import Trap, picture, table, tar_of, write
from PIL import Image
from runs_for_tests import quick

import headrace
from headrace import HeadraceError, open_dataset

COLOUR = np.stack([picture(n, (12, 10)) for n in range(9)])
COLOUR[:, 0, :2] = [[0], [255]]
GREY = np.ascontiguousarray(COLOUR[:, :, :10, 0])
LABELS = np.arange(9) % 3
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))


def holds(source, pixels, labels):
    found = np.stack([source[n][0] for n in range(len(source))])
    expected = pixels if pixels.ndim == 4 else pixels[..., None].repeat(3, axis=3)
    names = [source.classes[label] for label in source.labels]
    return np.array_equal(found, expected) and names == list(map(str, labels))


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + np.uint8(array).tobytes()
    )


def write_hdf5(path, options, **arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)


@pytest.mark.parametrize(
    ("stored", "pixels"),
    [
        (COLOUR, COLOUR),
        (COLOUR.transpose(0, 3, 1, 2), COLOUR),
        (np.asfortranarray(COLOUR), COLOUR),
        (COLOUR / 255, COLOUR),
        (GREY, GREY),
        (GREY[:, None], GREY),
        (GREY.reshape(9, -1), GREY),
        (GREY.astype(">u2") * 257, GREY),
    ],
    ids=lambda array: f"{array.shape} {array.dtype}",
)
def test_arrays_of_any_layout_give_the_same_images(stored, pixels):
    np.savez("a.npz", x=stored, y=LABELS)
    np.save(write(Path("set/X.npy"), b""), stored)
    np.save("set/Y.npy", np.eye(3)[LABELS])
    for path in ("a.npz", "set", "set/X.npy"):
        assert holds(open_dataset(path), pixels, LABELS)
    assert not list(Path("cache").rglob("*.shard")), "both are mapped where they lie"


def test_splits_share_their_classes_and_a_source_travels_without_its_pixels():
    big = np.zeros((9, 99, 99), np.uint8)
    arrays = {"train_images": big, "train_labels": LABELS[:, None], "Xtest": big}
    np.savez_compressed("a.npz", **arrays, val_images=GREY[:2], val_labels=[[2], [2]])
    source = pickle.loads(pickle.dumps(open_dataset("a.npz", "validation")))
    assert source.labels.tolist() == [2, 2] and holds(source, GREY[:2], [2, 2])
    source = open_dataset("a.npz")
    assert source[0] and len(pickle.dumps(source)) < big.nbytes / 10
    with pytest.raises(HeadraceError, match="have no labels"):
        open_dataset("a.npz", "test")


def test_names_flags_and_numbers_as_labels():
    names, flags = np.array(["cat", "dog", "ant"]), np.arange(9)[:, None] >> np.arange(3) & 1
    np.savez("named.npz", images=GREY, labels=names[LABELS])
    np.savez("listed.npz", images=GREY, labels=LABELS * 1.0, class_names=names, ids=np.arange(9))
    for path in ("named.npz", "listed.npz"):
        assert holds(open_dataset(path), GREY, names[LABELS])
    np.savez("a.npz", images=GREY, masks=GREY // 128, findings=flags, ages=flags * 2.5)
    with pytest.raises(HeadraceError, match=r"could be .*ages.*findings.*label_column"):
        open_dataset("a.npz")
    assert np.array_equal(open_dataset("a.npz", label_column="findings").labels, flags)
    measured = open_dataset("a.npz", label_column="ages", task="regression")
    assert np.array_equal(measured.labels, flags * 2.5)


def test_splits_in_camel_case_or_in_an_array_of_their_own():
    np.savez("a.npz", trainX=GREY[:6], trainY=LABELS[:6], testX=GREY[6:], testY=LABELS[6:])
    np.savez("b.npz", images=GREY, grade=LABELS, split=["train"] * 6 + ["Test"] * 3)
    for path in ("a.npz", "b.npz"):
        assert holds(open_dataset(path), GREY[:6], LABELS[:6])
        assert holds(open_dataset(path, "test"), GREY[6:], LABELS[6:])


def test_label_column_is_first_a_word_of_the_arrays_own_name():
    np.savez("age.npz", images=GREY, age=LABELS + 20, stage=LABELS + 1, label=LABELS)
    assert holds(open_dataset("age.npz", label_column="age"), GREY, LABELS + 20)


def test_an_array_with_no_labels_is_for_predict(cli):
    np.savez("a.npz", x=GREY, y=LABELS)
    np.save("new.npy", GREY[:4])
    run = headrace.fit(**quick("a.npz", epochs=1))
    cli("predict", "--checkpoint", run.path, "new.npy", "--split", "test", "--sort-into", "sorted")
    assert len(list(Path("sorted").rglob("*.png"))) == 4
    np.savez("new.npz", GREY[:3])
    assert (
        len(cli("predict", "--checkpoint", run.path, "new.npz", "--json").json["predictions"]) == 3
    )
    with pytest.raises(HeadraceError, match="have no labels"):
        open_dataset("new.npy")


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "chunks": True}], ids=str)
def test_hdf5_in_one_file_or_several(options):
    names = np.array([b"ant", b"bee", b"cat"])
    groups = {"train/images": COLOUR, "train/labels": LABELS, "classes": names.astype(object)}
    write_hdf5("a.h5", options, **groups, **{"test/images": COLOUR[:2], "test/labels": [1, 1]})
    assert holds(open_dataset("a.h5"), COLOUR, names.astype(str)[LABELS])
    assert holds(open_dataset("a.h5", "test"), COLOUR[:2], ["bee"] * 2)
    Path("pcam").mkdir()
    write_hdf5("pcam/split_train_x.h5", options, x=COLOUR)
    write_hdf5("pcam/split_train_y.h5", options, y=LABELS.reshape(9, 1, 1, 1))
    assert holds(open_dataset("pcam"), COLOUR, LABELS)


def test_mnists_files_packed_unpacked_or_both():
    arrays = {"train-images-idx3": GREY, "train-labels-idx1": LABELS}
    arrays.update({"t10k-images-idx3": GREY[3:], "t10k-labels-idx1": LABELS[3:]})
    for stem, array in arrays.items():
        for folder in ("packed", "both/MNIST/raw"):
            write(Path(folder, f"{stem}-ubyte.gz"), gzip.compress(idx(array)))
        for name in (f"both/MNIST/raw/{stem}", f"kaggle/{stem.replace('-idx', '.idx')}"):
            write(Path(f"{name}-ubyte"), idx(array))
        write(Path(f"kaggle/{stem}-ubyte/{stem}-ubyte"), idx(array))
    write(Path("a.tar"), tar_of((f"{stem}-ubyte", idx(array)) for stem, array in arrays.items()))
    for path in ("packed", "both", "kaggle", "a.tar"):
        assert holds(open_dataset(path), GREY, LABELS)
        assert holds(open_dataset(path, "test"), GREY[3:], LABELS[3:])
    write(Path("packed/train-images-idx3-ubyte.gz"), gzip.compress(idx(GREY)[:-1]))
    with pytest.raises(HeadraceError, match="cut short"):
        open_dataset("packed")


FLAT = GREY.reshape(9, -1).tolist()
PIXELS = [f"pixel{n}" for n in range(100)]


@pytest.mark.parametrize(
    "text",
    [
        table([("label", *PIXELS), *((c, *row) for c, row in zip(LABELS, FLAT))]),
        table(
            [("Digits",), (), (*PIXELS, "kind"), *((*row, c) for c, row in zip(LABELS, FLAT))], ";"
        ),
        table((c, *row) for c, row in zip(LABELS, FLAT)),
        table([("pixels", "emotion"), *((str(row), c) for c, row in zip(LABELS, FLAT))]),
        table((c, *row, "") for c, row in zip(LABELS, FLAT)),
        table(
            [("label", *PIXELS), *((c, *map("{},0".format, r)) for c, r in zip(LABELS, FLAT))], ";"
        ),
    ],
    ids=["kaggle", "title and semicolons", "no header", "one cell", "padded", "decimal commas"],
)
def test_pixels_in_a_csv(text):
    write(Path("set/train.csv"), text)
    write(Path("set/test.csv"), table([PIXELS, *FLAT]))
    write(Path("set/sample_submission.csv"), "ImageId,Label\n1,0\n")
    assert holds(open_dataset("set"), GREY, LABELS)
    write(Path("set/train.csv"), text.replace("255", "white", 2).replace("white", "255", 1))
    assert headrace.check("set")["problems"]


def test_labels_beside_pixels_in_another_case_or_in_the_last_column():
    names = ["cat", "dog", "ant"] * 3
    write(Path("a.csv"), table((c, *row) for c, row in zip(["Cat", *names[1:]], FLAT)))
    assert holds(open_dataset("a.csv"), GREY, names)
    write(Path("b.csv"), table((*row, c) for c, row in zip(LABELS, FLAT)))
    assert "add a header" in open_dataset("b.csv").notes[0]


def test_what_cannot_be_read_is_named_and_nothing_is_unpickled():
    np.savez("objects.npz", x=GREY, y=np.array([Trap()] * 9))
    np.savez("volumes.npz", x=np.zeros((9, 20, 20, 20), "u1"), y=LABELS)
    np.savez("unequal.npz", x=GREY, y=LABELS[1:])
    for name, words in {
        "objects": "never unpickled",
        "volumes": "volumes",
        "unequal": "N labels",
    }.items():
        with pytest.raises(HeadraceError, match=words):
            open_dataset(f"{name}.npz")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("kind", ["npz", "idx", "h5"])
def test_a_bomb_is_refused_before_it_is_unpacked(kind):
    shape, header, path = (9, 40_000, 40_000), io.BytesIO(), write(Path(f"set/x.{kind}"), b"")
    np.save("set/y.npy", LABELS)
    if kind == "npz":
        fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", header.getvalue() + bytes(1 << 20))
    elif kind == "idx":
        write(path, gzip.compress(struct.pack(">HBB3I", 0, 8, 3, *shape) + bytes(1 << 20)))
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("x", shape, "u1", compression="gzip")
    with pytest.raises(HeadraceError, match="over 200 times"):
        open_dataset("set")


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 257])
def test_an_array_trains_predicts_and_packs_as_its_files_do(scale):
    pixels = np.stack([picture(n, (32, 32)).convert("L") for n in range(18)])
    np.savez("a.npz", x=pixels * np.min_scalar_type(scale).type(scale), y=np.arange(18) // 6)
    for n, image in enumerate(pixels):
        Image.fromarray(image).save(write(Path(f"set/{n // 6}/{n:02}.png"), b""))
    headrace.pack("a.npz", "packed")
    runs = [headrace.fit(**quick(p, f"runs/{p}", epochs=1)) for p in ("set", "a.npz", "packed")]
    answers = [headrace.load_model(run.path).predict(["set/0/00.png"]) for run in runs]
    assert np.array_equal(answers[0], answers[1]) and np.array_equal(answers[0], answers[2])


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_as_debian_installs_it():
    source = open_dataset(FASHION, "test")
    stored = gzip.decompress((FASHION / "t10k-images-idx3-ubyte.gz").read_bytes())
    assert source[9999][0].getchannel(1).tobytes() == stored[-784:]
    assert open_dataset(FASHION).label_counts().tolist() == [6000] * 10
