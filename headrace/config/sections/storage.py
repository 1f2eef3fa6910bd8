"""How files are reached."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StorageSpec:
    pass
