"""How people name their splits, and which files their computers leave beside them."""

from __future__ import annotations

import os
import re
from pathlib import Path

SPLITS = ("train", "validation", "test")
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
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def visible(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if not is_clutter(e.name)), key=lambda e: e.name)


def split_in(name: str) -> str | None:
    """The split that a name such as imagenet1k-train-0000.tar mentions last."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS]
    return SPLIT_WORDS[words[-1]] if words else None
