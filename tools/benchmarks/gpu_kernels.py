#!/usr/bin/env python3
"""How much of a GPU's read bandwidth the decode kernels reach, for each family on the first OpenCL device.

    gpu_kernels.py [--megabytes 500] [--context 131072] [--families adreno,mali] [--tuned]

A matrix has 4096 columns and random bytes, counted at the file's size. Attention has Llama 3.2 3B's heads and an f16
cache, over 4 layers so that no cache of the GPU's holds it; its time includes the join. The bandwidth is measured
before and after each family. --tuned takes the best of the shapes that tuning offers, and not the default.
"""

import argparse
import statistics
from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from mobile_llm.apps.bench.bandwidth import Bandwidth, run_seconds
from mobile_llm.compiler import compile_graph, ops
from mobile_llm.compiler.batch import Batch, Extension, SequenceState
from mobile_llm.compiler.program import Buffer, Extent, Groups, Launch, buffers_of
from mobile_llm.device.driver import find_devices
from mobile_llm.kernels import families
from mobile_llm.kernels.abi import PAGE
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.runtime.gpu_runner import GPURunner
from mobile_llm.weights.quants.types import QUANTS
from mobile_llm.weights.tensor import Tensor

COLS, HEADS, KV_HEADS, HEAD_SIZE, LAYERS = 4096, 24, 8, 128, 4
TYPES = [type for type, quant in QUANTS.items() if quant.planes[0][0] >= 4 and not quant.widened]
SHAPE_FIELDS = {"busy_lanes", "group", "decode_rows", "image"}
REPEATS = 20

Work = list[tuple[Launch, Groups]]


def unread(type: Type, rows: int, cols: int) -> Tensor:
    return Tensor("unread", type, (rows, cols), lambda _, count: np.zeros(count, np.uint8))


def noise(nbytes: int) -> Iterator[np.ndarray]:
    block = np.random.default_rng(0).integers(256, size=1 << 22, dtype=np.uint8)
    return (block[: nbytes - start] for start in range(0, nbytes, len(block)))


def matrix_work(config: GPUConfig, type: Type, weights: Buffer, max_alloc: int) -> tuple[Work, int]:
    """The launch for a head of this type that fills `weights`, and the bytes that its file would have."""
    block, size = GGML_QUANT_SIZES[type]
    head = unread(type, int(weights.nbytes / 1.05) // (COLS // block * size) // 64 * 64, COLS)
    program = compile_graph(ops.with_head(ops.Embed(unread(Type.F16, 1, COLS)), head), config, 64, "f16", max_alloc)
    (launch,) = (launch for launch in program.buckets[1].head if launch.kernel.name.startswith("matvec"))
    launch.arguments = [weights if isinstance(a, Buffer) and a.role == "weights" else a for a in launch.arguments]
    return [(launch, launch.groups(Extent(1)))], head.nbytes


def attention_work(config: GPUConfig, context: int, max_alloc: int) -> tuple[Work, int]:
    """The launches for the last position, and the bytes of their caches."""
    x = ops.Embed(unread(Type.F16, 1, (HEADS + 2 * KV_HEADS) * HEAD_SIZE))
    q, k, v = x.split(HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE)
    hidden = q
    for _ in range(LAYERS):
        hidden = ops.Attention(hidden, k, v, ops.Cache(KV_HEADS, HEAD_SIZE), HEAD_SIZE**-0.5)
    program = compile_graph(
        ops.with_head(hidden, unread(Type.F16, 32, hidden.width)), config, context, "f16", max_alloc
    )
    pages = array("H", range(-(-context // PAGE)))
    sequence = SequenceState(context - 1, dict.fromkeys(program.retentions, pages))
    program.step.content = lambda: [Batch([Extension(sequence, [0])]).step(program.retentions, [])]
    work = [(launch, launch.groups(Extent(1, 1, (context - 1) // program.split))) for launch in program.buckets[1].body]
    return work, sum(state.buffer.nbytes for state in program.states)


def speeds(runner: GPURunner, cases: list[tuple[Work, int]]) -> list[float]:
    """Bytes a second of each case, on an unused runner, which is then closed."""
    launches = [launch for work, _ in cases for launch, _ in work]
    runner.build(launches, lambda *_: None)
    runner.allocate({buffer: buffer.nbytes for buffer in buffers_of(launches)}, lambda *_: None)
    results = []
    for work, nbytes in cases:
        prepared = runner.prepare(work * REPEATS)
        results.append(nbytes * REPEATS / statistics.median(run_seconds(runner, prepared) for _ in range(7)))
    runner.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--context", type=int, default=131072)
    parser.add_argument("--families", default="adreno,mali,generic")
    parser.add_argument("--tuned", action="store_true")
    args = parser.parse_args()
    profile, device = find_devices()[0]
    weights = Buffer("weights", args.megabytes * 1_050_000, lambda: noise(weights.nbytes))
    with Bandwidth(GPURunner(families.configs("generic", profile)[0], profile, device)) as probe:
        for family in args.families.split(","):
            default, before = families.configs(family, profile)[0], probe.measure()
            offered = [change for axis in families.alternatives(default, profile, False) for change in axis]
            best: dict[str, tuple[float, object]] = {}
            for change in [{}, *(change for change in offered if args.tuned and set(change) <= SHAPE_FIELDS)]:
                config = replace(default, **change)
                cases = {type.name: matrix_work(config, type, weights, profile.max_alloc) for type in TYPES}
                if not change:
                    cases["attention"] = attention_work(config, args.context, profile.max_alloc)
                measured = speeds(GPURunner(config, profile, device), list(cases.values()))
                for name, speed in zip(cases, measured, strict=True):
                    best[name] = max(best.get(name, (0, "")), (speed, change or "default"), key=lambda pair: pair[0])
            bandwidth = max(before, probe.measure())
            print(f"{profile.title} reads {bandwidth / 1e9:.0f} GB/s. {default.label}: {default.settings}")
            for name, (speed, setting) in best.items():
                print(f"  {name:10} {speed / 1e9:7.1f} GB/s {speed / bandwidth:6.1%}  {setting}", flush=True)


if __name__ == "__main__":
    main()
