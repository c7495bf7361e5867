"""A byte-level automaton over a schema's rules, built as it is walked.

A state is the set of ways to read the text so far, each a frame. A frame inside an array or object holds the state
of the unfinished value, so alternatives share their insides and nested `anyOf`s do not multiply. Every frame can
still reach the end: a byte that leads to a state is never regretted.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema.numbers import ANY_DECIMAL
from mobile_llm.text.schema.rules import Array, Choice, Literals, Number, Object, Rule, Schema, String

MAX_REMEMBERED = 100_000  # frames, summed over the remembered transitions
MAX_OPEN = 1024  # frames in a state and its insides: a byte takes time for each
MAX_INDENT = 32
SETTLED = Number(ANY_DECIMAL)
QUOTE, BACKSLASH, COMMA, COLON, SPACE, NEWLINE = b'"\\,: \n'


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


class InLiteral(NamedTuple):
    rule: Literals
    text: bytes = b""


class InNumber(NamedTuple):
    rule: Number
    text: bytes = b""


class InString(NamedTuple):
    rule: String
    length: float = 0  # characters begun; no longer counted once no limit can tell
    owed: str = ""


class Unopened(NamedTuple):
    rule: String | Array | Object
    depth: int


class Between(NamedTuple):
    """In an array or object, outside its members."""

    rule: Array | Object
    depth: int
    position: int = 0  # of the next item or listed property
    seen: frozenset[bytes] = frozenset()  # the keys so far that the schema does not list
    may_close: bool = True
    may_begin: bool = True  # a member; if not, a comma must come first
    gap: int = 0  # whitespace so far


class InKey(NamedTuple):
    at: Between
    text: bytes = b'"'
    owed: str | None = None  # None while spelling a listed key


class AfterKey(NamedTuple):
    value: "State"
    after: Between
    expected: int = COLON


class InValue(NamedTuple):
    value: "State"
    after: Between


Frame: TypeAlias = (
    InLiteral | InNumber | InString | Unopened | Between | InKey | AfterKey | InValue | None
)  # None: ended


HOPEFUL: dict[type, frozenset[int]] = {
    InString: frozenset(range(SPACE, 0xF5)),
    InKey: frozenset(range(SPACE, 0xF5)),
    InNumber: frozenset(b"0123456789.eE+-"),
    Unopened: frozenset(b'"[{'),
    Between: frozenset(b' \n\t,]}"[{-0123456789tfn'),
    AfterKey: frozenset(b": "),
    type(None): frozenset(),
}


class State:
    __slots__ = ("blurred", "complete", "frames", "hopeful", "next", "parts")

    def __init__(self, frames: frozenset[Frame]) -> None:
        self.frames = frames
        self.complete = None in frames
        self.next: dict[int, State | None] = {}
        # States share their insides, so a descent that did not keep its results would take exponential time.
        self.parts: tuple[float, State | None] | None = None
        self.blurred: State | None = None
        each = set(map(hopeful_bytes, frames))  # a quick first test: no other byte leads anywhere
        self.hopeful: frozenset[int] = each.pop() if len(each) == 1 else frozenset().union(*each)


def hopeful_bytes(frame: Frame) -> frozenset[int]:
    if isinstance(frame, InValue):
        return frame.value.hopeful
    if isinstance(frame, InLiteral):
        return bytes_after(frame.text, frame.rule.texts)
    if isinstance(frame, InKey) and frame.owed is None:
        assert isinstance(frame.at.rule, Object)
        return bytes_after(frame.text, frame.at.rule.keys)
    return HOPEFUL[type(frame)]


def bytes_after(prefix: bytes, texts: list[bytes]) -> frozenset[int]:
    return frozenset(text[len(prefix)] for text in starting_with(prefix, texts) if text != prefix)


def check_width(state: State) -> None:
    states, seen, count = [state], {state}, 0
    for each in states:
        count += len(each.frames)
        if count > MAX_OPEN:
            raise MobileLLMError(
                f"The schema's anyOfs leave more than {MAX_OPEN} alternatives open at once.\n"
                "Merge them, or begin each with a property whose const tells it from the others."
            )
        for frame in each.frames:
            if isinstance(frame, InValue | AfterKey) and frame.value not in seen:
                seen.add(frame.value)
                states.append(frame.value)


class Automaton:
    def __init__(self) -> None:
        self.states: dict[frozenset[Frame], State] = {}
        self.starts: dict[tuple[Choice, int], State] = {}
        self.stepped: list[State] = []  # one entry for each remembered transition
        self.remembered = 0

    def state(self, frames: Iterable[Frame]) -> State | None:
        key = frozenset(frames)
        state = self.states.get(key)
        if key and not state:
            state = self.states[key] = State(key)
        return state

    def start(self, choice: Choice, depth: int) -> State:
        """Before the first byte of a value. The choice must fit at this depth."""
        if (choice, depth) not in self.starts:
            frames: list[Frame] = []
            rules: list[Rule] = [choice]
            seen = set(rules)
            for rule in rules:
                if isinstance(rule, Choice):
                    fresh = [option for option in rule.options if option not in seen and option.fits(depth)]
                    seen.update(fresh)
                    rules += fresh
                elif isinstance(rule, Literals):
                    frames.append(InLiteral(rule))
                elif isinstance(rule, Number):
                    frames.append(InNumber(rule))
                elif isinstance(rule, String | Array | Object):
                    frames.append(Unopened(rule, depth))
            self.starts[choice, depth] = State(frozenset(frames))
        return self.starts[choice, depth]

    def step(self, state: State, byte: int, inner: bool = False) -> State | None:
        if byte in state.next:
            return state.next[byte]
        if byte not in state.hopeful:
            return None
        if self.remembered >= MAX_REMEMBERED:
            self.forget()
        following = self.state([successor for frame in state.frames for successor in self.successors(frame, byte)])
        if following and not inner:
            check_width(following)
        state.next[byte] = following
        self.stepped.append(state)
        self.remembered += len(following.frames) if following else 1
        return following

    def read(self, state: State, text: bytes) -> State | None:
        for byte in text:
            if (following := self.step(state, byte)) is None:
                return None
            state = following
        return state

    def forget(self) -> None:
        """States in use stay valid: they only lose what they had remembered."""
        for state in self.stepped:
            state.next.clear()
        self.stepped, self.states, self.starts, self.remembered = [], {}, {}, 0

    def successors(self, frame: Frame, byte: int) -> Iterator[Frame]:
        if isinstance(frame, InValue):
            yield from self.within(self.step(frame.value, byte, inner=True), frame.after)
        elif isinstance(frame, InString):
            yield from in_string(frame, byte)
        elif isinstance(frame, Between):
            yield from self.between(frame, byte)
        elif isinstance(frame, InKey):
            yield from self.in_key(frame, byte)
        elif isinstance(frame, AfterKey):
            if byte == frame.expected:
                yield InValue(frame.value, frame.after)
                if byte == COLON:
                    yield AfterKey(frame.value, frame.after, SPACE)
        elif isinstance(frame, InLiteral):
            text = frame.text + bytes([byte])
            for literal in starting_with(text, frame.rule.texts, most=2):
                yield None if literal == text else InLiteral(frame.rule, text)
        elif isinstance(frame, InNumber):
            if digits := frame.rule.range.extend(frame.text, byte):
                if frame.rule.range.settles(digits):  # from here on, such numbers share their states and masks
                    yield InNumber(SETTLED, b"1." + b"1" * len(digits.partition(b".")[2]))
                else:
                    yield InNumber(frame.rule, digits)
                if frame.rule.range.holds(digits):
                    yield None
        elif isinstance(frame, Unopened):
            if isinstance(frame.rule, String):
                if byte == QUOTE:
                    yield InString(frame.rule)
            elif byte == ord("[" if isinstance(frame.rule, Array) else "{"):
                yield Between(frame.rule, frame.depth + 1)

    def within(self, value: State | None, after: Between) -> Iterator[Frame]:
        if value and value.complete:
            yield after
        if value and len(value.frames) > value.complete:
            yield InValue(value, after)

    def between(self, at: Between, byte: int) -> Iterator[Frame]:
        rule = at.rule
        if byte in b" \n\t":  # one space, or a new line and its indent
            if (at.may_begin or is_whole(at)) and (byte != NEWLINE if at.gap else byte in b" \n"):
                gap = at.gap + 1 if at.gap or byte == NEWLINE else MAX_INDENT + 1
                if gap <= MAX_INDENT + 1:
                    yield at._replace(gap=gap)
        elif byte == ord("]" if isinstance(rule, Array) else "}"):
            if at.may_close and is_whole(at):
                yield None
        elif not at.may_begin:
            if byte == COMMA and not at.gap and has_more(at):
                yield at._replace(may_begin=True, may_close=False)
        elif isinstance(rule, Array):
            if has_more(at) and (value := self.step(self.start(item(rule, at.position), at.depth), byte, inner=True)):
                counted = rule.most if rule.most < math.inf else max(rule.fewest, len(rule.items) - 1)
                after = Between(rule, at.depth, int(min(at.position + 1, counted)), may_begin=False)
                yield from self.within(value, after)
        elif byte == QUOTE:
            at = Between(rule, at.depth, at.position, at.seen)
            if may_list(at, rule, range(at.position, len(rule.values))):
                yield InKey(at)
            if is_whole(at) and rule.other_values.fits(at.depth):
                yield InKey(at, owed="")

    def in_key(self, frame: InKey, byte: int) -> Iterator[Frame]:
        at, rule, text = frame.at, frame.at.rule, frame.text + bytes([byte])
        assert isinstance(rule, Object)
        if frame.owed is None:
            if not may_list(at, rule, (rule.positions[key] for key in starting_with(text, rule.keys))):
                return
            if (position := rule.positions.get(text)) is None:
                yield InKey(at, text)
            else:
                after = Between(rule, at.depth, position + 1, may_begin=False)
                yield AfterKey(self.start(rule.values[position], at.depth), after)
        elif byte == QUOTE and not frame.owed:
            if text not in rule.positions and text not in at.seen:
                after = Between(rule, at.depth, len(rule.values), at.seen | {text}, may_begin=False)
                yield AfterKey(self.start(rule.other_values, at.depth), after)
        elif byte != BACKSLASH and byte in CHARACTER[frame.owed]:  # with no escapes, a key has just one spelling
            yield InKey(at, text, CHARACTER[frame.owed][byte])

    def split(self, state: State) -> tuple[float, State | None]:
        """How many characters of any plain text may come next (-1 outside strings), and the frames that are fussier."""
        if state.parts:
            return state.parts
        room, others = -1.0, list[Frame]()
        for frame in state.frames:
            if isinstance(frame, InValue):
                inner_room, inner = self.split(frame.value)
                room = max(room, inner_room)
                others += [InValue(inner, frame.after)] if inner else []
            elif isinstance(frame, InString) and not frame.owed:
                room = max(room, frame.rule.longest - frame.length)
            elif isinstance(frame, InKey) and frame.owed == "":
                room = math.inf
            else:
                others.append(frame)
        state.parts = room, state if room < 0 else self.state(others)
        return state.parts


def can_write(schema: Schema, text: str) -> bool:
    """Whether decoding under the schema could give this text. If so, it validates."""
    automaton = Automaton()
    state = automaton.read(automaton.start(schema.root, 0), text.encode())
    return state is not None and state.complete


def in_string(frame: InString, byte: int) -> Iterator[Frame]:
    rule, length, owed = frame
    if owed:
        if byte in CHARACTER[owed]:
            yield InString(rule, length, CHARACTER[owed][byte])
    elif byte == QUOTE:
        if length >= rule.shortest:
            yield None
    elif length < rule.longest and byte in CHARACTER[""]:
        yield InString(rule, length + (length < rule.shortest or rule.longest < math.inf), CHARACTER[""][byte])


def item(rule: Array, position: int) -> Choice:
    return rule.items[min(position, len(rule.items) - 1)]


def is_whole(at: Between) -> bool:
    if isinstance(at.rule, Array):
        return at.position >= at.rule.fewest
    return not at.rule.required or at.position > at.rule.required[-1]


def has_more(at: Between) -> bool:
    rule = at.rule
    if isinstance(rule, Array):
        return at.position < rule.most and item(rule, at.position).fits(at.depth)
    return rule.other_values.fits(at.depth) or may_list(at, rule, range(at.position, len(rule.values)))


def may_list(at: Between, rule: Object, positions: Iterable[int]) -> bool:
    """Whether one of these properties may come next: none goes backwards, or skips a required one."""
    index = bisect_left(rule.required, at.position)
    last = rule.required[index] if index < len(rule.required) else math.inf
    return any(at.position <= position <= last and rule.values[position].fits(at.depth) for position in positions)


def starting_with(prefix: bytes, texts: list[bytes], most: int | None = None) -> list[bytes]:
    first = bisect_left(texts, prefix)
    end = bisect_left(texts, prefix + b"\xff", first)  # UTF-8 has no such byte
    return texts[first : end if most is None else min(end, first + most)]
