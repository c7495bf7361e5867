"""The gated delta rule of Gated DeltaNet.

An update cannot be undone, so those of a draft are kept out of the stored state. Each goes into a journal, as its key,
its delta and its decay, and the next batch begins by replaying the ones that were not taken back.
"""

from functools import cached_property

import numpy as np

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.activations import sigmoid
from mobile_llm.compiler.ops.recurrent_state import RecurrentState
from mobile_llm.compiler.pages import REVOCABLE, committed
from mobile_llm.compiler.program import Argument, Buffer
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels import library
from mobile_llm.kernels.config import round_up

RING = 2 * REVOCABLE  # entries of the journal, by position: some groups write new ones while others replay the old


@node
class DeltaRule(Op):
    """Value head h uses query and key head h % key_heads, and keeps a state S[key, value].

    q and k are scaled to length 1 (x / sqrt(sum(x * x) + eps)), and q is divided by sqrt(its size). For each token:
        S *= exp(a * softplus(alpha + dt_bias));  S += outer(k, (v - k @ S) * sigmoid(beta));  result = q @ S
    """

    q: Op
    k: Op
    v: Op
    alpha: Op  # one value for each value head, as are beta, a and dt_bias
    beta: Op
    a: Floats
    dt_bias: Floats
    key_heads: int
    eps: float

    @cached_property
    def width(self) -> int:
        return self.v.width

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """Of S: [value head, key, value]."""
        return len(self.a), self.k.width // self.key_heads, self.v.width // len(self.a)

    @cached_property
    def state(self) -> RecurrentState:
        """For each value head: S, the journal, and the index in it of the first token that S lacks."""
        heads, key_size, value_size = self.sizes
        return RecurrentState((heads, key_size * value_size + RING * (key_size + value_size + 1) + 1))

    def reference(self, run: Evaluation) -> Floats:
        tokens, (heads, key_size, value_size) = len(run[self.q]), self.sizes

        def unit(x: Floats) -> Floats:
            x = x.reshape(tokens, self.key_heads, 1, key_size)[:, np.arange(heads) % self.key_heads]
            return x / np.sqrt(np.sum(x * x, axis=3, keepdims=True) + self.eps)

        q, k, v = unit(run[self.q]) / key_size**0.5, unit(run[self.k]), run[self.v].reshape(tokens, heads, 1, -1)
        decay = np.exp(self.a * np.logaddexp(0, run[self.alpha] + self.dt_bias))[..., None, None]
        rate = sigmoid(run[self.beta])[..., None, None]
        result = np.empty_like(v)
        for sequence, start, rows in run.sequences():
            page = self.state.of(run, sequence, start)
            stored = page[:, : key_size * value_size].reshape(self.sizes)
            journal = page[:, key_size * value_size : -1].reshape(heads, RING, 1, -1)
            keys, deltas, decays = np.split(journal, [key_size, key_size + value_size], axis=3)
            for at in np.arange(start - (start - int(page[0, -1])) % RING, start) % RING:
                stored *= decays[:, at]
                stored += keys[:, at].transpose(0, 2, 1) * deltas[:, at]
            state, end = stored, start + committed(rows.stop - rows.start)
            for position, token in enumerate(range(rows.start, rows.stop), start):
                state = state.copy() if position == end else state
                state *= decay[token]
                delta = (v[token] - k[token] @ state) * rate[token]
                state += k[token].transpose(0, 2, 1) * delta
                result[token] = q[token] @ state
                if position >= end:
                    journal[:, position % RING] = np.concatenate([k[token], delta, decay[token]], axis=2)
            page[:, -1] = end % RING
        return result.reshape(tokens, -1)

    def lower(self, b: Builder) -> None:
        heads, key_size, value_size = self.sizes
        slices, columns, unroll = b.config.delta_shape(key_size, value_size)
        groups = -(-value_size // (columns * b.config.vector))  # of a head
        sizes = {"KEY_SIZE": key_size, "VALUE_SIZE": value_size, "KEY_HEADS": self.key_heads, "GROUPS": groups}
        values = groups * columns * b.config.vector  # of a head, padded
        entry = values + round_up(key_size + 1, 32)
        head_floats = key_size * values + RING * entry + values
        sizes |= {"VALUES": values, "ENTRY_FLOATS": entry, "HEAD_FLOATS": head_floats}
        sizes |= {"RING": RING, "REVOCABLE": REVOCABLE}
        kernel = library.kernel(b.config, "delta_rule", slices * columns, SLICES=slices, UNROLL=unroll, **sizes)
        inputs: list[Argument] = [b.program.step, *(part for source in self.inputs for part in b.floats(source))]
        inputs += [b.constant(self.a), b.constant(self.dt_bias), float(self.eps)]
        out = b.new_floats(self)

        def lower_piece(buffer: Buffer, first: int, count: int) -> None:
            arguments = [*inputs, buffer, b.page_table(self.state), first, count, out.buffer, out.stride]
            b.launch(kernel, arguments, lambda n: (count * groups, n.sequences, 1))

        for piece in b.state_buffers(self.state, heads, 4 * head_floats):
            lower_piece(*piece)
        b.remember()
