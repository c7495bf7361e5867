"""Forgets the keys that no single token can repeat, so that states which differ only in those share a mask.

To shut out duplicate keys, a state remembers every key that the schema does not list. Without this, each step in such
an object would be a new state, and need a new mask.
"""

from collections.abc import Iterable

from mobile_llm.text.schema.automaton import AfterKey, Automaton, Between, Frame, InKey, InValue, State, starting_with
from mobile_llm.text.schema.rules import Object

UNLIKE_ANY_KEY = b'"\xff'


class Blur:
    def __init__(self, automaton: Automaton, tokens: Iterable[bytes]) -> None:
        self.automaton = automaton
        quoting = [token.split(b'"') for token in tokens if b'"' in token]
        self.endings = {parts[0] + b'"' for parts in quoting}  # of a key that one token can finish
        self.whole = {b'"%s"' % part for parts in quoting for part in parts[1:-1]}  # keys that fit in one token
        self.sorted_whole = sorted(self.whole)

    def state(self, state: State) -> State:
        return self.automaton.state(map(self.frame, state.frames)) or state

    def frame(self, frame: Frame) -> Frame:
        if isinstance(frame, Between):
            return self.between(frame)
        if isinstance(frame, InValue):
            return InValue(self.state(frame.value), self.between(frame.after))
        if isinstance(frame, AfterKey):
            return frame._replace(after=self.between(frame.after))
        if isinstance(frame, InKey) and frame.owed is not None:
            at, text = frame.at, frame.text
            assert isinstance(at.rule, Object)
            near = {key for key in at.seen if key.startswith(text) and key[len(text) :] in self.endings}
            matters = near or starting_with(text, at.rule.keys, 1) or starting_with(text, self.sorted_whole, 1)
            at = at._replace(seen=at.seen & self.whole | near)
            return InKey(at, text if matters else UNLIKE_ANY_KEY, frame.owed)
        return frame

    def between(self, at: Between) -> Between:
        return at._replace(seen=at.seen & self.whole) if at.seen else at
