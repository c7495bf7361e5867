"""The bookkeeping of lowering: where each value lives, and in which forms it is wanted."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from mobile_llm import graph as ops
from mobile_llm.compiler.program import SLACK, Argument, Bucket, Buffer, Groups, Launch, Place, Program, Role
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Floats, Graph, KVType, Op
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig, round_up
from mobile_llm.kernels.gpu import LARGEST_BUFFER
from mobile_llm.kernels.library import AS_FLOATS, AS_RECORDS, RECORD_BYTES, STEP_HEADER
from mobile_llm.kernels.source import Kernel
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.quants.types import QUANTS
from mobile_llm.weights.tensor import Tensor

Made = TypeVar("Made")
LONGEST_STEP = max(layout_of(type).step for type in QUANTS)  # a padded row reads this far into the activations


def float_stride(width: int) -> int:
    """An odd number of cache lines, so that the tokens' rows do not all fall into one cache set."""
    return round_up(width, 32) + 16


def forms_for(weights: tuple[Tensor, ...]) -> int:
    return sum({AS_RECORDS if layout_of(weight.type).quant else AS_FLOATS for weight in weights})


class Builder:
    """Lowers one graph, a bucket at a time. What the buckets share is made `once`."""

    def __init__(self, graph: Graph, config: KernelConfig, context: int, kv: KVType, max_alloc: int) -> None:
        self.graph, self.config, self.context, self.kv = graph, config, context, kv
        self.max_alloc = min(max_alloc, LARGEST_BUFFER) - SLACK
        self.users: dict[Op, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for source in op.inputs:
                self.users[source].append(op)
        span = round_up(-(-context // config.most_splits), config.span)
        self.program = Program(Buffer("input", 4 * (STEP_HEADER + config.chunk)), Buffer("output", 0), span)
        self.nothing = Buffer("constant", 4)  # for the arguments that a kernel's constants leave unused
        self.temporary: set[Buffer] = set()  # these may share their memory
        self._made: dict[Hashable, Any] = {}
        self.begin(1)

    def begin(self, tokens: int) -> None:
        self.tokens = tokens
        self.bucket = self.program.buckets[tokens] = Bucket()
        self.launches = self.bucket.body

    @property
    def prefill(self) -> bool:
        return self.tokens > FEW_TOKENS

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def buffer(self, role: Role, nbytes: int) -> Buffer:
        if nbytes > self.max_alloc:
            raise DeviceError(f"it allows {self.max_alloc + SLACK} bytes in one allocation, and {nbytes} are needed")
        return Buffer(role, nbytes)

    def scratch(self, role: Role, nbytes: int) -> Buffer:
        buffer = self.buffer(role, nbytes)
        self.temporary.add(buffer)
        return buffer

    def constant(self, values: Floats | None) -> Buffer:
        if values is None:
            return self.nothing

        def make() -> Buffer:
            buffer = self.buffer("constant", values.size * 4)
            buffer.content = lambda: [np.ascontiguousarray(values, np.float32)]
            return buffer

        return self.once(id(values), make)  # the buffer keeps the array, and so its id, alive

    def launch(self, kernel: Kernel, arguments: list[Argument], groups: Callable[[int, int], Groups]) -> None:
        self.launches.append(Launch(kernel, arguments, groups))

    def remember(self) -> None:
        """Says that the last launch changed state."""
        self.bucket.remembering = len(self.launches)

    def wanted(self, op: Op) -> int:
        """The forms in which the users of a value read it."""
        forms = AS_FLOATS if op is self.graph.hidden else 0
        for user in self.users[op]:
            if isinstance(user, ops.Matmul):
                forms |= forms_for(user.weights)
            elif isinstance(user, ops.GatedMatmul):
                forms |= forms_for((user.gate, user.up))
            else:
                forms |= AS_FLOATS
        return forms

    def new_floats(self, op: Op) -> Place:
        stride = float_stride(op.width)
        nbytes = 4 * stride * self.config.chunk
        if op is self.graph.hidden:  # the head of any bucket reads it
            buffer = self.once("hidden", lambda: self.buffer("floats", nbytes))
        else:
            buffer = self.scratch("floats", nbytes)
        self.bucket.floats[op] = Place(buffer, 0, stride)
        return self.bucket.floats[op]

    def floats(self, op: Op | None) -> list[Argument]:
        """A kernel's three arguments for a value: buffer, start and stride."""
        place = Place(self.nothing, 0, 0) if op is None else self.bucket.floats[op]
        return [place.buffer, place.at, place.stride]

    def result(self, op: Op, forms: int) -> list[Argument]:
        """RESULT of common.cl, with new buffers for these forms."""
        place = self.new_floats(op) if forms & AS_FLOATS else Place(self.nothing, 0, 0)
        records = self.nothing
        if forms & AS_RECORDS:
            nbytes = round_up(op.width, LONGEST_STEP) // 32 * RECORD_BYTES * self.config.chunk
            records = self.bucket.records[op] = self.scratch("records", nbytes)
        return [place.buffer, place.stride, records, self.config.record_tokens(self.tokens)]
