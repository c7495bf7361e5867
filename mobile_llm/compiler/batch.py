"""The input of one pass through a graph: new tokens for any number of sequences."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobile_llm.graph import Floats, Retention
from mobile_llm.kernels import abi

if TYPE_CHECKING:
    from mobile_llm.compiler.program import Copy

DROPPED = 0xFFFF  # in a page table: the page has left a sliding window


@dataclass(eq=False)
class SequenceState:
    """Where a sequence's past lies in the KV cache. Only the cache changes it."""

    length: int = 0  # tokens, and so the position of the next
    tables: dict[Retention, "array[int]"] = field(default_factory=dict)
    furthest: int = 0  # the greatest length since 0, which tells what a state that is updated in place still holds
    committed: int = 0  # the tokens that a delta rule cannot take back
    shared: bool = False  # another sequence may use the page that its next token changes
    torn: bool = False  # a batch was cut short, so a state that is updated in place is spoilt


class Extension(NamedTuple):
    """The next tokens of one sequence."""

    sequence: SequenceState
    tokens: Sequence[int]
    outputs: int = 0  # how many of the last ones get logits
    embeddings: Floats | None = None  # [tokens, width], in place of the embedding table's rows
    bidirectional: bool = False  # a picture, in a prefill batch: its tokens see each other in the layers that allow it
    rope_positions: NDArray[np.intp] | None = None  # [tokens, ROPE_POSITIONS], none above the token's own position
    embedded: Sequence[int] | None = None  # which of the tokens the embeddings are for; None means all


class Batch:
    """A token's result depends on its own sequence and on `prefill`, and never on the rest of the batch.

    With `prefill`, the batch may fill the largest bucket. Without, it has FEW_TOKENS at most, and runs on the decode
    kernels. Unless `whole`, a batch that asks for no logits stops after the last operation that changes a state.
    With `likely`, the candidates may be those of the head's likely rows alone. With `copies`, even none, it joins a
    GPU's queue without a wait, and they are made on top of its inputs.
    """

    def __init__(
        self,
        extensions: Sequence[Extension],
        *,
        prefill: bool = False,
        whole: bool = False,
        inputs: Mapping[str, Floats] | None = None,
        likely: bool = False,
        copies: Sequence["Copy"] | None = None,
    ) -> None:
        self.likely, self.copies = likely, copies
        if not prefill and any(extension.bidirectional for extension in extensions):
            raise ValueError("only prefill attends in both directions")
        self.extensions, self.prefill, self.inputs = extensions, prefill, inputs or {}
        self.starts = [extension.sequence.length for extension in extensions]  # the position of each one's first token
        self.tokens = [token for extension in extensions for token in extension.tokens]
        ends = list(accumulate(len(extension.tokens) for extension in extensions))
        self.rows = [range(end - len(each.tokens), end) for each, end in zip(extensions, ends, strict=True)]
        self.outputs = [
            row for each, end in zip(extensions, ends, strict=True) for row in range(end - each.outputs, end)
        ]
        self.whole = whole or bool(self.outputs)

    @property
    def last_position(self) -> int:
        return max(start + len(rows) for start, rows in zip(self.starts, self.rows, strict=True)) - 1

    def embeddings(self) -> list[tuple[list[int], Floats]]:
        """Those that the caller gave, and their rows."""
        return [
            ([rows[index] for index in each.embedded or range(len(rows))], each.embeddings)
            for each, rows in zip(self.extensions, self.rows, strict=True)
            if each.embeddings is not None
        ]

    def step(self, retentions: Sequence[Retention], outputs: Sequence[int]) -> NDArray[np.uint8]:
        """The step buffer of kernels/abi.py, with the head on the tokens of `outputs`."""
        header, entry = abi.STEP_HEADER, abi.TOKEN_WORDS
        words, tables = [0] * (header + entry * len(self.tokens)), array("H")
        words[abi.STEP_TOKENS], words[abi.STEP_OUTPUTS] = len(self.tokens), len(outputs)
        words[abi.STEP_SEQUENCES] = len(self.extensions)

        def fill(field: int, first: int, values: Sequence[int]) -> None:
            at = header + entry * first + field
            words[at : at + entry * len(values) : entry] = values

        fill(abi.OUTPUT_TOKEN, 0, outputs)
        fill(abi.FIRST_TOKEN, 0, [rows.start for rows in self.rows])
        given = {row for rows, _ in self.embeddings() for row in rows}
        fill(abi.TOKEN_ID, 0, [-1 if row in given else token for row, token in enumerate(self.tokens)])
        for extension, start, rows in zip(self.extensions, self.starts, self.rows, strict=True):
            fill(abi.TOKEN_POSITION, rows.start, range(start, start + len(rows)))
            if extension.bidirectional:
                fill(abi.TOKEN_AHEAD, rows.start, range(len(rows))[::-1])
            if extension.rope_positions is not None:
                for axis, lags in enumerate(np.arange(start, start + len(rows)) - extension.rope_positions.T):
                    fill(abi.TOKEN_ROPE_LAG + axis, rows.start, lags.tolist())
            for index, retention in enumerate(retentions):
                table = extension.sequence.tables.get(retention)
                if table is None:  # the launches at hand have no such state
                    continue
                if retention.paged:
                    first = max(0, start - retention.window + 1) // abi.PAGE if retention.window else 0
                    word = 2 * len(words) + len(tables) - first
                    tables += table[first:]
                else:
                    word = table[0]
                fill(abi.TOKEN_PAGES + index, rows.start, [word] * len(rows))
        return np.frombuffer(array("i", words).tobytes() + tables.tobytes(), np.uint8)


def step_bytes(tokens: int, context: int) -> int:
    """The most that `Batch.step` gives: every token may be of a sequence of its own."""
    tables = (abi.TOKEN_WORDS - abi.TOKEN_PAGES) * 2 * -(-context // abi.PAGE)
    return 4 * abi.STEP_HEADER + tokens * (4 * abi.TOKEN_WORDS + tables)
