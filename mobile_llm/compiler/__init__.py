"""From a graph of operations to a program of launches, the same for every kernel family."""

from collections import defaultdict

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.program import Buffer, Launch, Pool, Program
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels.config import KernelConfig


def compile_graph(
    graph: Graph,
    config: KernelConfig,
    context: int,
    kv: KVType,
    max_alloc: int,
    *,
    pool: Pool | None = None,
    share: bool = True,
) -> Program:
    """Unless `share`, every value keeps a buffer of its own, and can be read after a run where its Bucket says."""
    b = Builder(graph, config, context, kv, max_alloc, pool)
    scratch: dict[tuple[str, int], list[Buffer]] = defaultdict(list)
    for tokens in b.buckets:
        for op in b.begin(tokens):
            op.lower(b)
        outputs = {name: op for name, op in graph.outputs.items() if op is not graph.head}
        b.program.outputs = {name: (b.bucket.floats[op], op.width) for name, op in outputs.items()}
        if share:
            _share_buffers([*b.bucket.body, *b.bucket.head], b.temporary, scratch)
            b.bucket.floats, b.bucket.q8 = {}, {}
    return b.program


def _share_buffers(
    launches: list[Launch], temporary: set[Buffer], scratch: dict[tuple[str, int], list[Buffer]]
) -> None:
    """Gives each temporary a buffer from `scratch`, which is free again after the value's last use."""
    uses = [[a for a in launch.arguments if isinstance(a, Buffer) and a in temporary] for launch in launches]
    last_use = {value: number for number, values in enumerate(uses) for value in values}
    held: dict[Buffer, Buffer] = {}
    for number, (launch, values) in enumerate(zip(launches, uses, strict=True)):
        for value in values:
            if value not in held:
                alike = scratch[value.role, value.nbytes]
                free = next((buffer for buffer in alike if buffer not in held.values()), None)
                if free is None:
                    alike.append(free := value)
                held[value] = free
        launch.arguments = [held.get(a, a) if isinstance(a, Buffer) else a for a in launch.arguments]
        for value in values:
            if last_use[value] == number:
                held.pop(value, None)
