"""The inside of a JSON string, a byte at a time: UTF-8, escapes, lengths and patterns."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mobile_llm.text.schema.rules import String

QUOTE, BACKSLASH = b'"\\'
# Spans of code points. Under a pattern, other ASCII has no escape: a model that wanted \n would be led to \u0040.
ESCAPABLE = ((0, 0x1F), (QUOTE, QUOTE), (ord("/"), ord("/")), (BACKSLASH, BACKSLASH), (0x7F, 0xFFFF))
ANY = ((0, 0x10FFFF),)


def character_table() -> dict[str, dict[int, str]]:
    """One character of a JSON string: what is still owed, and the byte, give what is owed next ("" for nothing)."""

    def on(values: Iterable[int], owed: str) -> dict[int, str]:
        return dict.fromkeys(values, owed)

    digit = b"0123456789abcdefABCDEF"
    first = on(range(0x20, 0x80), "") | on(range(0xC2, 0xE0), "1") | on(range(0xE1, 0xF0), "2")
    first |= on(range(0xF1, 0xF4), "3") | {0xE0: "E0", 0xED: "ED", 0xF0: "F0", 0xF4: "F4", BACKSLASH: "\\"}
    del first[QUOTE]
    return {
        "": first,
        "1": on(range(0x80, 0xC0), ""),
        "2": on(range(0x80, 0xC0), "1"),
        "3": on(range(0x80, 0xC0), "2"),
        "E0": on(range(0xA0, 0xC0), "1"),  # these four shut out overlong forms, surrogates and all past U+10FFFF
        "ED": on(range(0x80, 0xA0), "1"),
        "F0": on(range(0x90, 0xC0), "2"),
        "F4": on(range(0x80, 0x90), "2"),
        "\\": on(b'"\\/bfnrt', "") | on(b"u", "xxxx"),
        "xxxx": on(digit, "xxx") | on(b"dD", "Dxxx"),
        "xxx": on(digit, "xx"),
        "xx": on(digit, "x"),
        "x": on(digit, ""),
        "Dxxx": on(b"01234567", "xx") | on(b"89abAB", "xx+low"),  # a high surrogate must be followed by a low one
        "xx+low": on(digit, "x+low"),
        "x+low": on(digit, "low"),
        "low": on(b"\\", "low u"),
        "low u": on(b"u", "low D"),
        "low D": on(b"dD", "low C"),
        "low C": on(b"cdefCDEF", "xx"),
    }


CHARACTER = character_table()


class InString(NamedTuple):
    rule: String
    length: float = 0  # characters begun; no longer counted once no limit can tell
    owed: str = ""


class InPattern(NamedTuple):
    """In a string that has a pattern."""

    rule: String
    node: int = 0  # the state of the pattern's automaton
    length: int = 0  # whole characters; counted only if there is a greatest length
    owed: str = ""
    begun: bytes = b""  # of a character


def in_string(frame: InString, byte: int) -> Iterator[InString | None]:
    rule, length, owed = frame
    if owed:
        if byte in CHARACTER[owed]:
            yield InString(rule, length, CHARACTER[owed][byte])
    elif byte == QUOTE:
        if length >= rule.shortest:
            yield None
    elif length < rule.longest and byte in CHARACTER[""]:
        yield InString(rule, length + (length < rule.shortest or rule.longest < math.inf), CHARACTER[""][byte])


def in_pattern(frame: InPattern, byte: int) -> Iterator[InPattern | None]:
    rule, node, length, owed, begun = frame
    assert rule.pattern
    if byte == QUOTE and not owed:
        if rule.pattern.accepting[node]:
            yield None
    elif (now_owed := CHARACTER[owed].get(byte)) is not None and now_owed != "xx+low":  # no surrogate pairs here
        begun += bytes([byte])
        first, last = code_points(begun, now_owed)
        spans = ((max(first, low), min(last, high)) for low, high in (ESCAPABLE if begun[0] == BACKSLASH else ANY))
        most = rule.longest - length - 1
        found = (each for low, high in spans if low <= high for each in rule.pattern.targets(node, low, high, most))
        target = next(found, None)
        if target is not None and now_owed:
            yield InPattern(rule, node, length, now_owed, begun)
        elif target is not None:
            yield InPattern(rule, target, length + (rule.longest < math.inf))


def fits_pattern(frame: InPattern, codes: Sequence[int]) -> bool:
    """Whether these characters may come next."""
    pattern = frame.rule.pattern
    assert pattern
    node = pattern.read(frame.node, codes)
    return node is not None and frame.length + len(codes) + pattern.distance[node] < frame.rule.longest + 1


def code_points(begun: bytes, owed: str) -> tuple[int, int]:
    """The least and the greatest character whose spelling begins so."""
    if not owed:
        code = begun[0] if len(begun) == 1 else ord(json.loads(b'"%s"' % begun))
        return code, code
    if begun[0] == BACKSLASH:
        return int(begun[2:].ljust(4, b"0"), 16), int(begun[2:].ljust(4, b"f"), 16)
    ends = []
    for extreme in (min, max):
        text, rest = begun, owed
        while rest:
            text += bytes([extreme(CHARACTER[rest])])
            rest = CHARACTER[rest][text[-1]]
        ends.append(ord(text.decode()))
    return ends[0], ends[1]
