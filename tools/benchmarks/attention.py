#!/usr/bin/env python3
"""The time of one layer's attention, at the depths that phones reach.

    attention.py --on native native:avx2
    attention.py --on adreno mali generic --heads 24x8x128 --tokens 1 4 512

A path is as in tests/support/backends.py. Heads are query heads x KV heads x head size. Several layers with caches of
their own run in turn, on normal queries, keys and values, and their results feed quantised weights.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.backends import config_and_runner
from support.one_sequence import OneSequence
from support.op_checks import random_tensor

from mobile_llm.compiler import compile_graph, ops
from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.compiler.program import Extent
from mobile_llm.graph import Graph
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.device import Device
from mobile_llm.runtime.executable import Info

LEAST_SECONDS, REPEATS = 0.01, 5  # of a timed submission; of which the fastest counts


def layers(heads: str, count: int) -> tuple[Graph, int]:
    """With the width of its input."""
    queries, kv_heads, size = map(int, heads.split("x"))
    x = ops.Input("x", size * (queries + 2 * kv_heads))
    rope = ops.Rope(np.geomspace(1, 1e-5, size // 2, dtype=np.float32), neox=False)
    weight = random_tensor(Type.Q8_0, 64, size * queries, np.random.default_rng(0))
    q, k, v = x.split(size * queries, size * kv_heads, size * kv_heads)
    attended = [ops.Attention(q, k, v, ops.Cache(kv_heads, size), size**-0.5, rope) for _ in range(count)]
    return Graph({str(layer): ops.Matmul(op, (weight,)) for layer, op in enumerate(attended)}), x.width


def seconds(backend: OneSequence, rows: np.ndarray, depth: int, tokens: int) -> float:
    """Of all the layers' attention, for `tokens` that follow `depth` positions."""
    total = 0.0
    backend.rewind(min(backend.position, depth))
    while backend.position < depth + tokens:
        timed = backend.position >= depth
        count = min(backend.chunk, depth + tokens * timed - backend.position)
        inputs = {"x": np.roll(rows, backend.position, axis=1)[:count]}
        batch = Batch([Extension(backend.sequence, [0] * count)], prefill=count > FEW_TOKENS, whole=True, inputs=inputs)
        backend.run(batch, backend.cache).wait()
        if timed:
            turns = max(1, round(LEAST_SECONDS / replay(backend, batch, 1)))
            total += min(replay(backend, batch, turns) for _ in range(REPEATS)) / turns
    return total


def replay(backend: OneSequence, batch: Batch, turns: int) -> float:
    """Runs the batch's attention again, so many times in one submission. Each submission uses its inputs up."""
    program, runner, count = backend.program, backend.runner, len(batch.tokens)
    bucket = next(bucket for most, bucket in program.buckets.items() if most >= count)
    extent = Extent(count, 1, batch.last_position // program.split)
    work = [(launch, launch.groups(extent)) for launch in bucket.body if launch.kernel.name.startswith("attention")]
    prepared, [(place, _)], x = runner.prepare(work * turns), program.inputs, batch.inputs["x"]
    runner.write(program.step, batch.step(program.retentions, []))
    runner.write(place.buffer, np.pad(x, [(0, 0), (0, place.stride - x.shape[1])]))
    runner.read(place.buffer, 0, 4)  # waits for the writes
    start = time.perf_counter()
    runner.start(prepared)
    runner.wait()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--on", nargs="+", default=["native"], metavar="PATH")
    parser.add_argument("--heads", nargs="+", default=["24x8x128", "32x32x64"])
    parser.add_argument("--depths", nargs="+", type=int, default=[500, 2000, 4000])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 256])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--context", type=int, default=8192)
    args = parser.parse_args()
    for path, heads in ((path, heads) for path in args.on for heads in args.heads):
        (config, runner), (graph, width) = config_and_runner(path), layers(heads, args.layers)
        program = compile_graph(graph, config, args.context, "f16", runner.max_alloc)
        backend = OneSequence(Device(runner, Info(path, "", None, config.family, "")).load(program))
        rows = np.random.default_rng(0).standard_normal((backend.chunk, width), np.float32)
        for depth in args.depths:
            times = [seconds(backend, rows, depth, tokens) / args.layers for tokens in args.tokens]
            cells = (f"{tokens:4} tokens {1e6 * own:9.1f} µs" for tokens, own in zip(args.tokens, times, strict=True))
            print(f"{config.label:20} {heads:9} depth {depth:6}:", *cells, flush=True)
        backend.close()


if __name__ == "__main__":
    main()
