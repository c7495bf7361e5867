"""A model as a graph of operations. The operations themselves are in compiler/ops.

Every operation is also its own result: `width` float32 values for each token. Operations compare by identity.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from mobile_llm.weights.tensor import Tensor

Floats = NDArray[np.float32]
KVType = Literal["f16", "q8_0", "q4_0"]
ReferenceKV = KVType | Literal["f32"]
Node = TypeVar("Node")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def node(cls: type[Node]) -> type[Node]:
    """A dataclass without a repr, which would spell out every path through the graph."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@dataclass(frozen=True)
class Retention:
    """How much of a sequence's past a layer keeps. Layers that agree on this share a page table."""

    paged: bool = True  # it takes a page for every so many positions; otherwise one page, updated in place
    window: int | None = None  # if paged: a token reads this many positions, its own included; None means all
    rewind: int = 0  # if not paged: how many tokens can be taken back


@node
class State:
    """What a layer remembers of a sequence."""

    def retention(self, context: int) -> Retention:
        raise NotImplementedError

    def page_bytes(self, kv: ReferenceKV) -> int:
        """Of the NumPy reference's pages. Kernels may pad theirs."""
        raise NotImplementedError

    def bytes_read(self, positions: int, kv: KVType) -> int:
        """By the last token of a sequence of this length."""
        return self.page_bytes(kv)


@node
class Op:
    """A subclass declares its weights, its state, its NumPy reference and its lowering to kernels."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def inputs(self) -> list["Op"]:
        """The operations that must run first, in the order of the fields."""
        return [value for value in self._values() if isinstance(value, Op)]

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        """The weights that its first input is multiplied with."""
        return ()

    @property
    def weight_bytes(self) -> int:
        """What one token reads of its weights, as the file stores them."""
        return sum(value.nbytes for value in self._values() if isinstance(value, Tensor | np.ndarray))

    def step_bytes(self, tokens: int) -> float:
        """What that many tokens read of its weights between them, on average."""
        return self.weight_bytes

    @property
    def state(self) -> State | None:
        return None

    @property
    def writes_state(self) -> bool:
        return self.state is not None

    @property
    def residual(self) -> "Op | None":
        """The residual stream that it adds to."""
        return None

    def reference(self, run: Any) -> Floats:
        """[tokens, width], in float32. `run` is a compiler.evaluation.Evaluation."""
        raise NotImplementedError

    def lower(self, b: Any) -> None:
        """Add its launches to a compiler.builder.Builder."""
        raise NotImplementedError

    def split(self, *widths: int) -> list["Slice"]:
        """Consecutive slices of these widths."""
        starts = np.cumsum([0, *widths])
        return [Slice(self, int(start), width) for start, width in zip(starts, widths, strict=False)]

    def _values(self) -> Iterator[object]:
        for name in self.__dataclass_fields__:
            value = getattr(self, name)
            yield from value if isinstance(value, tuple) else [value]


@node
class Slice(Op):
    """x[start : start + size]. Costs nothing."""

    x: Op
    start: int
    size: int

    @property
    def width(self) -> int:
        return self.size

    def reference(self, run: Any) -> Floats:
        return run[self.x][:, self.start : self.start + self.size]

    def lower(self, b: Any) -> None:
        b.alias(self, self.x, self.start)


@node
class Graph:
    """The output named "logits" is the head, which runs only for the tokens that ask for it."""

    outputs: Mapping[str, Op]
    buckets: tuple[int, ...] | None = None  # the numbers of tokens to compile for; by default the kernel config's
    least_chunk: int = 0  # so many tokens must fit one prefill batch, since those of a picture see each other
    cached_experts: int | None = None  # of each layer that stay in memory, if the others stream from storage
    exact: frozenset[str] = frozenset()  # the names of the matrices that prefill must not widen to int8

    @cached_property
    def ops(self) -> list[Op]:
        """All that the outputs need, each after its inputs, and the head last."""
        ordered: dict[Op, None] = {}
        pending = sorted(self.outputs.values(), key=lambda op: op is not self.head)
        while pending:
            waiting = [op for op in pending[-1].inputs if op not in ordered]
            if waiting:
                pending.append(waiting[0])
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    @property
    def head(self) -> Op | None:
        return self.outputs.get("logits")

    @property
    def vocabulary(self) -> int:
        return self.outputs["logits"].width

    @property
    def matrices(self) -> list[Tensor]:
        return [matrix for op in self.ops for matrix in op.matrices]

    def relative_step_bytes(self, tokens: int) -> float:
        """The weights that a step reads, against one token's: more tokens touch more experts."""
        return sum(op.step_bytes(tokens) for op in self.ops) / sum(op.step_bytes(1) for op in self.ops)

    @cached_property
    def states(self) -> list[State]:
        return list(dict.fromkeys(op.state for op in self.ops if op.state))
