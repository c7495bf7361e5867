"""How a draft model comes to know a reply's text: in a KV cache of its own, or from the target's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mobile_llm.compiler.batch import Batch, Extension, SequenceState
from mobile_llm.compiler.program import Copy
from mobile_llm.device import ram
from mobile_llm.engine.generation import Generation
from mobile_llm.engine.prompt_cache import common_prefix
from mobile_llm.graph import Floats
from mobile_llm.kernels.abi import ROPE_POSITIONS
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.models.drafters import DraftModel
from mobile_llm.runtime.executable import Executable, Outputs

LONGEST_READ = 512  # tokens at a time
MEMORY_SHARE = 1 / 16  # of what is free, that a drafter's cache may take beyond one full context


class Rows(NamedTuple):
    """The input of one step."""

    tokens: list[int]
    hidden: Floats | None  # for each, the state of the token before it


class Reader(ABC):
    def __init__(self, model: DraftModel, executable: Executable) -> None:
        self.model, self.executable, self.cache = model, executable, executable.new_cache()
        self.cache.allowance = lambda taken: int(MEMORY_SHARE * (ram.available_bytes() + taken))
        self.no_hidden = np.zeros((1, model.hidden_width), np.float32) if model.reads_hidden else None

    @abstractmethod
    def unread(self, reply: Generation, hidden: Mapping[int, Floats], most: int) -> list[Rows]:
        """Takes wrong guesses back, and gives the steps that bring it up to date, of about `most` tokens at most."""

    @abstractmethod
    def guessed(self, reply: Generation, tokens: list[int]) -> None:
        """Guesses are about to be read, or have been. `tokens` are any that the host has newly learnt."""

    @abstractmethod
    def forget(self, reply: Generation) -> None: ...

    def run(
        self, reply: Generation, rows: Rows, outputs: int, *, likely: bool = True, copies: Sequence[Copy] | None = None
    ) -> Outputs:
        inputs = {} if rows.hidden is None else {"hidden": rows.hidden}
        extension = self._extension(reply, rows.tokens)._replace(outputs=outputs)
        return self.executable.run(Batch([extension], inputs=inputs, likely=likely, copies=copies), self.cache)

    @abstractmethod
    def _extension(self, reply: Generation, tokens: list[int]) -> Extension: ...


@dataclass
class Track:
    """A sequence in the drafter's cache. Guesses need not be exact, so it may have skipped parts of the text."""

    state: SequenceState
    tokens: list[int] = field(default_factory=list)  # the text up to the last token read
    since: int = 0  # it has read all of them from this position on
    skipped: int = 0  # how many before that it has not
    undo: SequenceState | None = None  # from before its guesses, where single steps cannot be taken back


class OwnCache(Reader):
    """It reads only when it is asked for a draft, so a drafter that is never used costs nothing in prefill."""

    def __init__(self, model: DraftModel, executable: Executable) -> None:
        super().__init__(model, executable)
        self._tracks: dict[Generation, Track] = {}
        self._spare: Track | None = None  # of the reply that ended last, for the chat's next turn

    def unread(self, reply: Generation, hidden: Mapping[int, Floats], most: int) -> list[Rows]:
        tokens, track = reply.tokens, self._rewound(reply)
        start = max(len(track.tokens), len(tokens) - most)
        if self.model.reads_hidden:
            start = next((at + 1 for at in range(len(tokens) - 1, start - 1, -1) if at and at - 1 not in hidden), start)
        positions = [0] * (start > 0 and not track.state.length) + list(range(start, len(tokens)))  # with the BOS
        if start > len(track.tokens):
            track.since, track.skipped = start, len(tokens) - len(positions) - track.state.length
        track.tokens = tokens[:]
        steps = [positions[at : at + FEW_TOKENS] for at in range(0, len(positions), FEW_TOKENS)]
        return [self._rows(tokens, step, hidden) for step in steps]

    def guessed(self, reply: Generation, tokens: list[int]) -> None:
        track = self._tracks[reply]
        if not (self.cache.rewinds or track.undo):
            track.undo = self.cache.fork(track.state)
        if not self.model.reads_hidden:  # or they are read again, with the target's states in place of its own
            track.tokens += tokens

    def forget(self, reply: Generation) -> None:
        self._spare = self._tracks.pop(reply, self._spare)

    def _rewound(self, reply: Generation) -> Track:
        track = self._tracks.get(reply)
        if track is None:
            track, self._spare = self._spare, None
        if track and (shared := common_prefix(track.tokens, reply.tokens[:-1])) >= track.since:
            for state in filter(None, (track.state, track.undo)):
                length = min(shared - track.skipped, state.length)
                if self.cache.earliest(state) <= length and length + track.skipped >= track.since:
                    self.cache.truncate(state, length)
                    kept = Track(state, track.tokens[: length + track.skipped], track.since, track.skipped)
                    self._tracks[reply] = kept
                    return kept
        self._tracks[reply] = Track(self.cache.new_sequence())
        return self._tracks[reply]

    def _rows(self, tokens: list[int], positions: list[int], hidden: Mapping[int, Floats]) -> Rows:
        ids = [int(tokens[at]) if tokens[at] < self.model.graph.vocabulary else 0 for at in positions]
        if self.no_hidden is None:
            return Rows(ids, None)
        return Rows(ids, np.stack([hidden.get(at - 1, self.no_hidden[0]) for at in positions]))

    def _extension(self, reply: Generation, tokens: list[int]) -> Extension:
        return Extension(self._tracks[reply].state, tokens)


class BorrowedCache(Reader):
    """Every guess attends to what the target has read, from the position after it. Nothing is written."""

    def unread(self, reply: Generation, hidden: Mapping[int, Floats], most: int) -> list[Rows]:
        return [Rows([int(reply.tokens[-1])], hidden[len(reply.tokens) - 2][None])]

    def guessed(self, reply: Generation, tokens: list[int]) -> None:
        """They leave no trace."""

    def forget(self, reply: Generation) -> None:
        """It holds nothing."""

    def _extension(self, reply: Generation, tokens: list[int]) -> Extension:
        assert reply.state
        return borrowing(reply.state, tokens[0])


def borrowing(state: SequenceState, token: int) -> Extension:
    """A token in the place of a sequence's last, so that it sees all the keys, but turned as the one after it."""
    view = SequenceState(state.length - 1, {retention: table[:] for retention, table in state.tables.items()})
    return Extension(view, [token], rope_positions=np.full((1, ROPE_POSITIONS), state.length))
