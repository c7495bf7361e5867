"""Pictures within a prompt's ids, and what a batch needs to read them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.batch import Extension
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Floats
from mobile_llm.images.picture import Picture, Pixels
from mobile_llm.images.tiles import Box, Tile

PAD = 0  # the id under a picture's embedding, which Gemma 4 looks up in its table for each layer


@dataclass(eq=False)
class Encoding:
    """One tile of one picture. It has a source, then pixels, then embeddings, and keeps only the latest."""

    key: str  # from the projector's file, the picture's bytes and the tile's place
    rows: int
    columns: int
    source: tuple[Picture, Box, Tile] | None = None
    pixels: "Pixels | None" = None
    embeddings: Floats | None = None
    share: float = 0.0  # of the pass that is encoding it

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def tokens(self, placeholder: int) -> list[int]:
        return [PictureToken(placeholder, self, index) for index in range(self.size)]


class PictureToken(int):
    """Its value is the model's placeholder id, but it equals only the same token of the same tile.

    So all that compares ids, as the prompt cache and prompt lookup do, tells one picture from another.
    """

    encoding: Encoding
    index: int

    def __new__(cls, placeholder: int, encoding: Encoding, index: int) -> Self:
        token = super().__new__(cls, placeholder)
        token.encoding, token.index = encoding, index
        return token

    def __eq__(self, other: object) -> bool:
        return type(other) is PictureToken and self.index == other.index and self.encoding.key == other.encoding.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.encoding.key, self.index))


class Span(NamedTuple):
    start: int
    stop: int
    encoding: Encoding


def spans_of(tokens: list[int]) -> list[Span]:
    starts = ((at, each) for at, each in enumerate(tokens) if type(each) is PictureToken and not each.index)
    return [Span(at, at + each.encoding.size, each.encoding) for at, each in starts]


class PromptPictures:
    """With `bidirectional`, a tile's tokens see each other. With `axes`, RoPE turns them by their row and column."""

    def __init__(self, prompt: list[int], *, bidirectional: bool = False, axes: bool = False) -> None:
        self.spans, self._bidirectional, self._axes = spans_of(prompt), bidirectional, axes
        whole = [token for start, _, encoding in self.spans for token in encoding.tokens(prompt[start])]
        if whole != [token for token in prompt if type(token) is PictureToken] or any(
            stop >= len(prompt) or prompt[stop - 1] != PictureToken(0, encoding, encoding.size - 1)
            for _, stop, encoding in self.spans
        ):
            raise MobileLLMError("The ids cut a picture short, or end with one. Pass all that prompt_tokens() gave.")
        self.new_tiles = len(self.unencoded())

    def unencoded(self) -> list[Encoding]:
        return list(dict.fromkeys(span.encoding for span in self.spans if span.encoding.embeddings is None))

    def tiles_done(self) -> float:
        """Of the `new_tiles`."""
        return self.new_tiles - sum(1 - encoding.share for encoding in self.unencoded())

    def stop(self, start: int, wanted: int) -> int:
        """Where an extension ends. A tile whose tokens see each other is one by itself, however long."""
        for span in self.spans if self._bidirectional else ():
            if span.stop > start:
                return span.stop if span.start <= start else min(wanted, span.start)
        return wanted

    def shown(self, extension: Extension) -> Extension:
        """The sequence's next tokens, with the embeddings and positions of the pictures among and before them."""
        if not self.spans:
            return extension
        start = extension.sequence.length
        stop = start + len(extension.tokens)
        if self._axes:
            extension = extension._replace(rope_positions=self._positions(start, stop))
        tokens, embeddings = list(extension.tokens), []
        embedded: list[int] = []
        for span in self.spans:
            first, last = max(start, span.start), min(stop, span.stop)
            if first < last:
                assert span.encoding.embeddings is not None
                tokens[first - start : last - start] = [PAD] * (last - first)
                embedded += range(first - start, last - start)
                embeddings.append(span.encoding.embeddings[first - span.start : last - span.start])
        if not embedded:
            return extension
        return extension._replace(
            tokens=tokens, embeddings=np.concatenate(embeddings), embedded=embedded, bidirectional=self._bidirectional
        )

    def _positions(self, start: int, stop: int) -> NDArray[np.intp]:
        """[tokens, (time, row, column)]. A picture takes only as many positions as its longer side has tokens."""
        at = np.arange(start, stop)
        positions, saved = np.repeat(at[:, None], 3, axis=1), 0
        for first, last, encoding in self.spans:
            inside = (at >= first) & (at < last)
            rows, columns = np.divmod(at[inside] - first, encoding.columns)
            positions[inside] = first - saved + np.stack([0 * rows, rows, columns], axis=1)
            saved += encoding.size - max(encoding.rows, encoding.columns)
            positions[at >= last] = at[at >= last, None] - saved
        return positions
