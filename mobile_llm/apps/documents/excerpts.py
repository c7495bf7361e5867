"""Puts the chosen passages before a question, and says where they are from."""

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mobile_llm.apps.chats import Message
from mobile_llm.apps.documents import formats
from mobile_llm.apps.documents.index import Found
from mobile_llm.apps.documents.library import Search
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM

CONTEXT_SHARE = 1 / 2  # for passages: they are read anew for each question, and the chat needs the rest
GAP = "\n...\n"
LEAD = "Passages from my documents:"
REQUEST = "Use these passages where they help with this:"


class Excerpt(NamedTuple):
    """Passages that follow each other."""

    file: str
    unit: str
    first: int
    last: int
    text: str

    @property
    def places(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


class Reading(NamedTuple):
    messages: list[Message]  # for the model
    excerpts: list[Excerpt]
    note: str  # for the user

    @property
    def sources(self) -> list[str]:
        """A line for each file, such as "notes/shed.md, lines 3-9, 40"."""
        return list(map(_source, _by_file(self.excerpts)))


def reading(llm: "LLM", messages: list[Message], search: Search, roots: Sequence[Path], reply_room: int) -> Reading:
    """The last message gets as many of the best passages as its share of the context holds."""
    question = messages[-1]["content"]
    needed = len(llm.prompt_tokens([*(each for each in messages if each["role"] == "system"), messages[-1]]))
    free = llm.context - reply_room - needed - len(llm.tokenizer.encode(f"{LEAD}\n\n{REQUEST}\n"))
    room, chosen = int(llm.context * CONTEXT_SHARE), list[Found]()
    for found in search.found:
        is_named = any(each.path == found.path for each in chosen)
        shown = GAP + found.passage.text.strip() if is_named else _shown(_excerpts([found], roots))
        tokens = len(llm.tokenizer.encode(shown)) + 2
        if tokens > free or (chosen and tokens > room):
            break
        room, free = room - tokens, free - tokens
        chosen.append(found)
    if not search.found:
        return Reading(messages, [], "The documents hold no text that can be read.")
    if not chosen:
        raise MobileLLMError(
            f"A context of {llm.context} tokens has no room for a passage. Ask less, or raise --context."
        )
    excerpts = _excerpts(chosen, roots)
    content = "\n\n".join([LEAD, *map(_shown, _by_file(excerpts)), f"{REQUEST}\n{question}"])
    way = "words and meaning" if search.by_meaning else "words alone"
    note = f"The documents do not fit the context, so only {len(chosen)} of {search.total:,} passages are read"
    return Reading(
        [*messages[:-1], messages[-1] | {"content": content}],
        excerpts,
        f"{note}, chosen by {way}. {search.note}".rstrip(),
    )


def label(path: Path, roots: Sequence[Path]) -> str:
    """A file's name, from the folder that was attached on. It is one line, and valid text."""
    root = next((root for root in roots if path.is_relative_to(root)), path)
    return " ".join(os.fsencode(path.relative_to(root.parent)).decode(errors="replace").split())


def _excerpts(found: Sequence[Found], roots: Sequence[Path]) -> list[Excerpt]:
    """In the files' order."""
    runs: list[list[Found]] = []
    for each in sorted(found):
        if runs and (runs[-1][-1].path, runs[-1][-1].number + 1) == (each.path, each.number):
            runs[-1].append(each)
        else:
            runs.append([each])
    return [
        Excerpt(
            label(run[0].path, roots),
            formats.format_of(run[0].path).unit,
            run[0].passage.first,
            run[-1].passage.last,
            "".join(each.passage.text for each in run).strip("\n").rstrip(),
        )
        for run in runs
    ]


def _by_file(excerpts: list[Excerpt]) -> list[list[Excerpt]]:
    return [list(own) for _, own in groupby(excerpts, lambda each: each.file)]


def _shown(own: list[Excerpt]) -> str:
    """The model gets only the file's name: folders and numbers would take a third of the room."""
    return f"[{own[0].file.rpartition('/')[2]}]\n{GAP.join(each.text for each in own)}"


def _source(own: list[Excerpt]) -> str:
    places = list(dict.fromkeys(each.places for each in own))
    return f"{own[0].file}, {own[0].unit}{'s' * (len(places) > 1 or own[0].first != own[0].last)} {', '.join(places)}"
