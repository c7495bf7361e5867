#!/usr/bin/env python3
"""Mean KL divergence of the next token's distribution from float32 arithmetic on the same dequantised weights.

    accuracy.py model.gguf --on native llama.cpp
    as_phone.py mali-g715 -- python accuracy.py model.gguf --on gpu --decode 16

A path is native, gpu or a kernel family, as in tests/support/backends.py; or "chosen", for what LLM(device="gpu")
takes after its checks and tuning; or llama.cpp, from the folder in MOBILE_LLM_PEER.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mobile_llm import LLM, Tokenizer, models, storage
from mobile_llm.weights.gguf_file import GGUFFile

sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.backends import decoded_logits, open_path
from support.one_sequence import OneSequence
from support.tiny_models import prompt_logits, reference_logits, relative_error

PROSE = Path(__file__).with_name("prose.txt")
LLAMA_CPP = """
import sys, llama_cpp, numpy
model, out, kv, *tokens = sys.argv[1:]
kind = getattr(llama_cpp, "GGML_TYPE_" + kv.upper())
llm = llama_cpp.Llama(model, n_ctx=len(tokens) + 1, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False,
                      type_k=kind, type_v=kind, flash_attn=kv != "f16")
llm.eval([int(token) for token in tokens])
numpy.save(out, llm.scores[: len(tokens)])
"""


def mean_kl(expected: np.ndarray, actual: np.ndarray) -> float:
    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    pairs = ((log_softmax(p), log_softmax(q)) for p, q in zip(expected, actual, strict=True))
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


def float32_logits(file: GGUFFile, tokens: list[int]) -> np.ndarray:
    """They are slow to compute, so they are kept in the cache folder."""
    path = (
        storage.cache_dir() / "references" / f"{hashlib.sha256(f'{file.identity} {tokens}'.encode()).hexdigest()}.npy"
    )
    if not path.exists():
        with storage.replacing(path, durable=False) as out:
            np.save(out, reference_logits(file.path, tokens))
    return np.load(path)


def llama_cpp_logits(model: Path, tokens: list[int], kv: str = "f16") -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        python, out = Path(os.environ["MOBILE_LLM_PEER"], "python"), Path(folder, "logits.npy")
        subprocess.run([python, "-c", LLAMA_CPP, model, out, kv, *map(str, tokens)], check=True)
        return np.load(out)


def measure(file: GGUFFile, path: str, tokens: list[int], expected: np.ndarray, kv: str, decode: int) -> str:
    if path == "llama.cpp":
        return f"KL {mean_kl(expected, llama_cpp_logits(file.path, tokens, kv)):.2e}"
    if path == "chosen":
        llm = LLM(file.path, device="gpu", context=len(tokens), kv=kv)
        backend = OneSequence(llm.executable)
    else:
        backend = open_path(models.load(file).graph, path, len(tokens), kv)
    logits = prompt_logits(backend, tokens)
    line = f"KL {mean_kl(expected, logits):.2e}, relative error {relative_error(logits, expected):.1e}"
    if decode:
        backend.rewind(max(backend.earliest, len(tokens) - decode, 0))
        last = slice(backend.position, None)
        decoded = decoded_logits(backend, tokens[last])
        line += f"; the last {len(decoded)} decoded: KL {mean_kl(expected[last], decoded):.2e}"
        line += f", from prefill's {mean_kl(logits[last], decoded):.2e}"
    backend.close()
    return f"{backend.config.label}: {line}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--on", nargs="+", default=["native"], metavar="PATH")
    parser.add_argument("--kv", default="f16", choices=["f16", "q8_0", "q4_0"])
    parser.add_argument("--text", type=Path, default=PROSE)
    parser.add_argument("--tokens", type=int, default=320, help="the most that are taken from the text")
    parser.add_argument("--decode", type=int, default=0, metavar="N", help="also feed the last N tokens one by one")
    args = parser.parse_args()
    for model in args.models:
        with GGUFFile(model) as file:
            tokens = Tokenizer(file).encode_prompt(args.text.read_text(encoding="utf-8-sig"))[: args.tokens]
            expected = float32_logits(file, tokens)
            for path in args.on:
                result = measure(file, path, tokens, expected, args.kv, args.decode)
                print(f"{model.name}, {len(tokens)} tokens, kv {args.kv}, {path} {result}", flush=True)


if __name__ == "__main__":
    main()
