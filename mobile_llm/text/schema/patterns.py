"""Regular expressions as deterministic automata over code points: Thompson's construction, then the subset one.

Python's own parser reads the syntax. JSON Schema's dialect is ECMA-262, where \\d and \\w are ASCII, while many
validators take them as Unicode. Only text on which both readings agree is allowed.
"""

import functools
import math
import re
import sys
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from re import _constants as op  # type: ignore[attr-defined]
from re import _parser as parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

MAX_NODES = 50_000  # of the nondeterministic automaton
MAX_STEPS = 2_000_000  # of the subset construction, which can take exponential time
END = sys.maxunicode + 1
Ranges = tuple[tuple[int, int], ...]  # of code points, each from its first to just past its last
EVERYTHING: Ranges = ((0, END),)
SURROGATES: Ranges = ((0xD800, 0xE000),)
NEWLINE: Ranges = ((10, 11),)
LINE_ENDS: Ranges = (*NEWLINE, (13, 14), (0x2028, 0x202A))
# A category, its opposite, the characters that every dialect counts in it, and those that any does.
CATEGORIES = (
    (op.CATEGORY_DIGIT, op.CATEGORY_NOT_DIGIT, "[0-9]", r"\d"),
    (op.CATEGORY_WORD, op.CATEGORY_NOT_WORD, "[0-9A-Za-z_]", r"[\w\p{N}]"),
    (op.CATEGORY_SPACE, op.CATEGORY_NOT_SPACE, r"[ \t-\r]", r"[\s\x1c-\x1f\ufeff]"),
)
AT_START, AT_END = (op.AT_BEGINNING, op.AT_BEGINNING_STRING), (op.AT_END, op.AT_END_STRING)
_DIALECT = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[\^\]|\[\^?|\]|\(\?<(?=\w)", re.DOTALL)


class PatternError(Exception):
    """Its text completes the sentence "The pattern ..."."""


class Pattern:
    """The strings in which each of `required` is found and none of `forbidden`. State 0 is the start."""

    def __init__(self, required: Sequence[str], forbidden: Sequence[str]) -> None:
        nfa = Nfa()
        try:
            for source in required or [""]:
                nfa.add_search(parse(source), wanted=True)
            for source in forbidden:
                nfa.add_search(parse(source), wanted=False)
        except RecursionError:
            raise PatternError("is nested too deeply") from None
        # Python's $ also matches before a last newline, so where a match must fail, no newline is written.
        unused = SURROGATES + NEWLINE * any(not wanted for _, wanted in nfa.goals)
        self.edges, self.classes, classes_of = character_classes(nfa.character_sets(), unused)
        self.next, self.accepting = nfa.determinise(classes_of)
        self.steps = nfa.steps  # what it cost to build
        self.distance = self._distances()
        self.farthest = max(filter(math.isfinite, self.distance), default=0)

    def _distances(self) -> list[float]:
        """For each state, the fewest characters that lead to acceptance."""
        sources: list[set[int]] = [set() for _ in self.next]
        for state, row in enumerate(self.next):
            for target in row.values():
                sources[target].add(state)
        distance = [0 if accepting else math.inf for accepting in self.accepting]
        reached = [state for state, accepting in enumerate(self.accepting) if accepting]
        for state in reached:
            for source in sources[state]:
                if distance[source] == math.inf:
                    distance[source] = distance[state] + 1
                    reached.append(source)
        return distance

    def targets(self, state: int, first: int, last: int, most: float) -> Iterator[int]:
        """Where the code points from `first` to `last` lead, if at most `most` more can then reach acceptance."""
        for interval in range(bisect_right(self.edges, first) - 1, bisect_right(self.edges, last)):
            target = self.next[state].get(self.classes[interval])
            if target is not None and self.distance[target] < most + 1:
                yield target

    def uses(self, codes: NDArray[Any]) -> NDArray[np.bool_]:
        """For each code point, whether any state can take it."""
        table, _, classes = self._arrays
        return (table.max(axis=0) >= 0).take(classes.take(codes))

    def distances_after(
        self, state: int, codes: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any]
    ) -> NDArray[np.float64]:
        """For each text codes[start : start + length], read from `state`: the distance of the state that it reaches."""
        table, distance, classes = self._arrays
        result = np.full(len(starts), np.inf)
        states = table[state].take(classes.take(codes.take(starts)))
        alive, read = np.arange(len(starts)), 1
        while len(going := np.flatnonzero(states >= 0)):
            alive, states = alive.take(going), states.take(going)
            ended = np.flatnonzero(lengths.take(alive) == read)
            result[alive.take(ended)] = distance.take(states.take(ended))
            following = classes.take(codes.take(starts.take(alive) + read, mode="clip"))
            states = table.take(states * table.shape[1] + following)
            states[ended] = -1
            read += 1
        return result

    @functools.cached_property
    def _arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.unsignedinteger[Any]]]:
        """`next`, with -1 where acceptance is out of reach; `distance`; and the class of every code point."""
        unused, distance = max(self.classes) + 1, np.array(self.distance, np.float64)
        table = np.full((len(self.next), unused + 1), -1, np.int32)
        states = np.repeat(np.arange(len(self.next)), list(map(len, self.next)))
        table[states, [each for row in self.next for each in row]] = [to for row in self.next for to in row.values()]
        table[distance[table] == np.inf] = -1
        classes = np.array([unused if each < 0 else each for each in self.classes], np.min_scalar_type(unused))
        return table, distance, classes.repeat(np.diff([*self.edges, END]))

    def read(self, state: int, codes: Iterable[int]) -> int | None:
        for code in codes:
            if (target := self.next[state].get(self.classes[bisect_right(self.edges, code) - 1])) is None:
                return None
            state = target
        return state

    def matches(self, text: str) -> bool:
        state = self.read(0, map(ord, text))
        return state is not None and self.accepting[state]


