#!/usr/bin/env python3
"""Modelled cycles of one layer on the CPU cores that phones have. No caches or memory are in them, and no phone ran.

    arm_cycles.py                                   # everything, against arm_cycles.json; exits 1 on a regression
    arm_cycles.py --update                          # after an improvement
    arm_cycles.py --shapes 1B --work Q4_K attention --tokens 512 --cores cortex-a720 --paths 8

The kernels are built for Android, and some groups of each launch run under QEMU (see arm_model.py). Products are given
as multiply-adds a cycle, with all of a layer's work but attention in the cycles: norms, quantising, widening and
gating. Attention is given as cycles a token at a depth of 4096. With MOBILE_LLM_PEER set, llama.cpp's figure follows
in brackets. It needs Debian's clang-22, llvm-22, lld and qemu-user.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.emulated_arm import PROCESSORS, EmulatedRunner, qemu

from mobile_llm import models
from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.compiler.program import Extent, Launch, buffers_of
from mobile_llm.kernels import cpu
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.models.shapes import SHAPES, RandomFile
from mobile_llm.runtime.kv_cache import KVCache
from mobile_llm.runtime.runner import no_progress
from tools import arm_model, arm_peer
from tools.arm_model import Paths

BASELINE = Path(__file__).with_suffix(".json")
# Each core's form of the dot product. neoverse-n1 stands for the Cortex-A76.
CORES = {"cortex-x4": "i8mm", "cortex-a720": "i8mm", "cortex-a510": "i8mm", "oryon-1": "i8mm"}
CORES |= {"neoverse-n1": "dotprod", "cortex-a55": "dotprod"}
TYPES, ATTENTION = ("Q4_0", "Q4_K", "Q6_K", "Q8_0"), "attention"
DEPTH = 4096
SAMPLES, ENOUGH = 7, 1e6  # the most groups of a launch that are traced; the instructions after which no more are
TAILS = 4  # the activations follow Student's t with this many degrees of freedom
SCATTERED_EVERY, RECURRING_EVERY = 800, 500  # columns to an outlier, as in SmolLM2-1.7B
PREPARING = ("quantize_spans", "attention_pack")  # these run whole, since the next launch's work depends on them
TOLERANCE = 1.02


class Layer:
    """One layer with random weights, in the memory of an emulated processor."""

    def __init__(self, config: cpu.CPUConfig, shape: str, type: str, attention: bool) -> None:
        graph = models.load(RandomFile(shape, type, layers=1, vocabulary=512)).graph
        self.hidden = SHAPES[shape].hidden
        self.program = compile_graph(graph, config, 2 * DEPTH, "f16", 1 << 30)
        # The embedding and the first norm come before the layer.
        self.launches = {
            tokens: [launch for launch in bucket.body[2:] if launch.kernel.name.startswith(ATTENTION) == attention]
            for tokens, bucket in self.program.buckets.items()
        }
        launches = [launch for own in self.launches.values() for launch in own]
        self.runner = EmulatedRunner(config, 0, arm_model.CLANG)
        self.runner.build(launches, no_progress)
        buffers = [self.program.step, *buffers_of(launches), *(state.buffer for state in self.program.states)]
        self.runner.allocate({buffer: buffer.nbytes for buffer in buffers}, no_progress)
        self.activations = np.random.default_rng(0).standard_t(TAILS, 100003).astype(np.float32)

    def paths(self, tokens: int) -> Paths:
        """For this many tokens, in chunks whose middle is at DEPTH."""
        buckets = list(self.program.buckets)
        count, cache = min(tokens, buckets[-1]), KVCache(self.program.states, self.runner)
        cache.allowance = lambda taken: 1 << 40
        sequence = cache.new_sequence()
        cache.reserve(sequence, DEPTH + count)
        cache.advance(sequence, DEPTH - count // 2)
        batch = Batch([Extension(sequence, [0] * count)], prefill=tokens > FEW_TOKENS)
        self.runner.write(self.program.step, batch.step(self.program.retentions, []))
        extent = Extent(count, 1, batch.last_position // self.program.split)
        paths: Paths = {}
        for launch in self.launches[next(bucket for bucket in buckets if bucket >= count)]:
            arm_model.add(paths, self._launch_paths(launch, extent), tokens / count)
        return paths

    def _plant_outliers(self, cols: Any, buffer: Any, stride: Any, tokens: int) -> None:
        """As in real models, they are anywhere in the FFN's hidden values, and elsewhere recur in the same columns."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((tokens, stride), np.float32)
        if cols == self.hidden:
            x[rng.random(x.shape) < 1 / SCATTERED_EVERY] = 50
        else:
            x[:, rng.choice(cols, -(-cols // RECURRING_EVERY))] = 50
        self.runner.write(buffer, x)

    def _launch_paths(self, launch: Launch, extent: Extent) -> Paths:
        for buffer in buffers_of([launch]):
            if buffer.role == "floats":
                self.runner.write(buffer, np.resize(self.activations, buffer.nbytes // 4))
        if launch.kernel.name == "quantize_spans":
            self._plant_outliers(*launch.arguments[2:5], extent.tokens)
        groups = launch.groups(extent)
        total, sampled, samples = int(np.prod(groups)), Paths(), 0
        while samples < min(SAMPLES, total) and _instructions(sampled) < ENOUGH:
            group = int((0.5 + samples * 0.618034) % 1 * total)  # evenly spread, however many are taken
            self.runner.run_groups(launch, groups, range(group, group + 1), _traced(sampled))
            samples += 1
        if launch.kernel.name in PREPARING:
            self.runner.run_groups(launch, groups, range(total), subprocess.run)
        return {path: count * total / samples for path, count in sampled.items()}


def _traced(paths: Paths) -> Any:
    return lambda command, **options: arm_model.add(paths, arm_model.trace(command, **options))


def _instructions(paths: Paths) -> float:
    return sum(len(path) * count for path, count in paths.items())


def multiply_adds(shape: str) -> int:
    """Of one token in one layer."""
    sizes = SHAPES[shape]
    return sizes.width * (2 * (sizes.width + sizes.width // sizes.heads * sizes.kv_heads) + 3 * sizes.hidden)


def measure(args: argparse.Namespace, shape: str, work: str) -> Iterator[tuple[int, str, float, float]]:
    """Tokens, core, and the cycles a token: ours, and llama.cpp's or 0."""
    for config in (config for config in cpu.CONFIGS if config.dot in {CORES[core] for core in args.cores}):
        layer = Layer(config, shape, "Q4_0" if work == ATTENTION else work, work == ATTENTION)
        if args.keep and (shape, work) == (args.shapes[0], args.work[0]):
            args.keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(layer.runner.folder / "kernels.s", args.keep / f"{config.dot}.s")
        for tokens in args.tokens:
            ours, theirs = layer.paths(tokens), None
            if args.peer and work in TYPES:
                emulator = [qemu(), "-cpu", PROCESSORS[config.dot]]
                theirs = arm_peer.layer_paths(args.peer, emulator, config.march, SHAPES[shape], work, tokens)
            for core in (core for core in args.cores if CORES[core] == config.dot):
                costs = arm_model.cycles(ours, core)
                _show_paths(costs, ours, core, args.paths)
                peer = sum(arm_model.cycles(theirs, core).values()) if theirs else 0
                yield tokens, core, sum(costs.values()) / tokens, peer / tokens


def _show_paths(costs: dict[tuple[str, ...], float], paths: Paths, core: str, most: int) -> None:
    for path in sorted(costs, key=costs.__getitem__, reverse=True)[:most]:
        names, counts = np.unique([line.split()[0] for line in path], return_counts=True)
        mix = " ".join(f"{counts[i]} {names[i]}" for i in np.argsort(-counts)[:9])
        share, each = costs[path] / sum(costs.values()), costs[path] / paths[path]
        print(f"  {core} {share:6.1%} {each:6.1f} cycles for {len(path)} instructions: {mix}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["1B", "3B"], choices=SHAPES)
    parser.add_argument("--work", nargs="+", default=[*TYPES, ATTENTION], help="tensor types, or attention")
    parser.add_argument("--tokens", nargs="+", type=int, default=[512, 4, 1])
    parser.add_argument("--cores", nargs="+", default=list(CORES), choices=CORES)
    parser.add_argument("--paths", type=int, default=0, metavar="N", help="show the N costliest paths of each figure")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the first layer's i8mm.s and dotprod.s there")
    parser.add_argument("--peer", type=Path, default=os.environ.get("MOBILE_LLM_PEER") or None, metavar="DIR")
    parser.add_argument("--update", action="store_true", help="write the figures to arm_cycles.json")
    args = parser.parse_args()
    baseline = json.loads(BASELINE.read_text())  # cycles a token
    worse = []
    print(f"{'':28}" + "".join(f"{core:>16}" for core in args.cores))
    for shape, work in ((shape, work) for shape in args.shapes for work in args.work):
        cells: dict[int, dict[str, str]] = {}
        for tokens, core, ours, theirs in measure(args, shape, work):
            known = baseline.setdefault(f"{shape} {work} {tokens}", {})
            if args.update:
                known[core] = round(ours)
            elif ours > TOLERANCE * known.get(core, ours):
                worse.append(f"{shape} {work}, {tokens} tokens, {core}: {ours:.0f} cycles a token, from {known[core]}")
            cell = f"{ours:.0f}" if work == ATTENTION else f"{multiply_adds(shape) / ours:.1f}"
            cells.setdefault(tokens, {})[core] = cell + (f" ({multiply_adds(shape) / theirs:.1f})" if theirs else "")
        for tokens, row in cells.items():
            print(f"{f'{shape} {work}, {tokens} tokens':28}" + "".join(f"{row[core]:>16}" for core in args.cores))
        sys.stdout.flush()
    if args.update:
        rows = (f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(baseline.items()))
        BASELINE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    for line in worse:
        print("Worse than the baseline:", line)
    return int(bool(worse))


if __name__ == "__main__":
    sys.exit(main())
