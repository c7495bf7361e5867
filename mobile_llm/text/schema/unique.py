"""Keeps the items of an array distinct, and the keys of an object, without ever leading into a dead end.

An unfinished value may go on only while some ending makes it differ from those before it. The first ending tried
nearly always does.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from mobile_llm.text.schema.keywords import identity

if TYPE_CHECKING:
    from mobile_llm.text.schema.automaton import State

Step = Callable[["State", int], "State | None"]
MAX_STEPS = 4000  # of one search, beyond what the values seen account for
# Bytes in the order tried: those that close a value first, and those that open a deeper one late.
ORDER = bytes(dict.fromkeys(b'"}],:1234567890tfn' + bytes(range(0x21, 0x100)).translate(None, b"[{\\") + b"[{ \\"))
WHOLE_STRINGS = re.compile(rb'(?:[^"]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)


def value_of(text: bytes) -> Any:
    return identity(json.loads(text.decode()))


def open_string(text: bytes) -> bytes | None:
    """What has been written of the string in which `text` ends. None if it ends outside strings."""
    whole = WHOLE_STRINGS.match(text)
    assert whole
    return text[whole.end() + 1 :] if whole.end() < len(text) else None


def can_differ(step: Step, state: "State", text: bytes, seen: frozenset[Any]) -> bool:
    """Whether a value that begins with `text`, and is at `state`, can end as one that is not in `seen`."""
    if not seen:
        return True
    if state.ending is not None and value_of(text + state.ending) not in seen:
        return True
    try:
        for ending in endings(step, state, text, MAX_STEPS + 16 * len(seen)):
            state.ending = ending
            if value_of(text + ending) not in seen:
                return True
    except SearchTooLong:
        return state.ending is None  # a value so long that no ending was reached is unlikely to repeat one
    return False


class SearchTooLong(Exception):
    pass


def endings(step: Step, state: "State", text: bytes, budget: int) -> Iterator[bytes]:
    """Depth first. A path passes through a state at most twice, and has no white space outside strings."""

    def moves(state: "State", ending: bytes) -> Iterator[tuple["State", bytes]]:
        for byte in filter(state.next_bytes.__contains__, ORDER):
            if (byte != ord(" ") or open_string(text + ending) is not None) and (following := step(state, byte)):
                yield following, ending + bytes([byte])

    if state.complete:
        yield b""
    path, choices = [state], [moves(state, b"")]
    while choices:
        if not (budget := budget - 1):
            raise SearchTooLong
        move = next(choices[-1], None)
        if move is None:
            del path[-1], choices[-1]
        elif path.count(move[0]) < 2:
            if move[0].complete:
                yield move[1]
            path.append(move[0])
            choices.append(moves(*move))


def remainders(text: bytes, seen: frozenset[Any]) -> list[str] | None:
    """Inside a string: how it would go on to spell one that is in `seen`. None if `text` ends inside a character."""
    try:
        start = json.loads((b'"%s"' % (open_string(text) or b"")).decode())
    except ValueError:
        return None
    return [earlier[len(start) :] for earlier in strings_in(seen) if earlier.startswith(start)]


@functools.lru_cache(16)
def strings_in(seen: frozenset[Any]) -> list[str]:
    """All those in a set of identities, keys included."""
    values = list(seen)
    for value in values:
        values += value if isinstance(value, tuple | frozenset) else ()
    return [value for value in values if isinstance(value, str)]
