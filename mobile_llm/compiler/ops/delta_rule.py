"""The gated delta rule of Gated DeltaNet."""

from functools import cached_property

import numpy as np

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.activations import sigmoid
from mobile_llm.compiler.ops.recurrent_state import RecurrentState
from mobile_llm.compiler.program import Argument, Buffer
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels import library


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
    def state(self) -> RecurrentState:
        """[value head, key, value]."""
        return RecurrentState((len(self.a), self.k.width // self.key_heads, self.v.width // len(self.a)))

    def reference(self, run: Evaluation) -> Floats:
        tokens, (heads, key_size, _) = len(run[self.q]), self.state.shape

        def unit(x: Floats) -> Floats:
            x = x.reshape(tokens, self.key_heads, 1, key_size)[:, np.arange(heads) % self.key_heads]
            return x / np.sqrt(np.sum(x * x, axis=3, keepdims=True) + self.eps)

        q, k, v = unit(run[self.q]) / key_size**0.5, unit(run[self.k]), run[self.v].reshape(tokens, heads, 1, -1)
        decay = np.exp(self.a * np.logaddexp(0, run[self.alpha] + self.dt_bias))[..., None, None]
        rate = sigmoid(run[self.beta])[..., None, None]
        result = np.empty_like(v)
        for sequence, start, rows in run.sequences():
            state = self.state.of(run, sequence, start)
            for token in range(rows.start, rows.stop):
                state *= decay[token]
                state += k[token].transpose(0, 2, 1) * ((v[token] - k[token] @ state) * rate[token])
                result[token] = q[token] @ state
        return result.reshape(tokens, -1)

    def lower(self, b: Builder) -> None:
        heads, key_size, value_size = self.state.shape
        slices, columns, unroll = b.config.delta_shape(key_size, value_size)
        groups = -(-value_size // (columns * b.config.vector))  # of a head
        sizes = {"KEY_SIZE": key_size, "VALUE_SIZE": value_size, "KEY_HEADS": self.key_heads, "GROUPS": groups}
        kernel = library.simple(b.config, "delta_rule", "", slices * columns, SLICES=slices, UNROLL=unroll, **sizes)
        inputs: list[Argument] = [b.program.step, *(part for source in self.inputs for part in b.floats(source))]
        inputs += [b.constant(self.a), b.constant(self.dt_bias), float(self.eps)]
        out = b.new_floats(self)

        def lower_piece(buffer: Buffer, first: int, count: int) -> None:
            arguments = [*inputs, buffer, b.page_table(self.state), first, count, out.buffer, out.stride]
            b.launch(kernel, arguments, lambda n: (count * groups, n.sequences, 1))

        for piece in b.state_buffers(self.state, heads, 4 * groups * key_size * columns * b.config.vector):
            lower_piece(*piece)
        b.remember()
