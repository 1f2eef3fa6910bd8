"""Small images and datasets, written without any of Headrace's own code."""

import csv
import io
import os
import pickle
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from headrace import open_dataset

CLASSES = ("ant", "bee", "cat")
TESTS = Path(__file__).parent
ROOT = TESTS.parent
SHARED = ROOT.parent / "shared"

needs_shared = pytest.mark.skipif(
    not (SHARED / "data").is_dir(),
    reason="needs real photos in ../shared, which are not ours to ship",
)


def picture(seed, size=(61, 47), tint=None):
    """Smooth colour with sharp noise on it, so that a shift of one pixel shows."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (5, 6, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC), np.float64)
    pixels = 0.7 * pixels + random.integers(0, 77, pixels.shape)
    if tint is not None:
        pixels = 0.6 * pixels + 100 * np.eye(3)[tint]
    return Image.fromarray(pixels.astype(np.uint8))


def marked(number, size=(48, 40)):
    """A picture whose blue is flat, at a level that gives its number, up to 62."""
    pixels = np.array(picture(number, size))
    pixels[..., 2] = 4 + 4 * number
    return Image.fromarray(pixels)


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def deep_png(levels):
    """Pillow does not write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    kind = {2: 4, 3: 2, 4: 6}[levels.shape[2]]
    header = struct.pack(">IIBBBBB", *levels.shape[1::-1], 16, kind, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def samples(split, count):
    """(key, label, JPEG) in a folder's order. The classes differ in tint, and in size."""
    labels = sorted((0, 1, 2, 0, 1, 0)[i % 6] for i in range(count))
    for i, label in enumerate(labels):
        image = picture([len(split), i], (50 + i % 17, 40 + 3 * (i % 11)), tint=label)
        yield f"{split}{i:04d}", label, encode(image, quality=90, subsampling=i % 3)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_folder(root, **counts):
    for split, count in (counts or {"train": 12, "validation": 6}).items():
        for key, label, jpeg in samples(split, count):
            write(root / split / CLASSES[label] / f"{key}.jpg", jpeg)
    return root


def write_blurred(root, **counts):
    """Each image has more or less of its class's colour, down to none."""
    for split, count in counts.items():
        for i in range(count):
            pixels = 0.6 * np.asarray(picture([len(split), i], (24, 20)))
            pixels[..., i % 3] += min(100 * i / count, 70)
            data = encode(Image.fromarray(pixels.astype(np.uint8)), "PNG")
            write(root / split / CLASSES[i % 3] / f"{i:03d}.png", data)
    return root


def write_webdataset(path, records):
    webdataset = pytest.importorskip("webdataset")

    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file, webdataset.TarWriter(file, mtime=0) as writer:
        for record in records:
            writer.write(record)
    return path


def write_tfrecord(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = pytest.importorskip("tfrecord").TFRecordWriter(str(path))
    for record in records:
        writer.write(record)
    writer.close()
    return path


def webdataset_record(key, label, jpeg):
    return {"__key__": key, "jpg": jpeg, "cls": label}


def imagenet_record(key, label, jpeg):
    return {
        "image/encoded": (jpeg, "byte"),
        "image/filename": (f"{key}.jpg".encode(), "byte"),
        "image/class/label": (label + 1, "int"),
        "image/class/synset": (CLASSES[label].encode(), "byte"),
    }


def write_shards(root, format, sizes=(6, 6), split="train"):
    """The images of `write_folder`, class by class, in shards of these sizes."""
    queue = list(samples(split, sum(sizes)))
    for i, size in enumerate(sizes):
        part, queue = queue[:size], queue[size:]
        if format == "webdataset":
            write_webdataset(root / f"{split}-{i:06d}.tar", (webdataset_record(*s) for s in part))
        else:
            name = f"{split}-{i:05d}-of-{len(sizes):05d}"
            write_tfrecord(root / name, (imagenet_record(*s) for s in part))
    return root


def contents(source):
    """Each sample's label and stored bytes."""
    return list(zip(source.labels.tolist(), map(bytes, source.read(np.arange(len(source))))))


def expected_contents(split="train", count=12):
    return [(label, jpeg) for _, label, jpeg in samples(split, count)]


def write_parquet(folder, **counts):
    datasets = pytest.importorskip("datasets", "3")
    features = datasets.Features(
        img=datasets.Image(), label=datasets.ClassLabel(names=list(CLASSES))
    )
    for split, count in counts.items():
        rows = [
            {
                "img": {"bytes": jpeg, "path": f"{key}.jpg"},
                "label": -1 if split == "test" else label,
            }
            for key, label, jpeg in samples(split, count)
        ]
        file = write(Path(folder, "data", f"{split}-00000-of-00001.parquet"), b"")
        datasets.Dataset.from_list(rows, features).to_parquet(file, batch_size=10)
    return folder


def cifar_files(hundred, protocol=2):
    random, prefix = np.random.default_rng(0), "fine_" * hundred
    names = (
        ["train", "test"] if hundred else [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    )
    files = {"meta" if hundred else "batches.meta": {f"{prefix}label_names": list(CLASSES)}}
    for name in names:
        pixels = random.integers(0, 256, (4, 3072), dtype=np.uint8)
        files[name] = {"data": pixels, f"{prefix}labels": random.integers(0, 3, 4).tolist()}
    folder = "cifar-100-python" if hundred else "cifar-10-batches-py"
    return {f"{folder}/{name}": pickle.dumps(content, protocol) for name, content in files.items()}


def tar_of(members, format=tarfile.GNU_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.LNKTYPE, data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def dicom(values, kind="MONOCHROME2", bits=12, syntax=None, **fields):
    pydicom = pytest.importorskip("pydicom", "3")
    file, data = pydicom.Dataset(), io.BytesIO()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, kind, bits)
    file.update(fields)
    if syntax == pydicom.uid.RLELossless:
        file.compress(syntax)
    file.file_meta.TransferSyntaxUID = syntax or file.file_meta.TransferSyntaxUID
    file.save_as(data, enforce_file_format=True)
    return data.getvalue()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def images(*paths):
    for number, path in enumerate(paths):
        write(Path("set", path), encode(picture(number, (24, 24))))


def read(split="train", path="set", **settings):
    """Each file's class, or classes, by its name without the extension."""
    source = open_dataset(path, split, **settings)
    names = np.array(source.classes)
    found = (names[row > 0].tolist() if source.multi_label else names[row] for row in source.labels)
    return {Path(source.name(index)).stem: label for index, label in enumerate(found)}


def multi_label_set():
    rows = [("id", "labels", "split")]
    for n in range(64):
        colour = [220 * (n >> bit & 1) for bit in range(3)]
        write(
            Path(f"set/{n}.jpg"),
            encode(
                picture(n, (24, 24))
                .point(lambda v: v // 8)
                .convert("RGB")
                .point([min(v + c, 255) for c in colour for v in range(256)])
            ),
        )
        rows.append(
            (n, "|".join(name for name, c in zip("rgb", colour) if c), "train" if n < 48 else "val")
        )
    write(Path("set/t.csv"), table(rows))
    return "set"


MANY = """
shared: &shared
  model: resnet50
  data: imagenet
  precision: 16.16
  epoch: 90
  batch_size: 8
  weight_decay: 1e-4
  eight_bit_io: off
  normalization_location: ipu
  recompute_checkpoints: [add, add/1]
slow: &slow {lr: 0.5, epochs: 7}
My-Recipe:
  <<: [*slow, *shared]
  micro_batch_size: 4
  validation_mode: off
  precision: "16.32"
  precision: 16.32
"""


def write_measurements(root, count=96):
    """A table whose `price` and `grade` follow each image's red, and whose `depth` its green.

    `noise` follows nothing. The last quarter is for validation.
    """
    random, rows = (
        np.random.default_rng(0),
        [("image", "price", "depth", "grade", "noise", "street", "split")],
    )
    for n in range(count):
        red, green = random.random(2)
        pixels = np.asarray(picture(n, (24, 24))) // 16 + np.array([230 * red, 230 * green, 90])
        write(root / f"{n}.png", encode(Image.fromarray(pixels.astype(np.uint8)), "PNG"))
        numbers = round(200_000 + 400_000 * red), round(-0.02 * green, 6), int(5 * red)
        split = "train" if n < 0.75 * count else "val"
        rows.append((f"{n}.png", *numbers, round(random.normal(), 3), f"s{n // 4}", split))
    write(root / "all.csv", table(row[:-1] for row in rows))
    return write(root / "labels.csv", table(rows))
