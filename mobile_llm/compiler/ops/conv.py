"""Short causal convolutions."""

from functools import cached_property

import numpy as np

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.activations import Activation, activate
from mobile_llm.compiler.ops.recurrent_state import RecurrentState
from mobile_llm.compiler.program import Argument
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels import library
from mobile_llm.kernels.config import FEW_TOKENS, round_up

CHANNELS = 128  # of a work-group


@node
class Conv(Op):
    """Causal convolution of each channel along the tokens, then the activation."""

    x: Op
    weight: Floats  # [width, taps]; the last tap multiplies the current token
    activation: Activation = "none"

    @property
    def width(self) -> int:
        return len(self.weight)

    @cached_property
    def state(self) -> RecurrentState:
        """A ring of the latest inputs, [position % its length, channel], long enough to take a draft back."""
        return RecurrentState((self.weight.shape[1] - 1 + FEW_TOKENS, self.width), rewind=FEW_TOKENS)

    def reference(self, run: Evaluation) -> Floats:
        taps, result = self.weight.shape[1], np.zeros_like(run[self.x])
        for sequence, start, rows in run.sequences():
            ring, x = self.state.of(run, sequence, start), run[self.x][rows]
            earlier = np.arange(start - taps + 1, start)
            padded = np.concatenate([np.where(earlier[:, None] >= 0, ring[earlier % len(ring)], 0), x])
            ring[np.arange(start, start + len(x))[-len(ring) :] % len(ring)] = x[-len(ring) :]
            for tap in range(taps):
                result[rows] += padded[tap : tap + len(x)] * self.weight[:, tap]
        return activate(result, self.activation)

    def lower(self, b: Builder) -> None:
        taps, ring, padded = self.weight.shape[1], self.state.shape[0], round_up(self.width, 32)
        weight = b.constant(b.pool.once(self, lambda: np.pad(self.weight.T, ((0, 0), (0, padded - self.width)))))
        ((history, _, _),) = b.state_buffers(self.state, 1, 4 * ring * padded)
        sizes = {"WIDTH": self.width, "PADDED": padded, "TAPS": taps, "RING": ring, "CHANNELS": CHANNELS}
        kernel = library.kernel(b.config, "conv", ACTIVATION=f"ACTIVATION_{self.activation}", **sizes)
        out, across = b.new_floats(self), -(-self.width // CHANNELS)
        arguments: list[Argument] = [b.program.step, *b.floats(self.x), weight, history, b.page_table(self.state)]
        b.launch(kernel, [*arguments, out.buffer, out.stride], lambda n: (across, n.sequences, 1))
        b.remember()
