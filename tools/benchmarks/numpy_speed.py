#!/usr/bin/env python3
"""How fast a file is planned and run by the NumPy backend, and how much memory that takes."""

import argparse
import resource
import time

from mobile_llm import models
from mobile_llm.device import ram
from mobile_llm.runtime.numpy_backend import NumpyBackend
from mobile_llm.weights.gguf_file import GGUFFile

DECODED = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--available", type=int, metavar="MB", help="act as if only this much memory were available")
    args = parser.parse_args()
    if args.available:
        ram.available_bytes = lambda: args.available * 10**6
    file = GGUFFile(args.path)
    start = time.perf_counter()
    backend = NumpyBackend(models.load(file).graph, 2048)
    print(f"graph {(time.perf_counter() - start) * 1e3:.0f} ms")
    backend.submit([1], 1)  # fills the store of dequantised weights
    for label, submissions in (("prefill", [range(backend.chunk)]), ("decode", [[1]] * DECODED)):
        start = time.perf_counter()
        for tokens in submissions:
            backend.submit(tokens, 1)
        print(f"{label} {sum(map(len, submissions)) / (time.perf_counter() - start):.1f} tokens/s")
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")


if __name__ == "__main__":
    main()
