"""Plain text to ids by merging pairs: byte-level BPE, SentencePiece, and Gemma 4's mixture of the two."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from heapq import heapify, heappop, heappush

import regex

from mobile_llm.text.words import WordRule

SPACE = "▁"  # how SentencePiece spells a space
_CACHED_WORDS = 50_000
_CACHED_WORD_LENGTH = 48

# Byte-level BPE spells each byte as one visible character: itself if it is one, else the next from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_TO_CHARACTER = "".join(chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256))
_CHARACTER_TO_BYTE = {ord(character): byte for byte, character in enumerate(_BYTE_TO_CHARACTER)}


def merge(word: str, ranks: Mapping[str, float], joint: str) -> list[str]:
    """Joins neighbours, lowest rank first and leftmost among equals. A pair's key is left + joint + right."""
    rank_of, count = ranks.get, len(word)
    symbols = list(word)  # a symbol sits at the index of its first character; the other indices hold ""
    previous = list(range(-1, count))
    queue = [  # (rank, start, end)
        (rank, start, start + 2)
        for start in range(count - 1)
        if (rank := rank_of(f"{word[start]}{joint}{word[start + 1]}")) is not None
    ]
    heapify(queue)
    while queue:
        _, start, end = heappop(queue)
        middle = start + len(symbols[start])
        if not start < middle < end or middle + len(symbols[middle]) != end:
            continue  # one of the two has merged since
        symbols[start] = merged = word[start:end]
        symbols[middle] = ""
        previous[end] = start
        if start and (rank := rank_of(f"{symbols[previous[start]]}{joint}{merged}")) is not None:
            heappush(queue, (rank, previous[start], end))
        if end < count and (rank := rank_of(f"{merged}{joint}{symbols[end]}")) is not None:
            heappush(queue, (rank, start, end + len(symbols[end])))
    return [symbol for symbol in symbols if symbol]


class Encoder(ABC):
    """`ids` holds only the tokens that text may become, so no merge ever yields a control token."""

    def __init__(self, ids: dict[str, int], ranks: Mapping[str, float], joint: str) -> None:
        self._ids, self._ranks, self._joint = ids, ranks, joint
        self._cache: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        cache = self._cache
        for word in self._words(text):
            found = cache.get(word)
            if found is None:
                found = self._encode_word(word)
                if len(word) <= _CACHED_WORD_LENGTH:
                    if len(cache) >= _CACHED_WORDS:
                        cache.clear()
                    cache[word] = found
            ids += found
        return ids

    def _merged(self, word: str) -> list[int]:
        ids = []
        for symbol in merge(word, self._ranks, self._joint):
            if (token := self._ids.get(symbol)) is not None:
                ids.append(token)
            else:  # a byte with no token at all is left out, as it was in training
                ids += [self._ids[name] for name in self._byte_names(symbol) if name in self._ids]
        return ids

    @abstractmethod
    def spell(self, token: str) -> bytes:
        """The bytes that an ordinary token stands for."""

    @abstractmethod
    def _words(self, text: str) -> list[str]: ...

    @abstractmethod
    def _encode_word(self, word: str) -> list[int]: ...

    @abstractmethod
    def _byte_names(self, symbol: str) -> list[str]: ...


class ByteLevel(Encoder):
    def __init__(self, ids: dict[str, int], ranks: Mapping[str, float], rule: WordRule) -> None:
        super().__init__(ids, ranks, " ")
        self._pattern, self._whole_words = regex.compile(rule.pattern), rule.whole_words

    def spell(self, token: str) -> bytes:
        try:
            return token.translate(_CHARACTER_TO_BYTE).encode("latin-1")
        except UnicodeEncodeError:  # a token added later, and stored as plain text
            return token.encode()

    def _words(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def _encode_word(self, word: str) -> list[int]:
        word = word.encode().decode("latin-1").translate(_BYTE_TO_CHARACTER)
        return [self._ids[word]] if self._whole_words and word in self._ids else self._merged(word)

    def _byte_names(self, symbol: str) -> list[str]:
        return list(symbol)


class SentencePiece(Encoder):
    """Merges characters; one with no token is spelled in bytes."""

    def __init__(self, ids: dict[str, int], ranks: Mapping[str, float], joint: str = "") -> None:
        super().__init__(ids, ranks, joint)
        # The format has no words. Cutting before a space changes nothing unless some token spans the cut, and it lets
        # words be cached. `spanned` has each character that stands before a space inside a token.
        spanned = {token[at - 1] for token in ids if SPACE in token[1:] for at in _spaces_in(token)}
        self._cut = re.compile(f"(?={SPACE})(?<=[^{re.escape(''.join(sorted(spanned)))}{SPACE}])")

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

    def _words(self, text: str) -> list[str]:
        return self._cut.split(text.replace(" ", SPACE))

    def _encode_word(self, word: str) -> list[int]:
        return self._merged(word)

    def _byte_names(self, symbol: str) -> list[str]:
        return [f"<0x{byte:02X}>" for byte in symbol.encode()]


class Gemma4(SentencePiece):
    """SentencePiece's spelling with a list of merges. A run of newlines is a word, and one token if there is one."""

    def __init__(self, ids: dict[str, int], ranks: Mapping[str, float]) -> None:
        super().__init__(ids, ranks, " ")

    def _words(self, text: str) -> list[str]:
        cut = super()._words
        return [word for line in re.findall("[^\n]+|\n+", text) for word in cut(line)]

    def _encode_word(self, word: str) -> list[int]:
        return [self._ids[word]] if word[0] == "\n" and word in self._ids else self._merged(word)


def _spaces_in(token: str) -> list[int]:
    return [at for at in range(1, len(token)) if token[at] == SPACE]
