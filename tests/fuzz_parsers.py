"""Mutates small files of each kind that we parse. Any error but a HeadraceError is a fault.

python tests/fuzz_parsers.py SECONDS [SEED]
python tests/fuzz_parsers.py --image-corpus FOLDER
"""

import gzip
import itertools
import logging
import os
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

from datasets_for_tests import (
    MANY,
    cifar_files,
    encode,
    imagenet_record,
    picture,
    samples,
    write,
    write_folder,
    write_webdataset,
)
from PIL import Image
from tfrecord import TFRecordWriter

import headrace

TOKENS = [
    b"\0",
    b"\xff" * 4,
    b"-1",
    b"1e999",
    b"nan",
    b"[",
    b"{",
    b'"',
    b"\n",
    b",",
    b";",
    b"null",
    b"[]",
    b"*",
    b"9" * 30,
]
KEY, LABEL, JPEG = next(samples("train", 1))


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([700, 10**9])) + 1)
        other = rng.randrange(len(data) + 1)
        new = rng.choice(
            [rng.choice(TOKENS), bytes([rng.randrange(256)]), data[other : other + 9], b""]
        )
        data[
            at : at + rng.choice([len(new), len(new), 0, 3, 10**9 if rng.random() < 0.2 else 1])
        ] = new
    return bytes(data)


def framed(record):
    parts = len(record).to_bytes(8, "little"), record
    return b"".join(part + TFRecordWriter.masked_crc(part) for part in parts)


def with_tar_checksums(data):
    """So that a changed header gets past tarfile, and reaches our own code."""
    blocks = [bytearray(data[i : i + 512]) for i in range(0, len(data), 512)]
    for block in (block for block in blocks if block[257:262] == b"ustar"):
        block[148:156] = b"%06o\0 " % (sum(block[:148]) + 256 + sum(block[156:]))
    return b"".join(blocks)


def load(folder, split="train"):
    pipeline = headrace.get_preprocessing_pipeline(True, 8, use_bbox_info=True)
    list(headrace.Loader(headrace.open_dataset(folder, split), pipeline, workers=0))


def targets(root):
    """(file, its sound content, what to do to mutated content, what reads it)."""
    note = b'{"label": 1, "bbox": [0, 0.1, 0.5, 1]}'
    sample = {"__key__": KEY, "jpg": JPEG, "json": note}
    tar = write_webdataset(root / "described/train-0.tar", [sample]).read_bytes()
    boxes = {f"image/object/bbox/{c}": ([0.5], "float") for c in ("xmin", "ymin", "xmax", "ymax")}
    record = TFRecordWriter.serialize_tf_example(
        {**imagenet_record(KEY, LABEL, JPEG[:30]), **boxes}
    )
    metadata = (
        b'{"train_length": 1, "classes": ["a", "b"], "train_transform_pipeline": ["Resize(40)"]}'
    )
    info = b'{"splits": {"train": {"num_samples": 1, "shard_lengths": [1]}}}'
    write(root / "timm/train-0.tar", tar)
    write(write_folder(root / "kaggle", train=1) / "val/a.jpg", JPEG)
    write_folder(root / "boxed", train=1)
    for name, data in cifar_files(True).items():
        write(root / "cifar" / name, data)

    def in_a_tar(text):
        return write_webdataset(root / "scratch.tar", [{**sample, "json": text}]).read_bytes()

    return [
        ("tar/train-0.tar", tar.rstrip(b"\0") + bytes(2048), with_tar_checksums, load),
        ("note/train-0.tar", note, in_a_tar, load),
        ("gzip/train-0.tar.gz", gzip.compress(tar, mtime=0), bytes, load),
        ("framing/train.tfrecord", framed(record), bytes, load),
        ("example/train.tfrecord", record, framed, load),
        ("described/metadata.json", metadata, bytes, load),
        ("timm/_info.json", info, bytes, load),
        (
            "boxed/imagenet_2012_bounding_boxes.csv",
            b"name,x1,y1,x2,y2\ntrain0000,0,0.1,0.5,1\n",
            bytes,
            load,
        ),
        (
            "kaggle/LOC_val_solution.csv",
            b"ImageId,PredictionString\na,ant 1 2\n",
            bytes,
            lambda f: load(f, "val"),
        ),
        ("cifar/cifar-100-python/train", cifar_files(True)["cifar-100-python/train"], bytes, load),
        (
            "recipe/r.yaml",
            MANY.encode(),
            bytes,
            lambda f: headrace.load_config("my_recipe", f / "r.yaml"),
        ),
        *[
            (f"image{i}/a/1.jpg", data, bytes, load)
            for i, data in enumerate([*jpegs()[::9], encode(picture(0), "PNG")])
        ],
    ]


def jpegs():
    made = []
    for i, (subsampling, progressive, restart, size) in enumerate(
        itertools.product((0, 1, 2), (False, True), (0, 2), ((37, 21), (130, 150), (3, 60)))
    ):
        exif, image = Image.Exif(), picture(i, size)
        exif[0x112] = i % 8 + 1
        options = {
            "subsampling": subsampling,
            "progressive": progressive,
            "restart_marker_blocks": restart,
        }
        made.append(
            encode(
                image if i % 7 else image.convert("L"),
                exif=exif,
                optimize=i % 2,
                quality=30 + 2 * i,
                **options,
            )
        )
    return made


def other_kernel_inputs():
    """PNG, WebP, and JPEGs that are large enough to have seek points."""
    for i, mode in enumerate(["L", "LA", "P", "RGB", "RGBA"]):
        image = picture(i)
        image.putalpha(picture(9).convert("L"))
        yield encode(image.convert(mode), "PNG", icc_profile=b"profile" * (i % 2))
        yield encode(image.convert("RGBA" if i > 1 else "RGB"), "WEBP", lossless=i % 2)
        yield encode(picture(i, (200, 60)), quality=100, subsampling=i % 3)


def fuzz(root, seed, trials):
    """Returns how many inputs were accepted, and how many refused."""
    rng, outcomes = random.Random(seed), [0, 0]
    for _, (name, sound, finish, read) in zip(trials, itertools.cycle(targets(root))):
        file = write(root / name, finish(mutate(sound, rng)))
        try:
            read(root / name.split("/")[0])
            outcomes[0] += 1
        except headrace.HeadraceError:
            outcomes[1] += 1
        except Exception as error:
            raise AssertionError(f"{name}, seed {seed}: {file.read_bytes()[:600]!r}") from error
    return outcomes


if __name__ == "__main__":
    if sys.argv[1] == "--image-corpus":
        for i, file in enumerate([*jpegs(), *other_kernel_inputs()]):
            write(
                Path(sys.argv[2], str(i)), file + bytes(random.Random(i).choices(range(256), k=16))
            )
        sys.exit()
    logging.disable()
    warnings.simplefilter("ignore")
    end = time.monotonic() + float(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HEADRACE_CACHE"] = f"{folder}/cache"
        counts = fuzz(
            Path(folder), int((sys.argv[2:] or [0])[0]), iter(lambda: time.monotonic() < end, False)
        )
    print(f"Parsers: {counts[0]} inputs accepted, {counts[1]} refused with a sentence, no faults.")
