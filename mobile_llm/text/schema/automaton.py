"""A byte-level automaton over a schema's rules, built as it is walked.

A state is the set of ways to read the text so far, each a frame. A frame inside an array or object holds the state
of the unfinished value, so alternatives share their insides and nested `anyOf`s do not multiply. Every frame can
still reach the end: a byte that leads to a state is never regretted.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema.compiler import Schema
from mobile_llm.text.schema.numbers import ANY_DECIMAL
from mobile_llm.text.schema.rules import Array, Choice, Literals, Number, Object, Rule, String
from mobile_llm.text.schema.strings import BACKSLASH, CHARACTER, QUOTE, InPattern, InString, in_pattern, in_string
from mobile_llm.text.schema.unique import can_differ, remainders, value_of

MAX_REMEMBERED = 100_000  # frames, summed over the remembered transitions
MAX_OPEN = 1024  # frames in a state and its insides: a byte takes time for each
MAX_INDENT = 32
IN_RANGE = Number(ANY_DECIMAL)  # stands for any number that no further digit can take out of its range
COMMA, COLON, SPACE, NEWLINE = b",: \n"


class InLiteral(NamedTuple):
    rule: Literals
    text: bytes = b""


class InNumber(NamedTuple):
    rule: Number
    text: bytes = b""


class Unopened(NamedTuple):
    rule: String | Array | Object
    depth: int


class Between(NamedTuple):
    """In an array or object, outside its members."""

    rule: Array | Object
    depth: int
    position: int = 0  # of the next item or listed property
    seen: frozenset[Any] = frozenset()  # the unlisted keys so far, or the items of an array that must be distinct
    written: float = 0  # an object's properties; no longer counted once no limit can tell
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
    after: Between | AfterKey


class InDistinct(NamedTuple):
    """In a value that must differ from earlier ones: an item under uniqueItems, or a key that has a pattern."""

    value: "State"
    after: Between | AfterKey
    text: bytes
    taken: frozenset[Any]


Nested = InValue | AfterKey | InDistinct
Frame: TypeAlias = (
    InLiteral | InNumber | InString | InPattern | Unopened | Between | InKey | Nested | None
)  # None: ended


NEXT_BYTES: dict[type, frozenset[int]] = {
    InString: frozenset(range(SPACE, 0xF5)),
    InPattern: frozenset(range(SPACE, 0xF5)),
    InKey: frozenset(range(SPACE, 0xF5)),
    InNumber: frozenset(b"0123456789.eE+-"),
    Unopened: frozenset(b'"[{'),
    Between: frozenset(b' \n\t,]}"[{-0123456789tfn'),
    AfterKey: frozenset(b": "),
    type(None): frozenset(),
}


class State:
    __slots__ = ("complete", "ending", "frames", "has_distinct", "mask_key", "next", "next_bytes", "parts")

    def __init__(self, frames: frozenset[Frame]) -> None:
        self.frames = frames
        self.complete = None in frames
        self.next: dict[int, State | None] = {}
        # States share their insides, so a descent that did not keep its results would take exponential time.
        self.parts: tuple[float, State | None] | None = None
        self.mask_key: State | None = None
        self.ending: bytes | None = None  # some bytes that complete the value, once they have been looked for
        self.has_distinct: bool = any(map(has_distinct, frames))
        each = set(map(next_bytes, frames))  # a quick first test: no other byte leads anywhere
        self.next_bytes: frozenset[int] = each.pop() if len(each) == 1 else frozenset().union(*each)


def has_distinct(frame: Frame) -> bool:
    """Whether a next token may be refused for repeating an earlier item, or an earlier key that has a pattern."""
    if isinstance(frame, InValue | AfterKey):
        return frame.value.has_distinct or has_distinct(frame.after)
    if isinstance(frame, InKey):
        return has_distinct(frame.at)
    if isinstance(frame, Between):
        return frame.rule.unique if isinstance(frame.rule, Array) else any(each.keys for each in frame.rule.others)
    return isinstance(frame, InDistinct)


def next_bytes(frame: Frame) -> frozenset[int]:
    if isinstance(frame, InValue | InDistinct):
        return frame.value.next_bytes
    if isinstance(frame, InLiteral):
        return bytes_after(frame.text, frame.rule.texts)
    if isinstance(frame, InKey) and frame.owed is None:
        assert isinstance(frame.at.rule, Object)
        return bytes_after(frame.text, frame.at.rule.keys)
    return NEXT_BYTES[type(frame)]


def bytes_after(prefix: bytes, texts: list[bytes]) -> frozenset[int]:
    return frozenset(text[len(prefix)] for text in starting_with(prefix, texts) if text != prefix)


def frames_within(state: State) -> Iterator[Frame]:
    """Its frames, and those of the unfinished values inside them."""
    states, seen = [state], {state}
    for each in states:
        yield from each.frames
        for frame in each.frames:
            if isinstance(frame, Nested) and frame.value not in seen:
                seen.add(frame.value)
                states.append(frame.value)


def open_patterns(state: State) -> Iterator[InPattern]:
    """The frames that are in a string with a pattern, between two characters."""
    return (frame for frame in frames_within(state) if isinstance(frame, InPattern) and not frame.owed)


def repeats(state: State) -> list[bytes] | None:
    """Inside a string: the texts with which it would go on to repeat an earlier one. None inside a character."""
    texts = []
    for frame in frames_within(state) if state.has_distinct else ():
        if isinstance(frame, InDistinct):
            if (rests := remainders(frame.text, frame.taken)) is None:
                return None
            texts += [rest.encode(errors="replace") for rest in rests if rest]
    return texts


def check_width(state: State) -> None:
    if len(list(islice(frames_within(state), MAX_OPEN + 1))) > MAX_OPEN:
        raise MobileLLMError(
            f"The schema's anyOfs leave more than {MAX_OPEN} alternatives open at once.\n"
            "Merge them, or begin each with a property whose const tells it from the others."
        )


class Automaton:
    def __init__(self) -> None:
        self.states: dict[frozenset[Frame], State] = {}
        self.starts: dict[tuple[Rule, int], State] = {}
        self.stepped: list[State] = []  # one entry for each remembered transition
        self.remembered = 0

    def state(self, frames: Iterable[Frame]) -> State | None:
        key = frozenset(frames)
        state = self.states.get(key)
        if key and not state:
            state = self.states[key] = State(key)
        return state

    def start(self, choice: Rule, depth: int) -> State:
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
        if byte not in state.next_bytes:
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
            yield from self.within(self.inner_step(frame.value, byte), frame.after)
        elif isinstance(frame, InString):
            yield from in_string(frame, byte)
        elif isinstance(frame, InPattern):
            yield from in_pattern(frame, byte)
        elif isinstance(frame, InDistinct):
            yield from self.in_distinct(frame, byte)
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
                    yield InNumber(IN_RANGE, b"1." + b"1" * len(digits.partition(b".")[2]))
                else:
                    yield InNumber(frame.rule, digits)
                if frame.rule.range.holds(digits):
                    yield None
        elif isinstance(frame, Unopened):
            if isinstance(frame.rule, String):
                if byte == QUOTE:
                    yield InPattern(frame.rule) if frame.rule.pattern else InString(frame.rule)
            elif byte == ord("[" if isinstance(frame.rule, Array) else "{"):
                yield Between(frame.rule, frame.depth + 1)

    def within(self, value: State | None, after: Between | AfterKey) -> Iterator[Frame]:
        if value and value.complete:
            yield after
        if value and len(value.frames) > value.complete:
            yield InValue(value, after)

    def inner_step(self, state: State, byte: int) -> State | None:
        return self.step(state, byte, inner=True)

    def in_distinct(self, frame: InDistinct, byte: int) -> Iterator[Frame]:
        if not (value := self.inner_step(frame.value, byte)):
            return
        text, after = frame.text + bytes([byte]), frame.after
        if value.complete and value_of(text) not in frame.taken:
            if isinstance(after, AfterKey):
                yield after._replace(after=after.after._replace(seen=after.after.seen | {text}))
            else:
                yield after._replace(seen=after.seen | {value_of(text)})
        unfinished = self.state(value.frames - {None})
        if unfinished and can_differ(self.inner_step, unfinished, text, frame.taken):
            yield frame._replace(value=unfinished, text=text)

    def members(self, at: Between) -> Iterator[InValue | InKey | InDistinct]:
        """The ways in which a next member can begin: each is a frame just before its first byte."""
        rule = at.rule
        if isinstance(rule, Array):
            if at.position < rule.most and item(rule, at.position).fits(at.depth):
                counted = rule.most if rule.most < math.inf else max(rule.fewest, len(rule.items) - 1)
                after = Between(rule, at.depth, int(min(at.position + 1, counted)), at.seen, may_begin=False)
                value = self.start(item(rule, at.position), at.depth)
                if not rule.unique:
                    yield InValue(value, after)
                elif can_differ(self.inner_step, value, b"", at.seen):
                    yield InDistinct(value, after, b"", at.seen)
            return
        at = Between(rule, at.depth, at.position, at.seen, at.written)
        if may_list(at, rule, range(at.position, len(rule.values))):
            yield InKey(at, b"")
        for other in rule.others if has_required(at, rule) and at.written < rule.most else ():
            if not other.values.fits(at.depth):
                continue
            if other.keys is None:
                yield InKey(at, b"", owed="")
                continue
            key, taken = self.start(other.keys, at.depth), frozenset(map(value_of, [*rule.keys, *at.seen]))
            if can_differ(self.inner_step, key, b"", taken):
                colon = AfterKey(self.start(other.values, at.depth), after_key(at, rule, len(rule.values)))
                yield InDistinct(key, colon, b"", taken)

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
            if byte == COMMA and not at.gap and next(self.members(at), None):
                yield at._replace(may_begin=True, may_close=False)
        else:
            for member in self.members(at):
                if not isinstance(member, InKey):
                    yield from self.successors(member, byte)
                elif byte == QUOTE:
                    yield member._replace(text=b'"')

    def in_key(self, frame: InKey, byte: int) -> Iterator[Frame]:
        at, rule, text = frame.at, frame.at.rule, frame.text + bytes([byte])
        assert isinstance(rule, Object)
        if frame.owed is None:
            if not may_list(at, rule, (rule.positions[key] for key in starting_with(text, rule.keys))):
                return
            if (position := rule.positions.get(text)) is None:
                yield InKey(at, text)
            else:
                yield AfterKey(self.start(rule.values[position], at.depth), after_key(at, rule, position + 1))
        elif byte == QUOTE and not frame.owed:
            if text not in rule.positions and text not in at.seen:
                after = after_key(at, rule, len(rule.values))._replace(seen=at.seen | {text})
                yield AfterKey(self.start(rule.others[0].values, at.depth), after)
        elif byte != BACKSLASH and byte in CHARACTER[frame.owed]:  # with no escapes, a key has just one spelling
            yield InKey(at, text, CHARACTER[frame.owed][byte])

    def split(self, state: State) -> tuple[float, State | None]:
        """How many characters of any plain text may come next (-1 outside strings), and the frames in no string.

        Text that spells out an earlier, distinct value may have less room: see `repeats`.
        """
        if state.parts:
            return state.parts
        room, others = -1.0, list[Frame]()
        for frame in state.frames:
            if isinstance(frame, InValue):
                inner_room, inner = self.split(frame.value)
                room = max(room, inner_room)
                others += [InValue(inner, frame.after)] if inner else []
            elif isinstance(frame, InDistinct):
                room = max(room, self.split(frame.value)[0])
                others.append(frame)
            elif isinstance(frame, InPattern) and not frame.owed:
                room = max(room, 0)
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


def item(rule: Array, position: int) -> Choice:
    return rule.items[min(position, len(rule.items) - 1)]


def is_whole(at: Between) -> bool:
    if isinstance(at.rule, Array):
        return at.position >= at.rule.fewest
    return has_required(at, at.rule) and at.written >= at.rule.fewest


def has_required(at: Between, rule: Object) -> bool:
    return not rule.required or at.position > rule.required[-1]


def after_key(at: Between, rule: Object, position: int) -> Between:
    count = min(at.written + 1, rule.most if rule.most < math.inf else rule.fewest)
    return Between(rule, at.depth, position, at.seen, count, may_begin=False)


def may_list(at: Between, rule: Object, positions: Iterable[int]) -> bool:
    """Whether one of these properties may come next.

    None goes backwards, skips a required one, or leaves too few or too many to reach a count within the limits.
    """
    index = bisect_left(rule.required, at.position)
    last = rule.required[index] if index < len(rule.required) else math.inf
    is_full = at.written + len(rule.required) - index >= rule.most
    missing = 0 if any(other.values.fits(at.depth) for other in rule.others) else rule.fewest - at.written
    return any(
        at.position <= position <= last
        and rule.values[position].fits(at.depth)
        and (position == last or not is_full)
        and (missing <= 1 or sum(value.fits(at.depth) for value in rule.values[position:]) >= missing)
        for position in positions
    )


def starting_with(prefix: bytes, texts: list[bytes], most: int | None = None) -> list[bytes]:
    first = bisect_left(texts, prefix)
    end = bisect_left(texts, prefix + b"\xff", first)  # UTF-8 has no such byte
    return texts[first : end if most is None else min(end, first + most)]
