"""Naming the formats that are not read."""

from __future__ import annotations

import collections
from collections.abc import Iterable

TO_IMAGES = "Convert them to PNG or TIFF."
KINDS = {
    ("NIfTI", "Save their slices as PNG, TIFF or DICOM."): "nii",
    ("that format of volumes", "Save their slices as PNG, TIFF or DICOM."): "nrrd mha mhd mgz",
    ("whole-slide imaging", "Cut them into tiles."): "svs ndpi mrxs scn vms",
    ("that microscope's format", TO_IMAGES): "czi lif nd2 lsm",
    ("camera RAW", TO_IMAGES): "cr2 cr3 nef arw dng raf orf rw2",
    ("video", "Save their frames as images."): "mp4 avi mov mkv webm mpg",
    ("audio", "Save their spectrograms as images."): "wav mp3 flac ogg",
    ("PDF", TO_IMAGES): "pdf",
    ("FITS", TO_IMAGES): "fits fit",
    ("that image format", TO_IMAGES): "jxl exr hdr psd svg eps tga ico",
    ("that archive format", "Unpack them, and give the folder."): "7z rar zst lz4",
    ("an archive among other files", "Give one as the path, or unpack them."): "zip",
    ("LMDB", TO_IMAGES): "mdb lmdb",
    ("RecordIO", TO_IMAGES): "rec",
    ("FFCV's format", TO_IMAGES): "beton",
    ("Arrow", "Save them with `to_parquet`."): "arrow feather",
    ("NetCDF", "Save their arrays with `numpy.savez`."): "nc",
    ("MATLAB's format", "Save their arrays with `numpy.savez`."): "mat",
    ("unpickling", "Save their arrays with `numpy.savez`."): "pkl pickle p pt pth",
    ("an array for each image", "Stack them into one, or save them as TIFF."): "npy npz h5",
}
BY_EXTENSION = {each: kind for kind, extensions in KINDS.items() for each in extensions.split()}
UNREAD_TABLES = {
    "xls": "Excel 97",
    "xlsb": "binary Excel",
    "ods": "OpenDocument",
    "numbers": "Numbers",
    "mat": "MATLAB",
    **dict.fromkeys(("pkl", "pickle"), "pickle"),
}


def extension_of(name: str) -> str:
    """That of scan.nii.gz is nii."""
    parts = name.rpartition("/")[2].lower().split(".")[1:]
    return ["", *(parts[:-1] if parts[-1:] == ["gz"] else parts)][-1]


def unsupported(names: Iterable[str]) -> str:
    """For the commonest kind among these files: "412 .nii files; NIfTI is not supported. …"."""
    counts = collections.Counter(map(extension_of, names))
    known = [extension for extension, _ in counts.most_common() if extension in BY_EXTENSION]
    bare = sum(count for kind, count in counts.items() if not kind or kind.isdecimal())
    if bare > max(counts[known[0]] if known else 0, 3):
        return (
            f"{bare:,} files with no extension. Images are found by theirs: add it, such as .dcm "
            "for DICOM."
        )
    if not known:
        return ""
    count, (kind, cure) = counts[known[0]], BY_EXTENSION[known[0]]
    return f"{count:,} .{known[0]} file{'s' * (count > 1)}; {kind} is not supported. {cure}"
