"""Keeps the text of messages from becoming the tokens that frame them.

While the template runs, each character of a message that could begin such a token ("<" and "[", as a rule) is swapped
for one that occurs nowhere else. Tokens are found in the result, and only then are the characters put back. So no
trimming, joining or replacing by the template can assemble a token out of a message.
"""

import json
import re
from typing import Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.added_tokens import AddedTokens
from mobile_llm.text.markers import THINKING
from mobile_llm.text.messages import Message, Tool
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.text.tool_calls import CALL_MARKERS

_STAND_INS = range(0x20000, 0x2A6E0)  # rare ideographs: printable and without case, so filters leave them alone
_KNOWN_MARKUP = " ".join([*THINKING, *THINKING.values(), *CALL_MARKERS, "<tool_response> </tool_response>"])


class Guard:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        # Files often store markers such as <think> and </tool_response> as user-defined, and not as control tokens.
        markup = source + _KNOWN_MARKUP
        markers = {
            text: token
            for text, token in tokenizer.user_defined.items()
            if re.fullmatch(r"<.+>|\[.+\]", text) and text in markup
        }
        self._source = source
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._framing = AddedTokens(tokenizer.control | markers)
        self._ordinary = AddedTokens({text: i for text, i in tokenizer.user_defined.items() if text not in markers})
        self._firsts = sorted({text[0] for text in self._framing.ids})

    def stand_ins(self, messages: list[Message], tools: list[Tool]) -> dict[str, str]:
        used = set(json.dumps([messages, tools], ensure_ascii=False) + self._source)
        free = (character for character in map(chr, _STAND_INS) if character not in used)
        swaps = dict(zip(self._firsts, free, strict=False))
        if len(swaps) < len(self._firsts):
            raise MobileLLMError("The messages use over 40,000 rare ideographs. Send fewer at once.")
        return swaps

    def hide_message(self, message: Message, swaps: dict[str, str]) -> Message:
        """Markers stay in the model's own past replies, and in a system message, which may explain them."""
        hidden = {key: value if key == "role" else hide(value, swaps) for key, value in message.items()}
        if message["role"] in ("system", "assistant"):
            parts = self._marker.split(message["content"])  # text and markers in turn
            hidden["content"] = "".join(part if index % 2 else hide(part, swaps) for index, part in enumerate(parts))
        return hidden

    def frame(self, text: str) -> list[int]:
        """The framing tokens of a rendered chat."""
        return [part for part in self._framing.split(text) if isinstance(part, int)]

    def parts(self, text: str, swaps: dict[str, str]) -> list[str | int]:
        """A rendered chat as added tokens and the plain text between them."""
        back = {stand_in: character for character, stand_in in swaps.items()}
        parts: list[str | int] = []
        for part in self._framing.split(text):
            parts += [part] if isinstance(part, int) else self._ordinary.split(hide(part, back))
        return parts


def hide(value: Any, swaps: dict[str, str]) -> Any:
    """Swaps characters in every string of a JSON value."""
    if isinstance(value, dict):
        return {hide(key, swaps): hide(item, swaps) for key, item in value.items()}
    if isinstance(value, list):
        return [hide(item, swaps) for item in value]
    if isinstance(value, str):
        for character, stand_in in swaps.items():
            value = value.replace(character, stand_in)
    return value
