"""Class names: those that are only numbers, and words for ImageNet's WordNet ids."""

from __future__ import annotations

import re
from collections.abc import Sequence


def are_synsets(classes: Sequence[str]) -> bool:
    """Whether these are WordNet's ids, as ImageNet's classes are."""
    return all(re.fullmatch(r"n\d{8}", name) for name in classes)


def readable_names(classes: Sequence[str]) -> list[str]:
    if not are_synsets(classes):
        return list(classes)
    from timm.data import ImageNetInfo

    words = ImageNetInfo().label_descriptions(as_dict=True)
    assert isinstance(words, dict)
    return [f"{words[name].split(',')[0]} ({name})" if name in words else name for name in classes]


def is_unnamed(classes: Sequence[str]) -> bool:
    return list(classes) == [str(label) for label in range(len(classes))]


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    unnamed = is_unnamed(first) or is_unnamed(second)
    return len(first) == len(second) and (unnamed or list(first) == list(second))
