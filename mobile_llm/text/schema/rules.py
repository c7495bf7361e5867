"""The graph of rules that a schema compiles to. Each describes values of one kind, or a choice among rules."""

import math
from dataclasses import dataclass, field

from mobile_llm.text.schema.numbers import Range
from mobile_llm.text.schema.patterns import Pattern

MAX_DEPTH = 64  # levels of JSON, in the schema and in the reply


class Rule:
    height: float = math.inf  # the least nesting of any value that fits; infinite if none does

    def fits(self, depth: int) -> bool:
        return depth + self.height <= MAX_DEPTH


@dataclass(eq=False)
class Choice(Rule):
    options: list[Rule] = field(default_factory=list)


@dataclass(eq=False)
class Literals(Rule):
    texts: list[bytes]  # sorted


@dataclass(eq=False)
class Number(Rule):
    range: Range


@dataclass(eq=False)
class String(Rule):
    shortest: float
    longest: float
    pattern: Pattern | None = None  # it includes the least length

    def is_empty(self) -> bool:
        shortest = self.pattern.distance[0] if self.pattern else self.shortest
        return shortest == math.inf or shortest > self.longest

    def admits(self, text: str) -> bool:
        return self.shortest <= len(text) <= self.longest and (self.pattern is None or self.pattern.matches(text))


@dataclass(eq=False)
class Array(Rule):
    items: list[Choice]  # by position; the last serves all later ones
    fewest: int
    most: float
    unique: bool


@dataclass(eq=False)
class OtherKeys:
    """Properties that the schema does not list."""

    keys: String | None  # None for any
    values: Choice


@dataclass(eq=False)
class Object(Rule):
    keys: list[bytes]  # sorted, each with its quotes
    positions: dict[bytes, int]
    values: list[Choice]  # by position
    required: list[int]  # positions, rising
    others: list[OtherKeys]
    fewest: int  # properties
    most: float
