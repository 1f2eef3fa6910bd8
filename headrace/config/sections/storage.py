"""How files are reached."""

import re
from dataclasses import dataclass
from typing import Any, Optional

from headrace.config.sections.setting import setting
from headrace.errors import SettingsError


def _parse_bytes(given: Any) -> int:
    found = re.fullmatch(
        r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?) *(?:([kmgt])(i?))?b?", str(given).strip().lower()
    )
    if not found or not float(found[1]):
        raise SettingsError(
            f"cache_size is a number of bytes, or such as 500MB or 20GB, not '{given}'."
        )
    power = " kmgt".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


@dataclass(frozen=True)
class StorageSpec:
    cache_size: Optional[int] = setting(
        None,
        "disk cache for remote data, features and seek points, as in 20GB "
        "(default: half of the free space)",
        parse=_parse_bytes,
        free=True,
    )
    shuffle_window: Optional[int] = setting(
        None, "shuffle buffer size, in samples, for data that is read in blocks", least=2
    )
