"""The tokenizer that a GGUF file describes."""

import re
import zlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from mobile_llm import disk_cache
from mobile_llm.errors import MobileLLMError
from mobile_llm.text.added_tokens import AddedTokens
from mobile_llm.text.bpe import ByteLevel, Encoder, Gemma4, SentencePiece, merge_table, rank_by_merges, rank_by_score
from mobile_llm.text.pre_tokenizer import pre_tokenizer_named
from mobile_llm.text.wordpiece import WordPiece
from mobile_llm.weights.gguf_file import GGUFFile

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # tokenizer.ggml.token_type

# A file names one end token, but a model may close its turn with any of these. Gemma 4 hands over to a tool with
# <|tool_response>. Some converters left them as ordinary tokens.
_END_OF_TURN = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
)
_USUAL_ENDS = {"llama": ("<s>", "</s>"), "bert": ("[CLS]", "[SEP]")}  # BOS and EOS, if the file names none
_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Text to token ids and back."""

    def __init__(self, file: GGUFFile) -> None:
        model = file.get("tokenizer.ggml.model", str)
        if model not in ("gpt2", "llama", "gemma4", "bert"):
            raise MobileLLMError(
                f"The tokenizer {model[:60]!r} (tokenizer.ggml.model) is not supported.\n"
                "Use a model whose tokenizer is gpt2, llama, gemma4 or bert."
            )
        self._tokens: list[str] = file.get("tokenizer.ggml.tokens", list)
        types = self._per_token(file, "tokenizer.ggml.token_type", NORMAL)
        ids = dict(zip(self._tokens, range(len(self)), strict=True))
        usual = [ids.get(text) for text in _USUAL_ENDS.get(model, ())] or [None, None]
        self.bos = self._named_id(file, "bos", usual[0])
        self.eos = self._named_id(file, "eos", usual[1])
        if model == "bert":  # "seperator" is GGUF's spelling
            self.bos, self.eos = self._named_id(file, "cls", self.bos), self._named_id(file, "seperator", self.eos)
        self.end_tokens = self._find_end_tokens(file, ids, types)
        suppressed = file.get("tokenizer.ggml.suppress_tokens", np.ndarray, np.empty(0)).tolist()
        self.suppressed = frozenset(int(token) for token in suppressed if 0 <= token < len(self))

        framing = [*self.end_tokens, self.bos, ids.get("<start_of_turn>")]
        types[[token for token in framing if token is not None and len(self._tokens[token]) > 1]] = CONTROL
        self._types: list[int] = types.tolist()
        self.control = self._of_type(types, CONTROL, UNKNOWN)
        self.user_defined = self._of_type(types, USER_DEFINED)
        for text in (*self.control, *self._of_type(types, UNUSED)):
            ids.pop(text, None)
        self._in_text = AddedTokens(self.user_defined)
        self._in_markup = AddedTokens(self.user_defined | self.control)

        self._encoder: Encoder | WordPiece
        add_bos = True
        if model == "llama":
            self._encoder = SentencePiece(ids, rank_by_score(ids, self._per_token(file, "tokenizer.ggml.scores", 0.0)))
        elif model == "bert":
            self._encoder = self._word_piece(file, ids)
        else:
            pre = pre_tokenizer_named(file.get("tokenizer.ggml.pre", str, "default")) if model == "gpt2" else None
            rank = rank_by_merges(ids, self._merge_table(file, ids, types), len(self))
            self._encoder = ByteLevel(ids, rank, pre) if pre else Gemma4(ids, rank)
            add_bos = bool(pre and pre.add_bos)
        # Early Gemma 4 files say that they need no BOS, and give nonsense without one.
        self.add_bos = model in ("gemma4", "bert") or file.get("tokenizer.ggml.add_bos_token", bool, add_bos)
        self.add_eos = model == "bert" or file.get("tokenizer.ggml.add_eos_token", bool, False)  # to a text to embed
        self.add_space_prefix = model == "llama" and file.get("tokenizer.ggml.add_space_prefix", bool, True)
        # Phi-3's turn markers swallow the white space after them, which GGUF has no field for.
        self._swallow_space: set[int] = set()
        if model == "llama" and file.get("general.architecture", str, "") == "phi3":
            kept = ("<unk>", "<s>", "<|endoftext|>")
            self._swallow_space = {token for text, token in self._in_markup.ids.items() if text not in kept}

    @classmethod
    def from_gguf(cls, path: str | Path) -> "Tokenizer":
        with GGUFFile(path) as file:
            return cls(file)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The ids of `text`, with no BOS. Only with `special` does the spelling of a control token become one."""
        if not isinstance(text, str):
            raise MobileLLMError(f"Only text can be tokenized, not {type(text).__name__}. Pass a str.")
        return self.encode_parts((self._in_markup if special else self._in_text).split(text))

    def encode_prompt(self, text: str, special: bool = True) -> list[int]:
        return self.with_bos(self.encode(text, special))

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Ids pass through; the text between them is encoded with no search for added tokens."""
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.lstrip(" \t\n\r\v\f") if ids and ids[-1] in self._swallow_space else part
            if text:
                ids += self._encoder.encode(" " * self.add_space_prefix + _SURROGATE.sub("\ufffd", text))
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """Begins a prompt with one BOS, if the model expects it."""
        return [self.bos, *ids] if self.add_bos and self.bos is not None and ids[:1] != [self.bos] else ids

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`: control tokens are spelled out."""
        pieces = []
        prefixed = self.add_space_prefix
        for token in ids:
            if not 0 <= token < len(self):
                raise MobileLLMError(f"The token id {token} is outside the vocabulary. Use 0 to {len(self) - 1}.")
            added = self._types[token] in (CONTROL, UNKNOWN, USER_DEFINED)
            piece = self.piece(token) or (self._tokens[token].encode() if added else b"")
            pieces.append(piece.removeprefix(b" ") if prefixed and not added else piece)
            prefixed = added and self.add_space_prefix
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to a reply: none for control tokens and for the rows that pad a model's head."""
        kind = self._types[token] if token < len(self._types) else UNUSED
        if kind in (CONTROL, UNKNOWN, UNUSED):
            return b""
        text = self._tokens[token]
        if kind == BYTE and (match := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(match[1])
        if kind == USER_DEFINED and isinstance(self._encoder, ByteLevel):
            return text.encode()
        return self._encoder.spell(text)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The `piece` of every token."""
        return list(map(self.piece, range(len(self))))

    def _merge_table(self, file: GGUFFile, ids: dict[str, int], types: np.ndarray) -> bytes:
        """Making it would be most of the time that a tokenizer takes to open."""
        sources = [file.metadata.digest(f"tokenizer.ggml.{name}") for name in ("tokens", "merges")]
        key, cache = disk_cache.key_of("merges", sources, zlib.crc32(types.data)), disk_cache.tokenizers()
        if cached := cache.read(key):
            return bytes(cached)
        table = merge_table(ids, file.get("tokenizer.ggml.merges", list), len(self))
        cache.write(key, [table])
        return table

    def _word_piece(self, file: GGUFFile, ids: dict[str, int]) -> WordPiece:
        unknown = self._named_id(file, "unknown", self.control.get("[UNK]", ids.get("[UNK]")))
        if unknown is None:
            raise MobileLLMError(f"{file.path} has no token for unknown words. Download another GGUF file.")
        lowercase = file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
        strip_accents = file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
        return WordPiece(ids, unknown, lowercase=lowercase, strip_accents=strip_accents)

    def _per_token(self, file: GGUFFile, key: str, default: float) -> np.ndarray:
        values = file.get(key, np.ndarray, np.full(len(self), default))
        if values.shape != (len(self),):
            raise MobileLLMError(f"{key} has {values.size} entries for {len(self)} tokens. Download the file again.")
        return values.astype(type(default))

    def _named_id(self, file: GGUFFile, name: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        if key not in file.metadata:
            return default
        token = file.get(key, int)
        if not 0 <= token < len(self):
            raise MobileLLMError(f"{key} is {token}, but there are {len(self)} tokens. Download the file again.")
        return token

    def _find_end_tokens(self, file: GGUFFile, ids: dict[str, int], types: np.ndarray) -> frozenset[int]:
        found = [self.eos, self._named_id(file, "eot"), self._named_id(file, "eom"), *map(ids.get, _END_OF_TURN)]
        if "<s>" in ids and types[ids["<s>"]] == CONTROL:  # in Gemma and Qwen, <s> and </s> are just HTML
            found.append(ids.get("</s>"))
        return frozenset(token for token in found if token is not None)

    def _of_type(self, types: np.ndarray, *kinds: int) -> dict[str, int]:
        return {self._tokens[token]: token for kind in kinds for token in np.flatnonzero(types == kind).tolist()}
