"""Escapes the text of messages, so that it cannot become the special tokens that frame them.

While the template runs, each character of a message that could begin such a token ("<" and "[", as a rule) is replaced
by a placeholder that occurs nowhere else. Special tokens are found in the result, and only then are the characters put
back. So no trimming, joining or replacing by the template can assemble a token out of a message.
"""

import json
import re
from typing import Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.added_tokens import AddedTokens
from mobile_llm.text.markers import THINKING, THINKING_MARKERS
from mobile_llm.text.messages import Message, Tool
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.text.tool_calls import CALL_MARKERS

_PLACEHOLDERS = range(0x20000, 0x2A6E0)  # rare ideographs: printable and without case, so filters leave them alone
_KNOWN_MARKUP = " ".join([*THINKING_MARKERS, *CALL_MARKERS, "<tool_response> </tool_response>"])


class Escaper:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        # Files often store markers such as <think> and </tool_response> as user-defined, and not as control tokens.
        markup = source + _KNOWN_MARKUP
        markers = {
            text: token
            for text, token in tokenizer.user_defined.items()
            if re.fullmatch(r"<.+>|\[.+\]", text) and text in markup
        }
        self._source = source
        spelt = [text for text in ("<think>", "</think>") if text not in tokenizer.control]  # in one token or several
        self._marker = re.compile(f"({'|'.join(map(re.escape, [*markers, *spelt])) or '(?!)'})")
        self._special = AddedTokens(tokenizer.control | markers)
        self._ordinary = AddedTokens({text: i for text, i in tokenizer.user_defined.items() if text not in markers})
        self._first_characters = sorted({text[0] for text in self._special.ids})

    def placeholders(self, messages: list[Message], tools: list[Tool]) -> dict[str, str]:
        """For each character that can begin a special token, one that neither the chat nor the template uses."""
        used = set(json.dumps([messages, tools], ensure_ascii=False) + self._source)
        free = (character for character in map(chr, _PLACEHOLDERS) if character not in used)
        placeholders = dict(zip(self._first_characters, free, strict=False))
        if len(placeholders) < len(self._first_characters):
            raise MobileLLMError("The messages use over 40,000 rare ideographs. Send fewer at once.")
        return placeholders

    def escape_message(self, message: Message, placeholders: dict[str, str]) -> Message:
        """Markers stay in the model's own past replies, and in a system message, which may explain them."""
        escaped = {key: value if key == "role" else substitute(value, placeholders) for key, value in message.items()}
        if message["role"] in ("system", "assistant"):
            parts = self._marker.split(message["content"])  # text and markers in turn
            kept = self._markers_of_reply(parts) if message["role"] == "assistant" else range(1, len(parts), 2)
            escaped["content"] = "".join(
                part if index in kept else substitute(part, placeholders) for index, part in enumerate(parts)
            )
        return escaped

    def _markers_of_reply(self, parts: list[str]) -> set[int]:
        """Thinking markers count only around a leading block: templates drop all that precedes a quoted </think>."""
        kept = {index for index in range(1, len(parts), 2) if parts[index] not in THINKING_MARKERS}
        if len(parts) > 1 and not parts[0].strip() and parts[1] in THINKING:
            closing = THINKING[parts[1]]
            kept |= {1, parts.index(closing)} if closing in parts else {1}
        return kept

    def special_tokens(self, text: str) -> list[int]:
        """The special tokens in a rendered chat."""
        return [part for part in self._special.split(text) if isinstance(part, int)]

    def parts(self, text: str, placeholders: dict[str, str]) -> list[str | int]:
        """A rendered chat as added tokens and the plain text between them."""
        back = {placeholder: character for character, placeholder in placeholders.items()}
        parts: list[str | int] = []
        for part in self._special.split(text):
            parts += [part] if isinstance(part, int) else self._ordinary.split(substitute(part, back))
        return parts


def substitute(value: Any, placeholders: dict[str, str]) -> Any:
    """Replaces characters in every string of a JSON value."""
    if isinstance(value, dict):
        return {substitute(key, placeholders): substitute(item, placeholders) for key, item in value.items()}
    if isinstance(value, list):
        return [substitute(item, placeholders) for item in value]
    if isinstance(value, str):
        for character, placeholder in placeholders.items():
            value = value.replace(character, placeholder)
    return value