compile_patterns = functools.lru_cache(64)(Pattern)


class Nfa:
    """All the patterns side by side. Nodes are numbers."""

    def __init__(self) -> None:
        self.empty_moves: list[list[tuple[Any, int]]] = []  # (the anchor that must hold, or None; the next node)
        self.moves: dict[int, tuple[Ranges, int]] = {}
        self.starts: list[int] = []
        self.steps = 0
        self.goals: list[tuple[int, bool]] = []  # the node that says "found", and whether that is wanted

    def node(self, *following: int, anchor: Any = None) -> int:
        if len(self.empty_moves) >= MAX_NODES:
            raise PatternError("repeats too much")
        self.empty_moves.append([(anchor, node) for node in following])
        return len(self.empty_moves) - 1

    def character(self, ranges: Ranges, following: int) -> int:
        node = self.node()
        self.moves[node] = ranges, following
        return node

    def add_search(self, items: list[Any], wanted: bool) -> None:
        """A lookahead just after ^ is one more pattern that the string must match, or must not."""
        anchored = bool(items) and items[0][0] is op.AT and items[0][1] in AT_START
        while wanted and anchored and items[1:] and items[1][0] in (op.ASSERT, op.ASSERT_NOT) and items[1][1][0] > 0:
            kind, (_, ahead) = items.pop(1)
            self.add_search([items[0], *ahead], kind is op.ASSERT)
        goal = self.node()
        self.moves[goal] = EVERYTHING, goal
        start = self.node(self.sequence(items, goal, wanted))
        if not anchored:
            self.moves[start] = EVERYTHING, start
        self.starts.append(start)
        self.goals.append((goal, wanted))

    def sequence(self, items: Sequence[Any], following: int, wanted: bool) -> int:
        """Built from the end. Returns its first node."""
        for kind, value in reversed(list(items)):
            if kind in (op.LITERAL, op.NOT_LITERAL, op.ANY, op.IN):
                members = tuple(value) if kind is op.IN else ((kind, value),)
                following = self.character(character_set(members, wanted), following)
            elif kind is op.BRANCH:
                following = self.node(*(self.sequence(branch, following, wanted) for branch in value[1]))
            elif kind is op.SUBPATTERN and not value[1] & re.IGNORECASE:
                following = self.sequence(value[3], following, wanted)
            elif kind in (op.MAX_REPEAT, op.MIN_REPEAT):
                following = self.repeat(*value, following=following, wanted=wanted)
            elif kind is op.AT and value in AT_START + AT_END:
                following = self.node(following, anchor=AT_START if value in AT_START else AT_END)
            else:
                raise PatternError("has a backreference, a word boundary, a flag, or a lookaround that is not after ^")
        return following

    def repeat(self, fewest: int, most: int, items: Sequence[Any], *, following: int, wanted: bool) -> int:
        first = self.node(following)
        if most == op.MAXREPEAT:
            self.empty_moves[first].append((None, self.sequence(items, first, wanted)))
        else:
            for _ in range(most - fewest):
                first = self.node(following, self.sequence(items, first, wanted))
        for _ in range(fewest):
            first = self.node(self.sequence(items, first, wanted))
        return first

    def character_sets(self) -> set[Ranges]:
        return {ranges for ranges, _ in self.moves.values()}

    def determinise(self, classes_of: dict[Ranges, set[int]]) -> tuple[list[dict[int, int]], list[bool]]:
        """For each state, the next one by character class; and whether it accepts."""
        moves = {node: (classes_of[ranges], target) for node, (ranges, target) in self.moves.items()}
        subsets, numbers = [frozenset(self.starts)], dict[frozenset[int], int]()
        table, accepting = [], []
        for state, subset in enumerate(subsets):
            anchors = (None, AT_START) if state == 0 else (None,)
            at_end = self.closure(subset, (*anchors, AT_END))
            accepting.append(all((goal in at_end) == wanted for goal, wanted in self.goals))
            targets: dict[int, list[int]] = {}
            for node in self.closure(subset, anchors) & moves.keys():
                for each in moves[node][0]:
                    targets.setdefault(each, []).append(moves[node][1])
            row = {}
            for each, nodes in targets.items():
                row[each] = numbers.setdefault(key := frozenset(nodes), len(subsets))
                subsets += [key] * (row[each] == len(subsets))
            table.append(row)
            self.steps += 50 + 4 * len(at_end) + sum(map(len, targets.values()))
            if self.steps > MAX_STEPS:
                raise PatternError("needs too many states")
        return table, accepting

    def closure(self, nodes: Iterable[int], anchors: tuple[Any, ...]) -> set[int]:
        reached = set(nodes)
        pending = list(reached)
        while pending:
            for anchor, node in self.empty_moves[pending.pop()]:
                if node not in reached and anchor in anchors:
                    reached.add(node)
                    pending.append(node)
        return reached


