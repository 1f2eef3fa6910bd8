"""Keys for seeds and for the cache. Changing them would change every run."""

import hashlib


def derive(*parts: object) -> int:
    """A 64-bit key for a tuple of names and whole numbers."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
