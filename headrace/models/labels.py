"""Words for ImageNet's class names, which are WordNet numbers."""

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
