"""Reads a text of any length in parts, and condenses it to notes that fit the context."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mobile_llm.apps.documents.formats import Block
from mobile_llm.apps.documents.passages import passages
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM

PART_TOKENS = 1536  # attention makes a longer part slower by the token, and small models lose its middle
NOTE_SHARE = 8  # a part's tokens for each one of its notes
LEAST_PART_TOKENS = 64
TOGETHER = 4  # parts
NOTES_LEAD = "Notes on each part of a long text, in order:\n\n"
REQUEST = "Summarise the text above."
PART_REQUEST = "Summarise the text above in a few sentences, in its own language. Keep names, numbers and conclusions."


def summary_prompt(
    llm: "LLM", text: str, room: int, wish: str, progress: Callable[[str, int, int], None], options: Mapping[str, Any]
) -> str:
    """A message that asks for the summary. `options` are those of its reply."""
    sampling = {name: options[name] for name in ("seed", "temperature") if name in options}
    room -= len(llm.tokenizer.encode(f"{NOTES_LEAD}\n\n{REQUEST}"))
    notes = condense(llm, text, room, wish, progress, **sampling)
    return f"{'' if notes is text else NOTES_LEAD}{notes}\n\n{REQUEST} {wish}".rstrip()


def condense(
    llm: "LLM", text: str, room: int, wish: str, progress: Callable[[str, int, int], None], **options: Any
) -> str:
    """The text if it has at most `room` tokens; or else notes on each part, and notes on those, until they fit.

    `wish` is what the user asks of the summary. `options` are LLM.chat's.
    """
    request = PART_REQUEST + (f" They are for this request: {wish}" if wish else "")
    overhead = len(llm.prompt_tokens([{"role": "user", "content": f"\n\n{request}"}], think=False))
    size = min(PART_TOKENS, (llm.context - overhead) * 3 // 4)
    if min(size, room) < LEAST_PART_TOKENS:
        raise MobileLLMError(f"A context of {llm.context} tokens has no room to summarise in. Raise --context.")
    options |= {"max_tokens": max(min(size // NOTE_SHARE, room // 2), 8), "think": False, "drop_old_turns": False}
    label, before = "Summarising", math.inf
    while True:
        parts = list(_parts(llm, text, size))
        if (total := sum(tokens for _, tokens in parts)) <= room:
            return text
        if total >= before:
            raise MobileLLMError("The model's notes are no shorter than the text. Use another model.")
        notes: list[str] = []
        for start in range(0, len(parts), TOGETHER):
            progress(label, start, len(parts))
            notes += _notes(llm, [f"{part}\n\n{request}" for part, _ in parts[start : start + TOGETHER]], options)
        progress(label, len(parts), len(parts))
        text, label, before = "\n\n".join(notes), "Joining the summaries", total


def _parts(llm: "LLM", text: str, size: int) -> Iterator[tuple[str, int]]:
    """Each has at most `size` tokens, and comes with their number."""
    part, total = "", 0
    for passage in passages([Block(1, text)], size - 1):  # a byte is at most a token
        tokens = len(llm.tokenizer.encode(passage.text))
        if total + tokens > size:
            yield part, total
            part, total = "", 0
        part, total = part + passage.text, total + tokens
    yield part, total


def _notes(llm: "LLM", prompts: Iterable[str], options: dict[str, Any]) -> list[str]:
    shown, llm.progress = llm.progress, None  # the prompts' own bars would hide the summary's
    replies = llm.chat_many([[{"role": "user", "content": prompt}] for prompt in prompts], **options)
    try:
        for reply in replies:
            reply.read()
            if reply.finish_reason not in ("stop", "length", "context"):
                cause = (
                    "the battery is low. Plug in, and try"
                    if reply.finish_reason == "battery"
                    else "it was stopped. Try"
                )
                raise MobileLLMError(f"The summary is not finished: {cause} again.")
        return [reply.text.strip() for reply in replies]
    finally:
        llm.progress = shown
        for reply in replies:
            reply.cancel()
