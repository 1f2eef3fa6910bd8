"""How stored images become 8-bit RGB."""

from dataclasses import dataclass

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class PixelSpec:
    exif_rotation: bool = setting(True, "turn photos upright; off by default for ImageNet")
