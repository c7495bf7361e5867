"""Time and memory to open a GGUF file, decode its vocabulary and read its weights.

python tools/benchmarks/gguf_reading.py FILE.gguf
"""

import resource
import sys
import time

from mobile_llm.weights.gguf_file import GGUFFile

SLICE_BYTES = 4 << 20


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(path: str) -> None:
    baseline = peak_megabytes()

    def report(what: str, started: float) -> None:
        print(f"{what}: {time.perf_counter() - started:.3f} s, peak memory +{peak_megabytes() - baseline:.0f} MB")

    started = time.perf_counter()
    file = GGUFFile(path)
    report("header", started)

    started, count = time.perf_counter(), 0
    for tensor in file.tensors.values():
        step = max(1, SLICE_BYTES // tensor.row_bytes)
        count += sum(tensor.read(row, row + step).nbytes for row in range(0, tensor.rows, step))
    report(f"{count / 1e6:.0f} MB of weights", started)

    started = time.perf_counter()
    tokens, merges = (file.get(f"tokenizer.ggml.{key}", list, []) for key in ("tokens", "merges"))
    report(f"{len(tokens)} tokens and {len(merges)} merges as lists", started)


if __name__ == "__main__":
    main(sys.argv[1])
