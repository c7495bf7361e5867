"""Messages to token ids, by the template in the model's file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.escaping import Escaper, substitute
from mobile_llm.text.markers import THINKING, open_thinking, without_empty_thinking
from mobile_llm.text.messages import (
    PICTURE,
    Message,
    PicturePart,
    Tool,
    clean_messages,
    clean_tools,
    pictures_of,
    split_prefill,
)
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights.gguf_file import GGUFFile

if TYPE_CHECKING:
    from mobile_llm.text.capabilities import TemplateCapabilities

_KEY = "tokenizer.chat_template"
# Gives the token that a template writes for a picture, and the text and ids that stand for each of the pictures.
SpellPictures = Callable[[Sequence[PicturePart], Tokenizer], tuple[str, list[list[str | list[int]]]]]


class ChatTemplate:
    """Nothing is compiled until a chat needs it, so a broken template does not stand in the way of plain completion.

    `messages` and `tools` have OpenAI's shape. `think=None` leaves thinking as the template has it. A last
    assistant's message is left open for the model to continue, unless `add_generation_prompt` is false.
    """

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, spell_pictures: SpellPictures | None = None) -> None:
        self._tokenizer, self._spell_pictures = tokenizer, spell_pictures
        self._plain_source = file.metadata.get(_KEY)
        self._tool_source = file.metadata.get(f"{_KEY}.tool_use", self._plain_source)
        self._compiled: dict[str, tuple[TemplateCapabilities, Escaper]] = {}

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
        marker, pictures = self._pictures(pictures_of(messages))
        escaper = self._compile(offered)[1]
        placeholders = escaper.placeholders(chat, offered)
        escaped = [escaper.escape_message(message, placeholders) for message in chat], substitute(offered, placeholders)
        text = self._render(*escaped, think, add_generation_prompt)
        if escaped != (chat, offered):
            # A template may treat "<" unlike its placeholder, so the plain text is used if it spells no special token
            # and loses no text: templates drop what precedes a quoted </think>.
            with suppress(MobileLLMError):
                plain = self._render(chat, offered, think, add_generation_prompt)
                is_same = escaper.special_tokens(plain) == escaper.special_tokens(text) and len(plain) >= len(text)
                text = plain if is_same else text
        parts = escaper.parts(_with_spellings(text, marker, pictures) if pictures else text, placeholders)
        return self._tokenizer.with_bos(self._tokenizer.encode_parts(_with_tiles(parts, pictures)))

    def prefill(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        think: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        """The start of the reply, with its thinking markers, that a last assistant's message gives. Often empty."""
        _, thinking, text = split_prefill(clean_messages(messages))
        return _spell_prefill(thinking, text, self._compile(clean_tools(tools))[0].thinking_opening, think)

    def thinking_opening(self, tools: Sequence[Mapping[str, Any]] | None = None) -> str:
        """The marker with which the model would begin to think."""
        return self._compile(clean_tools(tools))[0].thinking_opening or "<think>"

    @property
    def can_think(self) -> bool:
        return has_thinking(str(self._plain_source))

    def _pictures(self, parts: list[PicturePart]) -> tuple[str, list[list[str | list[int]]]]:
        if parts and not self._spell_pictures:
            raise MobileLLMError("Pictures need a model with a projector. Pass them to LLM.chat().")
        return self._spell_pictures(parts, self._tokenizer) if parts and self._spell_pictures else ("", [])

    def _render(self, messages: list[Message], tools: list[Tool], think: bool | None, generation_prompt: bool) -> str:
        template = self._compile(tools)[0]
        if not generation_prompt:
            return template.render(messages, tools, think, False)
        history, thinking, text = split_prefill(messages)
        prompt = template.render(history, tools, think, True)
        prefill = _spell_prefill(thinking, text, template.thinking_opening, think)
        if prefill.lstrip().startswith(tuple(THINKING)):
            return without_empty_thinking(prompt) + prefill
        # A block that the template opens regardless is closed for the model, if it is to answer at once.
        if (closing := open_thinking(prompt)) and (think is False or text) and closing not in text:
            return f"{prompt}\n{closing}\n\n{text}"
        if think is False and "[THINK]" in template.source and "[THINK]" in prompt:  # Mistral's system message asks
            return f"{prompt}[THINK]{THINKING['[THINK]']}{text}"
        return prompt + text

    def _compile(self, tools: list[Tool]) -> "tuple[TemplateCapabilities, Escaper]":
        source = self._tool_source if tools else self._plain_source
        if not isinstance(source, str) or not source.strip():
            raise MobileLLMError(
                "This file has no chat template, so it is a base model or was converted before 2024.\n"
                "Use a recent file of an instruct model, or continue plain text with `run --raw` or generate()."
            )
        if source not in self._compiled:
            from mobile_llm.text.capabilities import TemplateCapabilities  # Jinja is slow to import

            self._compiled[source] = TemplateCapabilities(source, self._tokenizer), Escaper(self._tokenizer, source)
        return self._compiled[source]


def has_thinking(source: str) -> bool:
    """Whether a template has a switch or a marker for thinking."""
    return any(word in source for word in (*THINKING, "thinking"))


def _with_spellings(text: str, marker: str, pictures: list[list[str | list[int]]]) -> str:
    """Each marker gives way to its picture's text, with PICTURE for each tile. White space merges across it."""
    first, *others = text.split(marker)
    if len(others) != len(pictures):
        raise MobileLLMError(
            f"The model's chat template shows {len(others)} of the {len(pictures)} pictures.\n"
            "Put them in the user's messages, or use a recent file of the model."
        )
    spellings = ("".join(part if isinstance(part, str) else PICTURE for part in picture) for picture in pictures)
    return first + "".join(spelling + after for spelling, after in zip(spellings, others, strict=True))


def _with_tiles(parts: list[str | int], pictures: list[list[str | list[int]]]) -> Iterator[str | int]:
    tiles = (part for picture in pictures for part in picture if not isinstance(part, str))
    for part in parts:
        first, *others = part.split(PICTURE) if isinstance(part, str) else [part]
        yield first
        for text in others:
            yield from (*next(tiles), text)


def _spell_prefill(thinking: str, text: str, opening: str | None, think: bool | None) -> str:
    """As the model would have written them. Thinking with no text after it is left open."""
    if not thinking:
        return text
    opening = opening or "<think>"
    newline = "" if opening == "[THINK]" else "\n"  # Mistral's markers touch their text
    if not text and think is not False:
        return opening + newline + thinking
    return f"{opening}{newline}{thinking}{newline}{THINKING[opening]}" + ("\n\n" if opening == "<think>" else "") + text
