"""BERT's tokenizer: text is cleaned and cut into words, and each word into the longest pieces of the vocabulary."""

import unicodedata
from functools import lru_cache

import regex

from mobile_llm.text.bpe import SPACE

LONGEST_WORD = 100  # characters; a longer one is unknown
CACHED_WORDS = 50_000

_INVISIBLE = regex.compile(r"[^\P{Cc}\t\n\r]|[\p{Cf}\p{Co}\ufffd]")
_ACCENTS = regex.compile(r"\p{Mn}")
# Punctuation and ideographs are words by themselves. The gap at U+2B820 is in the tokenizers library too.
_ALONE = (
    r"\p{P}$+<=>^`|~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f"
)
_WORDS = regex.compile(f"[{_ALONE}]|[^{_ALONE}]+")


class WordPiece:
    """GGUF marks the pieces that begin a word with SPACE, where BERT marks the others with ##."""

    def __init__(self, ids: dict[str, int], unknown: int, *, lowercase: bool, strip_accents: bool) -> None:
        self._first = {text[1:]: token for text, token in ids.items() if text.startswith(SPACE)}
        self._later = {text: token for text, token in ids.items() if not text.startswith(SPACE)}
        self._longest = max(map(len, ids), default=0)
        self._unknown, self._lowercase, self._strip_accents = unknown, lowercase, strip_accents
        self._cached = lru_cache(CACHED_WORDS)(self._encode_run)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for run in (text if text.isprintable() and "\ufffd" not in text else _INVISIBLE.sub("", text)).split():
            ids += self._cached(run) if len(run) <= LONGEST_WORD else self._encode_run(run)
        return ids

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

    def _encode_run(self, run: str) -> list[int]:
        """A run has no white space."""
        if self._strip_accents and not run.isascii():
            run = _ACCENTS.sub("", unicodedata.normalize("NFD", run))
        if self._lowercase:
            run = run.replace("Σ", "σ").lower()  # Python alone would give a last sigma its final form
        return [token for word in _WORDS.findall(run) for token in self._pieces(word)]

    def _pieces(self, word: str) -> list[int]:
        if len(word) > LONGEST_WORD:
            return [self._unknown]
        ids, start = [], 0
        while start < len(word):
            pieces = self._later if start else self._first
            for end in range(min(len(word), start + self._longest), start, -1):
                if (token := pieces.get(word[start:end])) is not None:
                    break
            else:
                return [self._unknown]
            ids.append(token)
            start = end
        return ids
