#!/usr/bin/env python3
"""Milliseconds for one pass of any number of tokens through a model, on untuned kernels.

    steps.py model.gguf --on native native:avx2 --tokens 1 2 4 8
    steps.py 3B:Q4_0:6 --on adreno mali generic --tokens 16 32 128 512 2048 --profile

A model is a file, or a shape, a type and a number of layers with random weights. Paths are those of
tests/support/backends.py. Up to 16 tokens are a decode step with logits for each, and more are a prompt.
--cached then times the arithmetic alone: the weights are dropped, so that the CPU reads one page of zeros for them all.
"""

import argparse
import mmap
import statistics
import sys
import time
from pathlib import Path

from mobile_llm import models
from mobile_llm.apps.bench.kernels import Recorder
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.models.shapes import RandomFile
from mobile_llm.weights.gguf_file import GGUFFile

sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.backends import open_path
from support.one_sequence import OneSequence


def open_model(name: str) -> GGUFFile:
    if Path(name).exists():
        return GGUFFile(name)
    shape, type, layers = name.split(":")
    return RandomFile(shape, type, layers=int(layers), vocabulary=512)


def milliseconds(backend: OneSequence, count: int) -> float:
    backend.rewind(0)
    start = time.perf_counter()
    for done in range(0, count, backend.chunk):
        tokens = [300 + i % 200 for i in range(done, min(done + backend.chunk, count))]
        backend.submit(tokens, count if count <= FEW_TOKENS else int(done + len(tokens) == count))
    backend.wait()
    return 1e3 * (time.perf_counter() - start)


def show(label: str, backend: OneSequence, counts: list[int], rounds: int) -> None:
    times = [[milliseconds(backend, count) for count in counts] for _ in range(1 + rounds)][1:]
    cells = (f"{count}: {statistics.median(own):.2f}" for count, *own in zip(counts, *times, strict=True))
    print(label, *cells, sep="   ", flush=True)


def drop_weights(backend: OneSequence) -> None:
    weights = next(buffer for buffer in backend.program.buffers if buffer.role == "weights")
    backend.runner.host_memory(weights).base.base.obj.madvise(mmap.MADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--on", nargs="+", default=["native"], metavar="PATH")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--profile", action="store_true", help="also show the slowest kernels")
    parser.add_argument("--cached", action="store_true")
    args = parser.parse_args()
    for path in args.on:
        backend = open_path(models.load(open_model(args.model)).graph, path, max(256, *args.tokens), chunk=1 << 20)
        show(backend.config.label, backend, args.tokens, args.rounds)
        for count in args.tokens if args.profile else ():
            with Recorder(backend.executable) as recorder:
                milliseconds(backend, count)
            kernels = recorder.replay(1)["kernels"][:6]
            print(f"  {count}:", *(f"{each['name']} {1e3 * each['seconds']:.2f}" for each in kernels), sep="  ")
        if args.cached:
            drop_weights(backend)
            show("  cached", backend, args.tokens, args.rounds)
        backend.close()


if __name__ == "__main__":
    main()
