"""Messages to token ids, by the template in the model's file."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.escaping import Guard, hide
from mobile_llm.text.markers import THINKING, open_thinking
from mobile_llm.text.messages import Message, Tool, clean_messages, clean_tools
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights.gguf_file import GGUFFile

if TYPE_CHECKING:
    from mobile_llm.text.capabilities import Dialect

_KEY = "tokenizer.chat_template"


class ChatTemplate:
    """Nothing is compiled until a chat needs it, so a broken template does not stand in the way of plain completion.

    `messages` and `tools` have OpenAI's shape. `think=None` leaves thinking as the template has it.
    """

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._plain_source = file.metadata.get(_KEY)
        self._tool_source = file.metadata.get(f"{_KEY}.tool_use", self._plain_source)
        self._compiled: dict[str, tuple[Dialect, Guard]] = {}

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        think: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt as text, to be read. Only `encode` keeps messages apart from control tokens."""
        return self._render(clean_messages(messages), clean_tools(tools), think, add_generation_prompt)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        think: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        chat, offered = clean_messages(messages), clean_tools(tools)
        guard = self._compile(offered)[1]
        text = self._render(chat, offered, think, add_generation_prompt)
        swaps = guard.stand_ins(chat, offered)
        hidden = [guard.hide_message(message, swaps) for message in chat], hide(offered, swaps)
        if hidden != (chat, offered):
            guarded = self._render(*hidden, think, add_generation_prompt)
            if guard.frame(guarded) != guard.frame(text):  # or else no message spelled a token, and `text` is exact
                text = guarded
        return self._tokenizer.with_bos(self._tokenizer.encode_parts(guard.parts(text, swaps)))

    def _render(self, messages: list[Message], tools: list[Tool], think: bool | None, generation_prompt: bool) -> str:
        dialect = self._compile(tools)[0]
        text = dialect.render(messages, tools, think, generation_prompt)
        if think is False and generation_prompt:  # where the template has no switch, the block is closed for the model
            if closing := open_thinking(text):
                return f"{text}\n{closing}\n\n"
            if "[THINK]" in dialect.source and "[THINK]" in text:  # Mistral asks for it in the system message
                return f"{text}[THINK]{THINKING['[THINK]']}"
        return text

    def _compile(self, tools: list[Tool]) -> "tuple[Dialect, Guard]":
        source = self._tool_source if tools else self._plain_source
        if not isinstance(source, str) or not source.strip():
            raise MobileLLMError(
                "This file has no chat template, so it is a base model or was converted before 2024.\n"
                "Use a recent file of an instruct model, or continue plain text with `run --raw` or generate()."
            )
        if source not in self._compiled:
            from mobile_llm.text.capabilities import Dialect  # Jinja is slow to import

            self._compiled[source] = Dialect(source, self._tokenizer), Guard(self._tokenizer, source)
        return self._compiled[source]
