"""Short convolutions and the delta rule."""

import numpy as np

from mobile_llm import graph as ops
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.program import Argument, Buffer, State
from mobile_llm.kernels import library
from mobile_llm.kernels.config import FEW_TOKENS, round_up

CHANNELS = 128  # of a convolution's group


def conv(b: Builder, op: ops.Conv) -> None:
    taps, padded = op.weight.shape[1], round_up(op.width, 32)
    ring = taps - 1 + FEW_TOKENS

    def make() -> tuple[Buffer, Buffer]:
        history = b.buffer("state", 4 * ring * padded)
        b.program.states.append(State(history, reach=taps - 1, capacity=ring))
        return b.constant(np.pad(op.weight.T, ((0, 0), (0, padded - op.width)))), history

    sizes = {"WIDTH": op.width, "PADDED": padded, "TAPS": taps, "RING": ring, "CHANNELS": CHANNELS}
    kernel = library.simple(b.config, "conv", ACTIVATION=f"ACTIVATION_{op.activation}", **sizes)
    out, groups = b.new_floats(op), (-(-op.width // CHANNELS), 1, 1)
    b.launch(kernel, [b.program.step, *b.floats(op.x), *b.once(op, make), out.buffer, out.stride], lambda *_: groups)
    b.remember()


def delta_rule(b: Builder, op: ops.DeltaRule) -> None:
    heads = len(op.a)
    key_size, value_size = op.k.width // op.key_heads, op.v.width // heads
    slices, columns, unroll = b.config.delta_shape(key_size, value_size)
    groups = -(-value_size // (columns * b.config.vector))  # of a head
    head_bytes = 4 * groups * key_size * columns * b.config.vector
    together = max(1, b.max_alloc // head_bytes)
    sizes = {"KEY_SIZE": key_size, "VALUE_SIZE": value_size, "KEY_HEADS": op.key_heads, "GROUPS": groups}
    kernel = library.simple(b.config, "delta_rule", "", slices * columns, SLICES=slices, UNROLL=unroll, **sizes)
    inputs: list[Argument] = [b.program.step, *(part for source in op.inputs for part in b.floats(source))]
    inputs += [b.constant(op.a), b.constant(op.dt_bias), float(op.eps)]
    out = b.new_floats(op)

    def lower_piece(first: int, count: int) -> None:
        def make() -> Buffer:
            b.program.states.append(State(b.buffer("state", count * head_bytes), recurrent=True))
            return b.program.states[-1].buffer

        arguments = [*inputs, b.once((op, first), make), first, out.buffer, out.stride]
        b.launch(kernel, arguments, lambda *_: (count * groups, 1, 1))

    for first in range(0, heads, together):
        lower_piece(first, min(together, heads - first))
    b.remember()