def parse(source: str) -> list[Any]:
    in_set = False

    def as_python(token: re.Match[str]) -> str:
        nonlocal in_set
        text = token[0]
        if text.endswith("}") and len(text) > 2:  # \p{L}
            spelt = "".join(rf"\U{first:08x}-\U{end - 1:08x}" for first, end in matching(text))
            return spelt if in_set else f"[{spelt}]"
        if in_set:
            in_set = not text.endswith("]") or text == "\\]"
            return "\\" + text if text.startswith("[") else text
        in_set = text in ("[", "[^")
        return {"(?<": "(?P<", "[^]": r"[\x00-\U0010ffff]", r"\z": r"\Z"}.get(text, text)

    try:
        with warnings.catch_warnings(action="ignore"):  # of sets that later Pythons may read otherwise
            tree = parser.parse(_DIALECT.sub(as_python, source))
    except (re.error, regex.error, OverflowError) as error:
        raise PatternError(f"is not a regular expression ({str(error)[:80]})") from None
    if tree.state.flags & re.IGNORECASE:
        raise PatternError("has a flag")
    return list(tree)


@functools.lru_cache(1024)
def character_set(members: tuple[Any, ...], surely: bool) -> Ranges:
    """The characters that every dialect counts in the set or, without `surely`, that any does."""
    if members[0][0] is op.NEGATE:
        return complement(character_set(members[1:], not surely))
    ranges: list[tuple[int, int]] = []
    for kind, value in members:
        if kind is op.LITERAL:
            ranges.append((value, value + 1))
        elif kind is op.RANGE:
            ranges.append((value[0], value[1] + 1))
        elif kind is op.NOT_LITERAL:
            ranges += complement([(value, value + 1)])
        elif kind is op.ANY:
            ranges += complement(LINE_ENDS) if surely else EVERYTHING
        for category, opposite, narrow, wide in CATEGORIES:
            if kind is op.CATEGORY and value is category:
                ranges += matching(narrow, 128) if surely else matching(wide)
            elif kind is op.CATEGORY and value is opposite:
                ranges += complement(matching(wide) if surely else matching(narrow, 128))
    return complement(complement(ranges))  # sorted and merged


@functools.lru_cache(32)
def matching(expression: str, end: int = END) -> Ranges:
    """The code points below `end` that an expression for one character matches."""
    everything = np.arange(end, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return tuple(run.span() for run in regex.finditer(f"{expression}+", everything))


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, covered = [], 0
    for first, end in [*sorted(ranges), (END, END)]:
        gaps += [(covered, first)] * (first > covered)
        covered = max(covered, end)
    return tuple(gaps)


def character_classes(sets: set[Ranges], unused: Ranges) -> tuple[list[int], list[int], dict[Ranges, set[int]]]:
    """Groups the code points that no set tells apart.

    Returns where each interval of code points begins; its class, or -1 if it is unused; and each set's classes.
    """
    edges = sorted({0, *(edge for ranges in (*sets, unused) for pair in ranges for edge in pair)} - {END})

    def intervals(ranges: Ranges) -> Iterator[int]:
        for first, end in ranges:
            yield from range(bisect_right(edges, first) - 1, bisect_right(edges, end - 1))

    if len(edges) * len(sets) > MAX_STEPS:
        raise PatternError("tells too many characters apart")
    memberships = [0] * len(edges)
    for bit, ranges in enumerate(sets):
        for interval in intervals(ranges):
            memberships[interval] |= 1 << bit
    numbers: dict[int, int] = {}
    classes = [numbers.setdefault(membership, len(numbers)) for membership in memberships]
    for interval in intervals(unused):
        classes[interval] = -1
    return edges, classes, {ranges: {classes[each] for each in intervals(ranges)} - {-1} for ranges in sets}
