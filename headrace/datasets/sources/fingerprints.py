"""Whether a dataset is the one that a run began with, once its corrupt images are restored."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headrace.datasets.decode.pillow import decode
from headrace.datasets.parallel import in_order
from headrace.datasets.sources.base import Source, probes, stored_bytes
from headrace.errors import CorruptImage

DECODING_THREADS = 4
CORRUPT = "corrupt"


def run_fingerprint(source: Source) -> dict[str, Any]:
    """`source.fingerprint()`, with a digest of each of its probes that decodes."""

    def digest(stored: Any) -> str:
        try:
            decode(stored, source.pixels)
        except CorruptImage:
            return CORRUPT
        return hashlib.sha256(stored_bytes(stored)).hexdigest()[:12]

    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        digests = " ".join(in_order(pool, digest, probes(source), DECODING_THREADS))
    return {**source.fingerprint(), "probes": digests}


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys, of those in both fingerprints, under which the data has changed.

    An image that was corrupt then may be anything now, where both have a digest of each probe.
    """
    changed = [key for key in then if key != "probes" and key in now and then[key] != now[key]]
    if "images" in changed and "probes" in then and "probes" in now:
        old, new = then["probes"].split(), now["probes"].split()
        if len(old) == len(new) and all(a in (b, CORRUPT) for a, b in zip(old, new)):
            changed.remove("images")
    return changed


def has_images(then: Mapping[str, Any] | None, source: Source) -> bool:
    """Whether `source` has the images of that fingerprint, however they are labelled now."""
    if not then or then.get("number of images") != len(source):
        return False
    return "images" not in differences(then, source.fingerprint()) or (
        "probes" in then and "images" not in differences(then, run_fingerprint(source))
    )
