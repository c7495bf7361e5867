#!/usr/bin/env python3
"""Decode of a mixture whose experts stream from storage.

    streaming.py model.gguf --memory 350 --cap 450 --compare $MOBILE_LLM_PEER/python

Each engine runs in a process of its own, with the file out of the page cache. --cap puts that process in a new memory
cgroup (version 1, as root), which counts the page cache too. --compare names a Python that has llama_cpp.
"""

import argparse
import contextlib
import json
import mmap
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mobile_llm.runtime.expert_reads import read_buffer

PROMPT = "Write a story about a miller in a dry summer."
PROBE_SECONDS = 0.7
OURS = """
import dataclasses, json, sys
from mobile_llm import LLM
from mobile_llm.runtime.expert_cache import Traffic
model, prompt, tokens, memory = sys.argv[1:]
with LLM(model, device="cpu", memory=float(memory) or None, speculate=False, power="fast") as llm:
    messages, options = [{"role": "user", "content": prompt}], {"seed": 1, "ignore_eos": True}
    llm.chat(messages, max_tokens=16, **options | {"seed": 2}).read()  # fills the cache
    if llm.executable.experts:
        llm.executable.experts.traffic = Traffic()
    reply = llm.chat(messages, max_tokens=int(tokens), **options)
    result = {"text": reply.read(), "seconds": reply.prefill_seconds + reply.decode_seconds}
    result |= dataclasses.asdict(llm.executable.experts.traffic) if llm.executable.experts else {}
"""
LLAMA_CPP = """
import json, os, sys, time, llama_cpp
model, prompt, tokens, repack = sys.argv[1:]
defaults = llama_cpp.llama_cpp.llama_model_default_params
def without_repacking():
    params = defaults()
    params.use_extra_bufts = repack == "repacking"
    return params
llama_cpp.llama_cpp.llama_model_default_params = without_repacking
threads = len(os.sched_getaffinity(0))
llm = llama_cpp.Llama(model, n_ctx=256, n_batch=32, n_threads=threads, n_threads_batch=threads, verbose=False, seed=1)
made = llm.generate(llm.tokenize(prompt.encode()), temp=0.8)
next(made)
began = time.perf_counter()
for _ in range(int(tokens)):
    next(made)
result = {"seconds": time.perf_counter() - began}
"""
REPORT = """
status = open("/proc/self/status").read()
print(json.dumps(result | {"peak": int(status.split("VmHWM:")[1].split()[0]) * 1024}))
"""


@contextlib.contextmanager
def capped(megabytes: int | None) -> Iterator[list[str]]:
    """The beginning of a command that runs under the cap. The cgroup lies within this process's own."""
    if not megabytes:
        yield []
        return
    own = re.findall(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())[0]
    folder = Path("/sys/fs/cgroup/memory", own, f"streaming-{os.getpid()}")
    folder.mkdir()
    try:
        (folder / "memory.limit_in_bytes").write_text(str(megabytes * 10**6))
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(folder)]
    finally:
        folder.rmdir()


def run(python: str, script: str, args: argparse.Namespace, setting: object, cap: int | None) -> dict | None:
    """None if it was killed."""
    with args.model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with capped(cap) as within:
        command = [*within, python, "-c", script + REPORT, args.model, PROMPT, str(args.tokens), str(setting)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode < 0:
        return None
    done.check_returncode()
    return json.loads(done.stdout)


def storage_speed(path: Path, threads: int, *, huge: bool) -> float:
    """Bytes a second, by direct reads of 1 MiB from random places, into ordinary pages or a huge one."""

    def read(seed: int) -> int:
        scratch, rng, done = read_buffer()[: 1 << 20] if huge else mmap.mmap(-1, 1 << 20), random.Random(seed), 0
        while time.perf_counter() < began + PROBE_SECONDS:
            done += os.preadv(handle, [scratch], rng.randrange(path.stat().st_size >> 20) << 20)
        return done

    handle, began = os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(read, range(threads)))
    os.close(handle)
    return total / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--memory", type=float, required=True, help="MB for the weights")
    parser.add_argument("--cap", type=int, help="MB for the whole process")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--resident", action="store_true", help="compare the text with that of a run with no limit")
    parser.add_argument("--compare", metavar="PYTHON")
    args = parser.parse_args()

    if not (ours := run(sys.executable, OURS, args, args.memory, args.cap)):
        sys.exit("It was killed.")
    speed, served = args.tokens / ours["seconds"], ours["bytes_read"] / ours["read_seconds"]
    print(f"Decode {speed:.1f} tokens/s, with a peak of {ours['peak'] / 1e6:.0f} MB")
    hits = ours["hits"] / (ours["hits"] + ours["misses"])
    print(f"{hits:.0%} hits; {ours['bytes_read'] / args.tokens / 1e6:.0f} MB a token")
    print(f"Misses served at {served / 1e9:.2f} GB/s")
    for huge, pages in enumerate(("ordinary", "huge")):
        storage = max(storage_speed(args.model, threads, huge=bool(huge)) for threads in (2, 4, 8))
        print(f"  {served / storage:.0%} of the storage's {storage / 1e9:.2f} GB/s into {pages} pages")
    if args.resident and (whole := run(sys.executable, OURS, args, 0, None)):
        print(f"Resident: {args.tokens / whole['seconds']:.1f} tokens/s; same text: {whole['text'] == ours['text']}")
    for setting in ("repacking", "mapped") if args.compare else ():
        theirs = run(args.compare, LLAMA_CPP, args, setting, args.cap)
        figures = (
            theirs
            and f"{args.tokens / theirs['seconds']:.1f} tokens/s; ours is {theirs['seconds'] / ours['seconds']:.1f}x"
        )
        print(f"llama.cpp, {setting}: {figures or 'killed'}")


if __name__ == "__main__":
    main()
