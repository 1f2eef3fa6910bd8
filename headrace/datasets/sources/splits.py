"""How people name their splits, and which files their computers leave beside them."""

from __future__ import annotations

import re

from headrace.storage import Entry, Location

SPLITS = ("train", "validation", "test")
UNLABELLED = "unlabelled"
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "val": "validation",
    "valid": "validation",
    "eval": "validation",
    "evaluation": "validation",
    "test": "test",
    "testing": "test",
}
SPLIT_NAMES = {
    **SPLIT_WORDS,
    **dict.fromkeys(("dev", "validate", "publictest"), "validation"),
    "privatetest": "test",  # FER2013 has two test sets
}
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db"}


GENERIC_WORDS = frozenset(
    {"image", "img", "imgs", "photos", "pictures", "pics", "jpg", "jpeg", "jpegimages", "png"}
    | {"tif", "data", "dataset", "set", "files", "raw", "all", "original", "resized", "input"}
    | {"seg", "pred", "mask", "masks", "annotations", "segmentations", "meta", "unlabeled"}
    | {"unlabelled", "src", "doc", "docs", "assets", "sample", "samples", "examples", "v"}
)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def visible(folder: Location) -> list[Entry]:
    return [entry for entry in folder.scan() if not is_clutter(entry.name)]


def is_split_name(name: str) -> bool:
    """As test1 and train_images are, and steam_train is not."""
    return bool(split_in(name)) and is_generic(name)


def is_generic(name: str) -> bool:
    """Whether a folder's name says only that it holds images, and not what they show."""
    words = re.findall("[a-z]+", name.lower())
    is_part = "images" in words or bool(re.search(r"(?i)part[-_ ]?\d", name))
    return bool(words) and (is_part or all(w in SPLIT_WORDS or w in GENERIC_WORDS for w in words))


def split_named(name: str) -> str | None:
    """The split that a whole cell or key names."""
    return SPLIT_NAMES.get(name.strip().lower())


def split_in(name: str) -> str | None:
    """The split that a name such as imagenet1k-train-0000.tar mentions last."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS]
    return SPLIT_WORDS[words[-1]] if words else None
