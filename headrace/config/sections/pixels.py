"""How stored images become 8-bit RGB."""

import math
import re
from dataclasses import dataclass
from typing import Any, Dict, List, Mapping, Optional, Tuple, Union

from headrace.config.sections.setting import setting
from headrace.errors import SettingsError

BY_DTYPE = "dtype"
"""As a `pixel_range`: each file's levels span its own type."""
IGNORED = "none"
"""As a `background`: the alpha channel is dropped."""
DECODING_SETTINGS = ("exif_rotation", "pixel_range", "bands", "background")
"""Those that change a decoded image, and so travel with packs, weights and exports."""


def _words(given: Any) -> List[str]:
    items = given.tolist() if hasattr(given, "tolist") else given
    text = " ".join(map(str, items)) if isinstance(items, (list, tuple)) else str(items)
    return re.sub(r"[][(),;:]|\.\.|(?<=\d)-", " ", "" if given is None else text.lower()).split()


def _parse_range(given: Any) -> Union[Tuple[float, ...], str, None]:
    words = _words(given)
    if words in ([], ["auto"], [BY_DTYPE]):
        return BY_DTYPE if words == [BY_DTYPE] else None
    try:
        low, high = map(float, words)
    except ValueError:
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise SettingsError(
            "pixel_range is the level that becomes black and a higher one that becomes white, "
            f"such as 0 4095; or auto, or dtype. It cannot be {given!r:.60}."
        )
    return tuple(int(level) if level.is_integer() else level for level in (low, high))


def _parse_bands(given: Any) -> Tuple[int, ...]:
    words = _words(given)
    if words in ([], ["none"], ["null"], ["~"]):
        return ()
    if len(words) not in (1, 3) or not all(re.fullmatch(r"0*[1-9]\d{0,4}", w) for w in words):
        raise SettingsError(
            "bands is one band, or three for red, green and blue, numbered from 1: for instance "
            f"4 3 2. It cannot be {given!r:.60}."
        )
    return tuple(map(int, words))


def _parse_background(given: Any) -> str:
    from PIL import ImageColor

    words = _words(given)
    if given is None or words in ([IGNORED], ["off"], ["false"], ["null"]):
        return IGNORED
    if len(words) in (1, 3) and all(re.fullmatch(r"\d{1,3}", w) and int(w) < 256 for w in words):
        return "#" + "".join(f"{int(word):02x}" for word in words * (3 // len(words)))
    name = str(given).strip().lower()
    try:
        ImageColor.getrgb(name)
    except ValueError:
        raise SettingsError(
            "background is a colour's name, one or three levels such as 128,128,128, '#808080' "
            f"(in quotes, in YAML), or none. It cannot be {given!r:.60}."
        ) from None
    return name


def pixels_text(settings: Mapping[str, Any]) -> str:
    """As a user types them: bands 3 2 1, background black."""
    typed = ((name, " ".join(_words(value))) for name, value in settings.items())
    return ", ".join(f"{name} {text or 'unset'}" for name, text in typed)


@dataclass(frozen=True)
class PixelSpec:
    exif_rotation: bool = setting(True, "apply EXIF orientation; off by default for ImageNet")
    pixel_range: Union[Tuple[float, ...], str, None] = setting(
        None,
        "pixel values that map to 0 and 255, or dtype (default: detected for over 8 bits)",
        parse=_parse_range,
        released=BY_DTYPE,
    )
    bands: Tuple[int, ...] = setting(
        (), "channels of a multi-band image: one, or three as RGB; from 1", parse=_parse_bands
    )
    background: str = setting(
        "white",
        "colour behind transparent pixels; none drops the alpha channel",
        parse=_parse_background,
        released=IGNORED,
    )
    heic: bool = setting(
        True, "include HEIC files when scanning a folder for images", released=False
    )

    @property
    def non_default_pixels(self) -> Dict[str, Any]:
        own = {name: getattr(self, name) for name in DECODING_SETTINGS}
        return {name: value for name, value in own.items() if value != getattr(PixelSpec, name)}

    @property
    def stated_range(self) -> Optional[Tuple[float, ...]]:
        return None if isinstance(self.pixel_range, str) else self.pixel_range

    @property
    def scales_bytes(self) -> bool:
        """A range that 8-bit levels cannot span is meant for deeper images only."""
        low, high = self.stated_range or (0, 255)
        return low >= 0 and high <= 255 and high - low < 255

    @property
    def keeps_bytes(self) -> bool:
        """Whether an opaque 8-bit image is used just as it decodes."""
        return not (self.bands or self.scales_bytes)
