#!/usr/bin/env python3
"""What loading a model costs.

memory.py peak model.gguf --device gpu     the peak beyond weights and KV cache; run it twice, to cache programs
memory.py loading                          MB/s of reading a file and repacking it, for each tensor type
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from mobile_llm import LLM, models
from mobile_llm.compiler import compile_graph
from mobile_llm.kernels import cpu
from mobile_llm.models.shapes import TYPES, RandomFile
from mobile_llm.runtime.runner import fill
from mobile_llm.weights.gguf_file import GGUFFile


def peak(model: Path, device: str, tokens: int) -> None:
    with LLM(model, device=device) as llm:
        llm.generate(list(range(300, 300 + tokens)), max_tokens=8, ignore_eos=True).read()
        used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        session = llm.scheduler.session
        cache, info = session.cache.nbytes([entry.state for entry in session.prompts.entries]), llm.info
    with GGUFFile(model) as file:
        weights = sum(tensor.nbytes for tensor in file.tensors.values())
    print(
        f"{model.name} on {info.backend}, {info.kernels}: peak {used / 1e6:.0f} MB = weights {weights / 1e6:.0f} "
        f"+ KV cache in use {cache / 1e6:.0f} + {(used - weights - cache) / 1e6:.0f}"
    )


def loading(types: list[str]) -> None:
    """From the page cache into fresh memory, on one core; the best of three."""
    for type in types:
        with tempfile.TemporaryDirectory() as folder:
            RandomFile("1B", type, layers=1, vocabulary=1024).write(Path(folder, "model.gguf"))
            with GGUFFile(Path(folder, "model.gguf")) as file:
                program = compile_graph(models.load(file).graph, cpu.CONFIGS[-1], 64, "f16", 1 << 30)
                weights, seconds = [buffer for buffer in program.buffers if buffer.role == "weights"], []
                for _ in range(3):
                    start = time.perf_counter()
                    for buffer in weights:
                        fill(np.empty(buffer.nbytes, np.uint8), buffer)
                    seconds.append(time.perf_counter() - start)
                print(f"{type} {sum(tensor.nbytes for tensor in file.tensors.values()) / min(seconds) / 1e6:.0f} MB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    first, second = commands.add_parser("peak"), commands.add_parser("loading")
    first.add_argument("model", type=Path)
    first.add_argument("--device", default="cpu")
    first.add_argument("--tokens", type=int, default=512, help="of the prompt")
    second.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    args = parser.parse_args()
    if args.command == "peak":
        peak(args.model, args.device, args.tokens)
    else:
        loading(args.types)


if __name__ == "__main__":
    main()
