"""The operations that a model is made of. An architecture builds a graph of them; a backend runs it.

Every operation is also its own result: `width` float32 values for each token. Operations compare by identity.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from mobile_llm.weights.tensor import Tensor

Floats = NDArray[np.float32]
KVType = Literal["f16", "q8_0", "q4_0"]
Activation = Literal["none", "silu", "gelu", "sigmoid"]  # gelu is the tanh form

Node = TypeVar("Node")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def node(cls: type[Node]) -> type[Node]:
    """A dataclass without a repr, which would spell out every path through the graph."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@node
class Op:
    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def inputs(self) -> list["Op"]:
        """The operations that must run first, in the order of the fields."""
        values = (getattr(self, name) for name in self.__dataclass_fields__)
        return [value for value in values if isinstance(value, Op)]

    def split(self, *widths: int) -> list["Slice"]:
        """Consecutive slices of these widths."""
        starts = np.cumsum([0, *widths])
        return [Slice(self, int(start), width) for start, width in zip(starts, widths, strict=False)]


@node
class Slice(Op):
    """x[start : start + size]. Costs nothing."""

    x: Op
    start: int
    size: int

    @property
    def width(self) -> int:
        return self.size


@node
class Embed(Op):
    """table[token] * scale. The table stays in its file unless it is also the graph's head."""

    table: Tensor
    scale: float = 1.0

    @property
    def width(self) -> int:
        return self.table.cols


@node
class Norm(Op):
    """x / sqrt(mean(x * x) + eps) * weight, on each run of len(weight) values."""

    x: Op
    weight: Floats
    eps: float

    @cached_property
    def width(self) -> int:
        return self.x.width


@node
class Add(Op):
    """(x + y * y_scale) * scale. For a residual connection x is the stream and y the branch."""

    x: Op
    y: Op
    y_scale: float = 1.0
    scale: float = 1.0

    @cached_property
    def width(self) -> int:
        return self.y.width


@node
class Gate(Op):
    """activation(gate) * x."""

    x: Op
    gate: Op
    activation: Activation

    @cached_property
    def width(self) -> int:
        return self.x.width


@node
class Matmul(Op):
    """x times each of the weights ([rows, x.width], of any types), side by side; then * scale + bias."""

    x: Op
    weights: tuple[Tensor, ...]
    bias: Floats | None = None  # [width]
    scale: float = 1.0

    @property
    def width(self) -> int:
        return sum(weight.rows for weight in self.weights)


@node
class GatedMatmul(Op):
    """activation(x times gate) * (x times up)."""

    x: Op
    gate: Tensor
    up: Tensor
    activation: Activation

    @property
    def width(self) -> int:
        return self.up.rows


@node
class Rope:
    """Turns pair i of a head by the angle position * frequencies[i]; values past the pairs stay as they are."""

    frequencies: Floats  # [pairs]
    neox: bool  # pair i is (i, i + pairs); otherwise it is (2i, 2i + 1)
    magnitude: float = 1.0  # multiplies the sine and the cosine


@node
class Cache:
    """One layer's keys and values. With a window, a query sees its own position and the window - 1 before it."""

    kv_heads: int
    head_size: int
    window: int | None = None


@node
class Attention(Op):
    """Causal grouped-query attention. Each head of q and k is normed, then turned; k and v go into the cache.

    Query head h uses KV head h // (heads / kv_heads). Without k and v, the layer reads a cache that an earlier
    layer has filled.
    """

    q: Op
    k: Op | None
    v: Op | None
    cache: Cache
    scale: float  # of the scores
    rope: Rope | None = None
    q_norm: Floats | None = None  # [head_size], as Norm's weight
    k_norm: Floats | None = None
    v_norm: Floats | None = None
    eps: float = 0.0
    softcap: float = 0.0  # if not 0, a scaled score s becomes softcap * tanh(s / softcap)
    temperature: float = 0.0  # q is multiplied by 1 + temperature * log(1 + position // temperature_period)
    temperature_period: int = 1

    @cached_property
    def width(self) -> int:
        return self.q.width


@node
class Conv(Op):
    """Causal convolution of each channel along the tokens, then the activation."""

    x: Op
    weight: Floats  # [width, taps]; the last tap multiplies the current token
    activation: Activation = "none"

    @property
    def width(self) -> int:
        return len(self.weight)


@node
class DeltaRule(Op):
    """Gated delta rule. Value head h uses query and key head h % key_heads, and keeps a state S[key, value].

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


@node
class Graph:
    """A whole model: logits = softcap(hidden times head * scale)."""

    hidden: Op
    head: Tensor  # [vocabulary, hidden.width]; the very object in Embed.table when the two are tied
    scale: float = 1.0
    softcap: float = 0.0
    ops: list[Op] = field(init=False)  # all that `hidden` needs, each after its inputs

    def __post_init__(self) -> None:
        ordered: dict[Op, None] = {}
        pending = [self.hidden]
        while pending:
            waiting = [op for op in pending[-1].inputs if op not in ordered]
            if waiting:
                pending.append(waiting[0])
            else:
                ordered[pending.pop()] = None
        object.__setattr__(self, "ops", list(ordered))

    @property
    def vocabulary(self) -> int:
        return self.head.rows
