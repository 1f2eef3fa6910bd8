"""List, stat and read byte ranges: of local files, archives and object stores."""

from __future__ import annotations

import os
import re

from headrace.config.sections.storage import StorageSpec
from headrace.errors import DatasetError
from headrace.storage.base import (
    Entry,
    FileChanged,
    Location,
    Prefetch,
    Span,
    Stat,
    Storage,
    StorageError,
)
from headrace.storage.local import LOCAL
from headrace.storage.tars import TAR_ENDING, TarsAsFolders
from headrace.storage.zips import ZipStorage
from headrace.urls import is_url, without_secrets

__all__ = [
    "LOCAL",
    "Entry",
    "FileChanged",
    "Location",
    "Prefetch",
    "Span",
    "Stat",
    "Storage",
    "StorageError",
    "is_url",
    "locate",
    "untarred",
    "unzipped",
    "without_secrets",
]

DEFAULT_STORAGE = StorageSpec()


def locate(
    path: str | os.PathLike[str] | Location, spec: StorageSpec = DEFAULT_STORAGE
) -> Location:
    """Where a path or URL leads. An archive is a folder, so photos.zip/train is a place too."""
    if isinstance(path, Location):
        return path
    if str(path).startswith("pipe:"):
        raise DatasetError(
            "Headrace runs no command to read data. Give the URL that the pipe reads."
        )
    if is_url(path) and not str(path).startswith("file://"):
        from headrace.storage.remote import locate_url

        place = locate_url(str(path), spec.cache_size)
    else:
        place = Location(
            LOCAL, os.path.abspath(os.path.expanduser(re.sub("^file://", "", os.fspath(path))))
        )
    for each in (place, *place.parents):
        is_tar = each is not place and TAR_ENDING.search(each.name) and each.is_file()
        inside = untarred(each) if is_tar else unzipped(each)
        if inside is not each:
            return inside / place.key[len(each.key) :].lstrip("/")
    return place


def untarred(place: Location) -> Location:
    """The top folder inside a tar, or a folder; either way, with the tars in it as folders."""
    return Location(TarsAsFolders(place), "/")


def unzipped(place: Location) -> Location:
    """The top folder inside a .zip file. Any other place is given back."""
    if place.name.lower().endswith(".zip") and place.is_file():
        return Location(ZipStorage(place), "/")
    return place
