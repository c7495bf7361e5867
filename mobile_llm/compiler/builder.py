"""The bookkeeping of lowering: where each value lives, and in which forms it is wanted."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mobile_llm.compiler.batch import Batch, step_bytes
from mobile_llm.compiler.pages import pages_for
from mobile_llm.compiler.program import (
    SLACK,
    Argument,
    Bucket,
    Buffer,
    Extent,
    Groups,
    Launch,
    Place,
    Pool,
    Program,
    Role,
    StateBuffer,
)
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Floats, Graph, KVType, Op, Retention, Slice, State
from mobile_llm.kernels import abi
from mobile_llm.kernels.abi import AS_FLOATS, AS_Q8
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig, round_up
from mobile_llm.kernels.gpu import LARGEST_BUFFER
from mobile_llm.kernels.source import Kernel
from mobile_llm.weights.quants.layout import LONGEST_STEP, layout_of
from mobile_llm.weights.tensor import Tensor

WANTED_PAGES = 8  # of a state that takes one a sequence: its heads are split so that checkpoints and company fit


def float_stride(width: int) -> int:
    """An odd number of cache lines, so that the tokens' rows do not all fall into one cache set."""
    return round_up(width, 32) + 16


class Builder:
    """Lowers one graph, a bucket at a time. What the buckets share is made `once`, and weights `pool.once`."""

    def __init__(
        self, graph: Graph, config: KernelConfig, context: int, kv: KVType, max_alloc: int, pool: Pool | None = None
    ) -> None:
        if graph.buckets and graph.buckets[-1] > FEW_TOKENS:
            config = replace(config, chunk=graph.buckets[-1])
        usual_chunk, config = config.chunk, replace(config, chunk=max(config.chunk, graph.least_chunk))
        self.graph, self.config, self.context, self.kv, self.pool = graph, config, context, kv, pool or Pool()
        self.buckets = graph.buckets or config.buckets
        self.max_alloc = min(max_alloc, LARGEST_BUFFER) - SLACK
        self.users: dict[Op, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for source in op.inputs:
                self.users[source].append(op)
        step = Buffer("input", step_bytes(self.buckets[-1], context))
        self.program = Program(config, context, self.pool, step, Buffer("output", 0), config.split, usual_chunk)
        self.program.exact = graph.exact
        self.nothing = Buffer("constant", 4)  # for the arguments that a kernel's constants leave unused
        self.temporary: set[Buffer] = set()  # these may share their memory
        self.once = Pool().once
        self._kept = {*graph.outputs.values(), *(graph.head.inputs if graph.head else ())}  # read after their bucket

    def begin(self, tokens: int) -> Iterator[Op]:
        """Begins a bucket, and gives the operations that are to be lowered in it, in order."""
        self.tokens = tokens
        self.bucket = self.program.buckets[tokens] = Bucket()
        self.launches = self.bucket.body
        for op in self.graph.ops:
            if op is not self.graph.head:
                self.config = self.program.config_for(op)
                yield op
        self.config = self.program.config
        if self.graph.head and not self.prefill:
            self.launches = self.bucket.head
            yield self.graph.head

    @property
    def prefill(self) -> bool:
        return self.tokens > FEW_TOKENS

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

        return self.pool.once(id(values), make)  # the buffer keeps the array, and so its id, alive

    def host_input(self, op: Op, rows: Callable[[Batch], Floats | None]) -> Place:
        """Floats of the operation's width that the host writes before each batch."""

        def make() -> Place:
            stride = float_stride(op.width)
            place = Place(self.buffer("input", 4 * stride * self.buckets[-1]), 0, stride)
            self.program.inputs.append((place, rows))
            return place

        return self.once((op, "input"), make)

    def state_buffers(self, state: State, heads: int, head_bytes: int) -> list[tuple[Buffer, int, int]]:
        """A state's allocations, each with its first head and its number of them. A page has `head_bytes` a head."""
        retention = state.retention(self.context)

        def make() -> list[tuple[StateBuffer, int, int]]:
            pages = pages_for(retention, self.context, self.config.chunk)
            together = max(1, self.max_alloc // ((pages if retention.paged else WANTED_PAGES) * head_bytes))
            pieces = []
            for first in range(0, heads, together):
                count = min(together, heads - first)
                page_bytes = count * head_bytes
                buffer = self.buffer("state", pages * page_bytes)
                pieces.append((StateBuffer(buffer, retention, page_bytes, self.max_alloc // page_bytes), first, count))
            return pieces

        pieces = self.pool.once(state, make)
        self.once(state, lambda: self.program.states.extend(piece for piece, _, _ in pieces))
        return [(piece.buffer, first, count) for piece, first, count in pieces]

    def scratch_pages(self, retention: Retention, page_bytes: int, least_bytes: int) -> Buffer:
        """Scratch memory for each page of a Retention, which grows with the KV cache. Layers take turns at it.

        The memory budget counts at least `least_bytes` for it.
        """

        def make() -> StateBuffer:
            nbytes = pages_for(retention, self.context, self.config.chunk) * page_bytes
            buffer = Buffer("state", max(nbytes, least_bytes))
            return StateBuffer(buffer, retention, page_bytes, self.max_alloc // page_bytes, scratch=True)

        pages: StateBuffer = self.pool.once((retention, page_bytes), make)
        self.once(pages, lambda: self.program.states.append(pages))
        return pages.buffer

    def page_table(self, state: State) -> int:
        """The word of a token's entry in the step buffer that leads to this state's pages."""
        retention, retentions = state.retention(self.context), self.program.retentions
        if retention not in retentions:
            if abi.TOKEN_PAGES + len(retentions) == abi.TOKEN_WORDS:
                raise DeviceError(f"the kernels take at most {len(retentions)} kinds of cache")
            retentions.append(retention)
        return abi.TOKEN_PAGES + retentions.index(retention)

    def launch(self, kernel: Kernel, arguments: list[Argument], groups: Callable[[Extent], Groups]) -> None:
        self.launches.append(Launch(kernel, arguments, groups))

    def remember(self) -> None:
        """Says that the last launch changed state."""
        self.bucket.remembering = len(self.launches)

    def forms_for(self, weights: tuple[Tensor, ...], config: KernelConfig | None = None) -> int:
        """The forms in which products with these weights read their input."""
        return sum({(config or self.config).input_form(layout_of(weight.type), self.tokens) for weight in weights})

    def wanted(self, op: Op) -> int:
        """The forms in which the users of a value read it."""
        forms = AS_FLOATS if op in self._kept else 0
        for user in self.users[op]:
            multiplies = user.matrices and user.inputs[0] is op and user is not self.graph.head
            forms |= self.forms_for(user.matrices, self.program.config_for(user)) if multiplies else AS_FLOATS
        return forms

    def new_floats(self, op: Op) -> Place:
        stride = float_stride(op.width)
        nbytes = 4 * stride * self.config.chunk
        if op in self._kept or any(user in self._kept and isinstance(user, Slice) for user in self.users[op]):
            buffer = self.once((op, "kept"), lambda: self.buffer("floats", nbytes))
        else:
            buffer = self.scratch("floats", nbytes)
        self.bucket.floats[op] = Place(buffer, 0, stride)
        return self.bucket.floats[op]

    def alias(self, op: Op, whole: Op, start: int) -> None:
        """A value that is a part of another's floats."""
        place = self.bucket.floats[whole]
        self.bucket.floats[op] = replace(place, at=place.at + start)

    def floats(self, op: Op | None) -> list[Argument]:
        """A kernel's three arguments for a value: buffer, start and stride."""
        place = Place(self.nothing, 0, 0) if op is None else self.bucket.floats[op]
        return [place.buffer, place.at, place.stride]

    def result(self, op: Op, forms: int) -> list[Argument]:
        """RESULT of common.cl, with new buffers for these forms."""
        place = self.new_floats(op) if forms & AS_FLOATS else Place(self.nothing, 0, 0)
        q8 = self.nothing
        if forms & AS_Q8:
            nbytes = round_up(op.width, LONGEST_STEP) // 32 * 4 * abi.Q8_WORDS * self.config.q8_tokens(self.tokens)
            q8 = self.bucket.q8[op] = self.scratch("q8", nbytes)
        return [place.buffer, place.stride, q8, self.config.q8_tokens(self.tokens) if forms & AS_Q8 else 0]
