"""A picture's file, decoded by Pillow into upright RGB tiles."""

import contextlib
import hashlib
import importlib
import io
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from mobile_llm.errors import MobileLLMError
from mobile_llm.images.formats import HEIC, JPEG
from mobile_llm.images.sources import known_format
from mobile_llm.images.tiles import Box, Size, Tile

if TYPE_CHECKING:  # the commands import this file before they parse their arguments
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

Pixels: TypeAlias = "NDArray[np.uint8]"  # [height, width, RGB]
Filter = Literal["bilinear", "bicubic", "lanczos"]

MOST_PIXELS = 1 << 26  # that are ever decoded, at 4 bytes each
MOST_JPEG_PIXELS = 1 << 28  # a JPEG can be decoded at a half, a quarter or an eighth of its size
SPARE_DETAIL = 1.5  # it is decoded at no less than this many times the size that is needed
HUGE_PIXELS, HUGE_DETAIL = 1 << 25, 0.9  # but for the sake of memory a huge one at only about that size
ORIENTATION = 0x0112
# By the value of that EXIF tag. From 5 on, width and height change places.
UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270"}
UPRIGHT |= {7: "TRANSVERSE", 8: "ROTATE_90"}


class Picture:
    """Only its header is read until `tiles` is called. Of an animation, the first frame counts."""

    def __init__(self, data: bytes, name: str = "The picture") -> None:
        self.data, self.name, self.format = data, name, known_format(data, name)
        with self._opened() as image:
            most = MOST_JPEG_PIXELS if self.format is JPEG else MOST_PIXELS
            if image.width * image.height > most:
                raise MobileLLMError(
                    f"{name} has {image.width} x {image.height} pixels, and a {self.format.name} may have "
                    f"{most // 10**6} million. Save a smaller copy."
                )
            self._orientation = _orientation(image)
            self.size = self._turned(image.size)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def check(self) -> None:
        """Refuses a damaged file now, by decoding it at the least size."""
        self._decode(0)

    def thumbnail(self, side: int) -> bytes:
        """A JPEG that fits a square of that side."""
        image, file = self._decode(side / max(self.size)), io.BytesIO()
        image.thumbnail((side, side))
        image.save(file, "JPEG", quality=85)
        return file.getvalue()

    def tiles(self, wanted: Sequence[tuple[Box, Tile]], filter: Filter) -> list[Pixels]:
        """Each is a tile of a part of the upright picture."""
        import numpy as np
        from PIL.Image import Resampling

        scale = max(tile.resizes[0][axis] / (page[2 + axis] - page[axis]) for page, tile in wanted for axis in (0, 1))
        scale *= HUGE_DETAIL if math.prod(self.size) > HUGE_PIXELS else SPARE_DETAIL
        image, resampling = self._decode(scale), Resampling[filter.upper()]
        across, down = image.width / self.size[0], image.height / self.size[1]
        made: dict[tuple[Box, tuple[Size, ...]], Image] = {}
        for page, tile in wanted:
            source, box = image, (page[0] * across, page[1] * down, page[2] * across, page[3] * down)
            for steps, size in enumerate(tile.resizes, 1):
                if (key := (page, tile.resizes[:steps])) not in made:
                    made[key] = source.resize(size, resampling, _clipped(box, source.size) if steps == 1 else None)
                source = made[key]
        return [np.asarray(made[page, tile.resizes].crop(tile.box)) for page, tile in wanted]

    def _decode(self, scale: float) -> "Image":
        """Upright and in RGB, at `scale` of its size or more."""
        from PIL.Image import Transpose

        with self._opened() as image:
            if image.width * image.height > MOST_PIXELS:
                scale = min(scale, 0.49)
            image.draft(None, (math.ceil(image.width * scale) or 1, math.ceil(image.height * scale) or 1))
            image.load()
            rgb = _rgb(image)
        return rgb.transpose(Transpose[UPRIGHT[self._orientation]]) if self._orientation in UPRIGHT else rgb

    def _turned(self, size: Size) -> Size:
        return (size[1], size[0]) if self._orientation >= 5 else size

    @contextlib.contextmanager
    def _opened(self) -> Iterator["Image"]:
        """Not by Image.open, whose limit on pixels is global and refuses the largest photos."""
        try:
            from PIL.Image import DecompressionBombError
        except ImportError:
            raise MobileLLMError("Pictures need Pillow. In Termux: `pkg install python-pillow`.") from None
        if (reader := _reader(self.format.module, self.format.reader)) is None:
            step = "Install pillow-heif, or save" if self.format is HEIC else "Save"
            raise MobileLLMError(
                f"{self.name} is {self.format.name}, for which no decoder is installed. {step} it as JPEG."
            )
        try:
            yield reader(io.BytesIO(self.data))
        except (DecompressionBombError, MemoryError):
            raise MobileLLMError(f"{self.name} has too many pixels to decode. Save a smaller copy.") from None
        except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, struct.error) as error:
            cause = str(error).partition("\n")[0][:80]
            raise MobileLLMError(f"{self.name} is a damaged {self.format.name} ({cause}). Use another copy.") from None


def _reader(module: str, name: str) -> "Callable[[io.BytesIO], Image] | None":
    try:
        plugin = importlib.import_module(module)
    except ImportError:
        return None
    return getattr(plugin, name) if getattr(plugin, "SUPPORTED", True) else None


def _orientation(image: "Image") -> int:
    """The base class reads only the header, where a PNG's own method would decode it all."""
    from PIL.Image import Image

    try:
        value = Image.getexif(image).get(ORIENTATION)
    except (SyntaxError, ValueError, struct.error):  # viewers show a picture whose tags are broken as it is stored
        return 1
    return value if value in UPRIGHT else 1


def _clipped(box: tuple[float, float, float, float], size: Size) -> tuple[float, float, float, float]:
    return box[0], box[1], min(box[2], size[0]), min(box[3], size[1])


def _rgb(image: "Image") -> "Image":
    """What is transparent becomes white."""
    from PIL.Image import new

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = image.point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer, paper = image if image.mode == "RGBA" else image.convert("RGBA"), new("RGB", image.size, "white")
    paper.paste(layer, mask=layer)
    return paper
