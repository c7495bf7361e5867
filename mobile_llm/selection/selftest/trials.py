"""A program taken apart by operation, so that each distinct kernel can run alone on inputs of the host's choosing."""

import itertools
from dataclasses import dataclass, replace

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.ops import Attention, Input
from mobile_llm.compiler.program import Buffer, Launch, Place, Program, kernels_of
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Graph, KVType, Op
from mobile_llm.kernels.abi import PAGE
from mobile_llm.kernels.config import KernelConfig, round_up
from mobile_llm.selection.selftest.shapes import shape_of
from mobile_llm.selection.synthetic import WINDOW, synthetic_model
from mobile_llm.selection.targets import Target

# Ragged. A shorter head may be given another kernel, so the first that serves is taken.
HEAD_ROWS = (4133, 16411, 65557)
SHORT_BUCKET = 512  # in place of an encoder's, where that changes no kernel


@dataclass(frozen=True)
class Work:
    """What one operation does in one bucket. A value is held as floats (Place) or as q8 blocks (Buffer)."""

    launches: list[Launch]
    inputs: list[tuple[Op, Place | Buffer]]
    results: list[tuple[Op, Place | Buffer]]

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(launch.kernel.name for launch in self.launches))


@dataclass(frozen=True)
class Trials:
    program: Program
    context: int
    works: dict[Op, dict[int, Work]]  # by bucket
    launches: list[Launch]  # of those, in the program's order


def graph_to_check(target: Target, graph: Graph, program: Program, kv: KVType) -> Graph:
    """The synthetic model with the shortest head and bucket whose trials launch the very kernels of the program."""
    vocabulary = graph.vocabulary if graph.head else 0
    shorter = [(SHORT_BUCKET,)] if graph.buckets and graph.buckets[0] > SHORT_BUCKET else []
    heads = [*(rows for rows in HEAD_ROWS if rows < vocabulary), vocabulary]
    for rows, buckets in itertools.product(heads, [*shorter, graph.buckets]):
        candidate = replace(synthetic_model(graph, rows, window=WINDOW), buckets=buckets)
        if kernels_of(take_apart(target, candidate, kv).launches) == kernels_of(program.launches):
            return _with_fillers(candidate)
    raise DeviceError("the self-check cannot reach all of its kernels")


def _with_fillers(graph: Graph) -> Graph:
    """A drafter may read caches that another graph fills. Left empty, they would let any kernel pass."""
    filled = {op.state for op in graph.ops if op.writes_state}
    readers = {op.cache: op for op in graph.ops if isinstance(op, Attention) and op.cache not in filled}
    outputs = dict(graph.outputs)  # the later ones run first
    for index, (cache, reader) in enumerate(readers.items()):
        size = cache.kv_heads * cache.head_size
        outputs[f"filler {index}"] = replace(reader, q=Input("q", reader.width), k=Input("k", size), v=Input("v", size))
    return replace(graph, outputs=outputs)


def turning_point(config: KernelConfig) -> int:
    """A position at which a KV split begins, after a sliding window has dropped a page."""
    return round_up(2 * config.chunk + WINDOW + PAGE, config.split)


def take_apart(target: Target, graph: Graph, kv: KVType) -> Trials:
    """Keeps the first operation to launch each kernel in each shape."""
    config = replace(target.config, chunk=max(target.config.chunk, graph.least_chunk))
    context = turning_point(config) + 3 * max(graph.buckets or config.buckets)
    # With two KV splits, decode attention comes round to the first again within so short a context.
    b = Builder(graph, replace(target.config, most_splits=2), context, kv, target.max_alloc)
    works: dict[Op, dict[int, Work]] = {}
    for bucket in b.buckets:
        for subject in b.begin(bucket):
            works.setdefault(subject, {})[bucket] = _lowered(b, subject)
    seen: set[object] = set()
    kept = set()
    fillers = {op.state: op for op in graph.ops if op.writes_state}
    for subject, buckets in works.items():
        window = bool(subject.state and subject.state.retention(context).window)
        shapes = {
            (bucket, launch.kernel, shape_of(launch), window)
            for bucket, work in buckets.items()
            for launch in work.launches
        }
        if not shapes <= seen:
            seen |= shapes
            kept |= {subject, fillers.get(subject.state, subject)}
    works = {subject: buckets for subject, buckets in works.items() if subject in kept}
    chosen = {launch for buckets in works.values() for work in buckets.values() for launch in work.launches}
    return Trials(b.program, context, works, [launch for launch in b.program.launches if launch in chosen])


def _lowered(b: Builder, subject: Op) -> Work:
    """What the lowering adds to the bucket's values are the results."""
    floats, q8, start = dict(b.bucket.floats), dict(b.bucket.q8), len(b.launches)
    subject.lower(b)
    sources = list(subject.inputs)
    inputs: list[tuple[Op, Place | Buffer]] = []
    for source in sources:
        held = [(source, forms[source]) for forms in (floats, q8) if source in forms]
        inputs += held
        sources += [] if held else source.inputs  # it is computed on the way
    results: list[tuple[Op, Place | Buffer]] = [
        (op, to) for op, to in b.bucket.floats.items() if floats.get(op) is not to
    ]
    results += [(op, to) for op, to in b.bucket.q8.items() if op not in q8]
    return Work(b.launches[start:], inputs, results)
