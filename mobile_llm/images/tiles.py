"""The geometry of tiles. Sizes are (width, height) in pixels, as in Pillow."""

import math
from typing import Literal, NamedTuple

Size = tuple[int, int]
Box = tuple[int, int, int, int]  # left, top, right, bottom
Detail = Literal["low", "auto", "high"]
DETAILS: tuple[Detail, ...] = ("low", "auto", "high")

# A scrolled screenshot is cut into pages if it is both this tall and this many times taller than wide.
LONG_PIXELS, LONG_RATIO = 3000, 3
PAGE_RATIO = 2
MOST_PAGES = {"low": 1, "auto": 3, "high": 6}
OVERLAP = 32  # pixels that a page repeats of the next, so that a line of text is whole in one of them


class Tile(NamedTuple):
    """What an encoder takes in one pass: a picture is resized to each of `resizes` in turn, and `box` is cut out."""

    resizes: tuple[Size, ...]
    box: Box

    @property
    def size(self) -> Size:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]


def whole(*resizes: Size) -> Tile:
    return Tile(resizes, (0, 0, *resizes[-1]))


def grid(side: int, *resizes: Size) -> list[list[Tile]]:
    """Square tiles, row by row."""
    width, height = resizes[-1]
    return [
        [Tile(resizes, (left, top, left + side, top + side)) for left in range(0, width, side)]
        for top in range(0, height, side)
    ]


def within(size: Size, unit: int, least: int, most: int) -> Size:
    """Qwen's smart_resize: whole squares of `unit` pixels, from `least` to `most` of them, in about the same shape."""
    area = size[0] * size[1]
    across, down = (max(1, round(side / unit)) for side in size)
    if across * down > most:
        shrink = math.sqrt(area / (most * unit * unit))
        across, down = (min(most, max(1, math.floor(side / shrink / unit))) for side in size)
    elif across * down < least:
        grow = math.sqrt(least * unit * unit / area)
        across, down = (min(most, math.ceil(side * grow / unit)) for side in size)
    return across * unit, down * unit


def pages(size: Size, detail: Detail) -> list[Box]:
    """The parts that are shown as pictures of their own. Shrunk as one, a long screenshot could not be read."""
    width, height = size
    is_long = height > max(LONG_PIXELS, LONG_RATIO * width)
    count = min(MOST_PAGES[detail], math.ceil(height / (PAGE_RATIO * width))) if is_long else 1
    return [
        (0, height * page // count, width, min(height, height * (page + 1) // count + OVERLAP)) for page in range(count)
    ]
