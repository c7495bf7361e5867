"""Seconds from starting a command to its first output, with warm caches.

python tools/benchmarks/startup.py smollm2-360m [FLAGS...]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from mobile_llm.weights import store

RUNS = 5


def first_output(arguments: list[str], typed: bytes) -> float:
    start = time.perf_counter()
    line = [sys.executable, "-m", "mobile_llm", *arguments]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(typed)
        process.stdin.close()
        printed = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        if process.wait() or not printed:
            sys.exit(process.stderr.read().decode())
    return seconds


def main(model: str, *flags: str) -> None:
    common = [str(store.resolve(model)), "-n", "2", *flags]
    cases = {
        "--help": (["--help"], b""),
        "run": (["run", *common, "Why is the sky blue?"], b""),
        "chat": (["chat", *common], b"Why is the sky blue?\n"),
    }
    with tempfile.TemporaryDirectory() as chats:
        os.environ["XDG_DATA_HOME"] = chats
        for name, case in cases.items():
            times = [first_output(*case) for _ in range(RUNS + 1)][1:]
            print(f"{name:7} median {statistics.median(times):.3f} s, worst {max(times):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
