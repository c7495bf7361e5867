"""Tells a picture by its first bytes, whatever its file is called. Pillow is not needed for that."""

import re
from typing import NamedTuple

MOST_BYTES = 96 << 20  # a 200-megapixel JPEG has up to about 60 MB
HEAD_BYTES = 32  # enough for any signature


class Format(NamedTuple):
    name: str
    signature: bytes  # a regular expression
    module: str
    reader: str  # the module's subclass of Pillow's ImageFile

    @property
    def media_type(self) -> str:
        return f"image/{self.name.lower()}"


JPEG = Format("JPEG", rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile")
HEIC = Format("HEIC", rb"\0...ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", "pillow_heif", "HeifImageFile")
FORMATS = (
    JPEG,
    Format("PNG", rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin", "PngImageFile"),
    Format("WebP", rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    Format("GIF", rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    Format("BMP", rb"BM....\0\0\0\0", "PIL.BmpImagePlugin", "BmpImageFile"),
    Format("AVIF", rb"\0...ftyp(mif1.{4,16})?avi[fs]", "PIL.AvifImagePlugin", "AvifImageFile"),
    HEIC,
)


def format_of(data: bytes) -> Format | None:
    return next((each for each in FORMATS if re.match(each.signature, data[:HEAD_BYTES], re.DOTALL)), None)
