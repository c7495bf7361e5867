"""From a graph of operations to a program of launches, the same for every kernel family."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mobile_llm import graph as ops
from mobile_llm.compiler import attention, matrices, recurrent, rowwise
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.program import Buffer, Launch, Program
from mobile_llm.graph import Graph, KVType, Op
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig


def _slice(b: Builder, op: ops.Slice) -> None:
    whole = b.bucket.floats[op.x]
    b.bucket.floats[op] = replace(whole, at=whole.at + op.start)


LOWERINGS: dict[type, Callable[[Builder, Any], None]] = {
    ops.Slice: _slice,
    ops.Embed: matrices.embed,
    ops.Matmul: matrices.matmul,
    ops.GatedMatmul: matrices.gated_matmul,
    ops.Norm: rowwise.norm,
    ops.Add: rowwise.add,
    ops.Gate: rowwise.gate,
    ops.Attention: attention.attention,
    ops.Conv: recurrent.conv,
    ops.DeltaRule: recurrent.delta_rule,
    Graph: lambda b, _: matrices.head(b),
}


def subjects(b: Builder, tokens: int) -> Iterator[Op | Graph]:
    """Begins a bucket, and gives what is to be lowered in it, in order. The graph stands for its head."""
    b.begin(tokens)
    yield from b.graph.ops
    if tokens <= FEW_TOKENS:
        b.launches = b.bucket.head
        yield b.graph


def lower(
    graph: Graph, config: KernelConfig, context: int, kv: KVType, max_alloc: int, *, share: bool = True
) -> Program:
    """Unless `share`, every value keeps a buffer of its own, and can be read after a run where its Bucket says."""
    b = Builder(graph, config, context, kv, max_alloc)
    pool: dict[tuple[str, int], list[Buffer]] = defaultdict(list)
    for tokens in config.buckets:
        for subject in subjects(b, tokens):
            LOWERINGS[type(subject)](b, subject)
        if share:
            _share_buffers([*b.bucket.body, *b.bucket.head], b.temporary, pool)
            b.bucket.floats, b.bucket.records = {}, {}
    return b.program


def _share_buffers(launches: list[Launch], temporary: set[Buffer], pool: dict[tuple[str, int], list[Buffer]]) -> None:
    """Gives each temporary value a buffer from the pool, which is free again after the value's last use."""
    uses = [[a for a in launch.arguments if isinstance(a, Buffer) and a in temporary] for launch in launches]
    last_use = {value: number for number, values in enumerate(uses) for value in values}
    held: dict[Buffer, Buffer] = {}
    for number, (launch, values) in enumerate(zip(launches, uses, strict=True)):
        for value in values:
            if value not in held:
                alike = pool[value.role, value.nbytes]
                free = next((buffer for buffer in alike if buffer not in held.values()), None)
                if free is None:
                    alike.append(free := value)
                held[value] = free
        launch.arguments = [held.get(a, a) if isinstance(a, Buffer) else a for a in launch.arguments]
        for value in values:
            if last_use[value] == number:
                held.pop(value, None)
