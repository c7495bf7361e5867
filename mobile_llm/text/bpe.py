"""Plain text to ids by merging pairs: byte-level BPE, SentencePiece, and Gemma 4's mixture of the two."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from heapq import heapify, heappop, heappush

import numpy as np
import regex

from mobile_llm.text.pre_tokenizer import PreTokenizer

SPACE = "▁"  # how SentencePiece spells a space
_CACHED_WORDS = 50_000
_CACHED_WORD_LENGTH = 48

# Byte-level BPE spells each byte as one visible character: itself if it is one, else the next from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_TO_CHARACTER = "".join(chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256))
_CHARACTER_TO_BYTE = {ord(character): byte for byte, character in enumerate(_BYTE_TO_CHARACTER)}


# Given two neighbours as their joined text and the length of the left one: how early they merge, or None for never.
Rank = Callable[[str, int], float | None]


def rank_by_score(ids: dict[str, int], scores: np.ndarray) -> Rank:
    ranks = (-scores).tolist()
    return lambda text, split: None if (token := ids.get(text)) is None else ranks[token]


def merge_table(ids: dict[str, int], merges: list[str], vocabulary_size: int) -> bytes:
    """Each of `merges` is "left right". They are sorted by the token made, since as a dict Gemma 4's take 80 MB.

    int32: where each token's merges start, and where the last ends | each one's rank | the length of its left part
    """
    made = np.fromiter((ids.get(pair.replace(" ", "", 1), -1) for pair in merges), np.int32, len(merges))
    order = np.argsort(made, kind="stable")
    splits = np.fromiter((pair.find(" ") for pair in merges), np.int32, len(merges))[order]
    starts = np.searchsorted(made[order], np.arange(vocabulary_size + 1, dtype=np.int32))
    return np.concatenate([starts, order, splits], dtype=np.int32).tobytes()


def rank_by_merges(ids: dict[str, int], table: bytes, vocabulary_size: int) -> Rank:
    numbers = memoryview(table).cast("i")
    starts, merges = numbers[: vocabulary_size + 1], numbers[vocabulary_size + 1 :]
    ranks, splits = merges[: len(merges) // 2], merges[len(merges) // 2 :]

    def rank(text: str, split: int) -> int | None:
        if (token := ids.get(text)) is not None:
            for at in range(starts[token], starts[token + 1]):
                if splits[at] == split:
                    return ranks[at]
        return None

    return rank


def merge(word: str, rank_of: Rank) -> list[str]:
    """Joins neighbours, lowest rank first and leftmost among equals, in O(n log n)."""
    count = len(word)
    ends = list(range(1, count + 1))  # at a symbol's first character, where it ends; 0 elsewhere
    previous = list(range(-1, count))  # at a symbol's first character, where the one before it starts
    queue = [(rank, at, at + 2) for at in range(count - 1) if (rank := rank_of(word[at : at + 2], 1)) is not None]
    heapify(queue)
    while queue:
        _, start, end = heappop(queue)
        middle = ends[start]
        if not start < middle < end or ends[middle] != end:
            continue  # one of the two has merged since
        ends[start], ends[middle], previous[end] = end, 0, start
        before = previous[start]
        if start and (rank := rank_of(word[before:end], start - before)) is not None:
            heappush(queue, (rank, before, end))
        if end < count and (rank := rank_of(word[start : ends[end]], end - start)) is not None:
            heappush(queue, (rank, start, ends[end]))
    return [word[start:end] for start, end in enumerate(ends) if end]


class Encoder(ABC):
    """`ids` holds only the tokens that text may become, so no merge ever yields a control token."""

    def __init__(self, ids: dict[str, int], rank: Rank) -> None:
        self._ids, self._rank = ids, rank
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
        for symbol in merge(word, self._rank):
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
    def __init__(self, ids: dict[str, int], rank: Rank, pre_tokenizer: PreTokenizer) -> None:
        super().__init__(ids, rank)
        # Each is one group, so that splitting by it keeps the matches.
        self._patterns = [regex.compile(f"({each})") for each in (*pre_tokenizer.earlier, pre_tokenizer.pattern)]
        self._ignore_merges = pre_tokenizer.ignore_merges

    def spell(self, token: str) -> bytes:
        try:
            return token.translate(_CHARACTER_TO_BYTE).encode("latin-1")
        except UnicodeEncodeError:  # a token added later, and stored as plain text
            return token.encode()

    def _words(self, text: str) -> list[str]:
        words = [text]
        for pattern in self._patterns:
            words = [piece for word in words for piece in pattern.split(word) if piece]
        return words

    def _encode_word(self, word: str) -> list[int]:
        word = word.encode().decode("latin-1").translate(_BYTE_TO_CHARACTER)
        return [self._ids[word]] if self._ignore_merges and word in self._ids else self._merged(word)

    def _byte_names(self, symbol: str) -> list[str]:
        return list(symbol)


class SentencePiece(Encoder):
    """Merges characters; one with no token is spelled in bytes."""

    def __init__(self, ids: dict[str, int], rank: Rank) -> None:
        super().__init__(ids, rank)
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

    def _words(self, text: str) -> list[str]:
        cut = super()._words
        return [word for line in re.findall("[^\n]+|\n+", text) for word in cut(line)]

    def _encode_word(self, word: str) -> list[int]:
        return [self._ids[word]] if word[0] == "\n" and word in self._ids else self._merged(word)


def _spaces_in(token: str) -> list[int]:
    return [at for at in range(1, len(token)) if token[at] == SPACE]
