"""Telling URLs from paths, and keeping their secrets out of messages and records."""

from __future__ import annotations

import re

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]+://"


def is_url(path: object) -> bool:
    return re.match(_SCHEME, str(path)) is not None


def without_secrets(path: str) -> str:
    """A URL without its user, password, query and fragment. A path stays as it is."""
    match = re.match(f"({_SCHEME})([^?#]*)", path)
    if match is None:
        return path
    scheme, rest = match.groups()
    # A password may hold a slash. An @ with no colon before it, past the host, is part of a key.
    return scheme + re.sub(r"^(?:[^/@:]*:(?!\d*/).*@|[^/]*@)", "", rest)
