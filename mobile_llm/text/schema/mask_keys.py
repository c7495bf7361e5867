"""The key under which a state's token mask is cached: the state, less what no single token can run into.

A state counts an array's items and, to shut out duplicates, remembers every key that the schema does not list. Without
this, each such member would be a new state, and need a new mask. Values that must be distinct are forgotten
altogether, so there the key's mask allows too much, and the vocabulary narrows it.
"""

import math
from collections.abc import Sequence

from mobile_llm.text.schema.automaton import (
    AfterKey,
    Automaton,
    Between,
    Frame,
    InDistinct,
    InKey,
    InValue,
    State,
    starting_with,
)
from mobile_llm.text.schema.rules import Array, Object
from mobile_llm.text.schema.strings import InPattern

UNLIKE_ANY_KEY = b'"\xff'


class MaskKeys:
    def __init__(self, automaton: Automaton, tokens: Sequence[bytes]) -> None:
        self.automaton = automaton
        quoting = [token.split(b'"') for token in tokens if b'"' in token]
        self.endings = {parts[0] + b'"' for parts in quoting}  # of a key that one token can finish
        self.whole = {b'"%s"' % part for parts in quoting for part in parts[1:-1]}  # keys that fit in one token
        self.sorted_whole = sorted(self.whole)
        self.longest = max(map(len, tokens), default=0)
        self.reach = 2 + max((token.count(b",") for token in tokens if b"," in token), default=0)  # in items

    def state(self, state: State) -> State:
        state.mask_key = state.mask_key or self.automaton.state(map(self.frame, state.frames))
        return state.mask_key or state

    def frame(self, frame: Frame) -> Frame:
        if isinstance(frame, Between):
            return self.between(frame)
        if isinstance(frame, InValue | InDistinct):
            after = self.frame(frame.after)
            assert isinstance(after, Between | AfterKey)
            return InValue(self.state(frame.value), after)
        if isinstance(frame, AfterKey):
            return frame._replace(after=self.between(frame.after))
        if isinstance(frame, InPattern) and frame.rule.pattern:
            is_far = frame.length + self.longest + frame.rule.pattern.farthest < frame.rule.longest
            return frame._replace(length=0) if is_far else frame
        if isinstance(frame, InKey) and frame.owed is not None:
            at, text = frame.at, frame.text
            assert isinstance(at.rule, Object)
            near = {key for key in at.seen if key.startswith(text) and key[len(text) :] in self.endings}
            matters = near or starting_with(text, at.rule.keys, 1) or starting_with(text, self.sorted_whole, 1)
            at = at._replace(seen=at.seen & self.whole | near)
            return InKey(at, text if matters else UNLIKE_ANY_KEY, frame.owed)
        return frame

    def between(self, at: Between) -> Between:
        if isinstance(rule := at.rule, Array):
            at = at._replace(seen=frozenset())
            edge = rule.fewest if at.position < rule.fewest else rule.most
            if at.position >= len(rule.items) - 1 and at.position + self.reach < edge < math.inf:
                return at._replace(position=int(edge) - self.reach)
        return at._replace(seen=at.seen & self.whole) if at.seen else at
