"""Each architecture and tensor type against llama.cpp on the CPU, with random weights at a real model's width.

    python tools/benchmarks/architectures.py LLAMA_BENCH [ARCHITECTURE or TYPE...]

An architecture is its test fixture, widened to 2048, in Q4_0. A type is two layers of Llama 3.2 1B.
Neither side samples. They take turns, and the ratios are of the medians.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from gguf import GGMLQuantizationType as Type

from mobile_llm import models
from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.models.shapes import TYPES, RandomFile
from mobile_llm.models.source import Tensors
from mobile_llm.selection.targets import cpu_targets
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.quants import random_rows
from mobile_llm.weights.tensor import Tensor

PROMPT, TOKENS, ROUNDS = 128, 32, 3
FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
DENSE = [name for name in models.ARCHITECTURES if not name.endswith("moe")]  # `bench --compare` takes real mixtures
GROWTH = {  # by the start of a key
    16: ("embedding_length", "ssm.inner_size"),
    32: ("feed_forward_length",),
    4: ("attention.head_count", "attention.key_length", "attention.value_length", "rope.dimension", "ssm.state_size"),
}
GROWTH[4] += ("ssm.group_count", "ssm.time_step_rank")


def widened(architecture):
    """The fixture with larger sizes. Its tensors are remade in the shapes that the architecture then asks for."""
    small, file = GGUFFile(FIXTURES / f"{architecture}.gguf"), RandomFile("1B", layers=1, vocabulary=8192)
    file.metadata = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer")}
    file.metadata["general.architecture"], file.tensors = architecture, dict(small.tensors)
    for key, value in small.metadata.items():
        owner, _, name = key.partition(".")
        if owner == architecture and name != "vocab_size":
            factor = next((factor for factor, starts in GROWTH.items() if name.startswith(starts)), None)
            factor = 32 if name == "attention.sliding_window" or name.endswith("context_length") else factor
            file.metadata[key] = value * factor if factor else value
    checked = Tensors.tensor

    def remade(self, name, *shape):
        old = small.tensors[self.prefix + name]
        growth = 32 if name.startswith("ffn") else 16
        sizes = tuple(
            new or (8192 if "token_embd" in name else growth * size) for new, size in zip(shape, old.shape, strict=True)
        )
        if old.type == Type.F16:
            kind, data = Type.Q4_0, random_rows(Type.Q4_0, *sizes, np.random.default_rng(0))
        else:
            kind, data = Type.F32, np.resize(old.floats(), sizes)
        file.tensors[old.name] = Tensor.from_array(old.name, kind, sizes, data)
        return checked(self, name, *shape)

    with mock.patch.object(Tensors, "tensor", remade):
        models.load(file)
    return file


def ours(backend, tokens, together):
    cache = backend.new_cache()
    sequence, began = cache.new_sequence(), time.perf_counter()
    for start in range(0, tokens, together):
        extension = Extension(sequence, range(together), int(together == 1 or start + together == tokens))
        backend.run(Batch([extension], prefill=together > 1), cache).wait()
    return tokens / (time.perf_counter() - began)


def theirs(path, threads):
    sizes = ["-p", str(PROMPT), "-n", str(TOKENS), "-t", str(threads)]
    command = [sys.argv[1], "-m", path, *sizes, "-fa", "1", "-r", "1", "-o", "json"]
    return [test["avg_ts"] for test in json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))]


def main():
    native = cpu_targets()[0]
    for name in sys.argv[2:] or [*DENSE, *TYPES]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            (RandomFile("1B", name, layers=2, vocabulary=8192) if name in TYPES else widened(name)).write(path)
            program = native.compile(models.load(GGUFFile(path)).graph, PROMPT, "f16")
            backend = native.open().load(program)
            rounds = [
                [ours(backend, PROMPT, PROMPT), ours(backend, TOKENS, 1), *theirs(path, backend.runner.threads)]
                for _ in range(ROUNDS)
            ]
            backend.close()
        prefill, decode, their_prefill, their_decode = np.median(rounds, axis=0)
        print(f"{name}: prefill {prefill / their_prefill:.2f}x, decode {decode / their_decode:.2f}x", flush=True)


if __name__ == "__main__":
    main()
