"""Seconds from starting a command to its first output, with warm caches.

python tools/benchmarks/startup.py smollm2-360m [FLAGS...]
"""

import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from mobile_llm.weights import store

RUNS = 5
SCREEN = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}  # nobody answers a query of the cursor's place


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


def first_output_on_terminal(arguments: list[str], typed: bytes) -> float:
    """The line is sent as soon as the prompt shows, and the reply is taken to begin with its status line."""
    start, (screen, terminal) = time.perf_counter(), pty.openpty()
    line = [sys.executable, "-m", "mobile_llm", *arguments]
    with subprocess.Popen(line, stdin=terminal, stdout=terminal, stderr=terminal, env=os.environ | SCREEN) as process:
        os.close(terminal)
        for awaited, keys in ((b">", typed), (b"tok/s", b"")):
            shown = b""
            while awaited not in shown:
                shown += os.read(screen, 4096)
            os.write(screen, keys)
        seconds = time.perf_counter() - start
        process.terminate()
    os.close(screen)
    return seconds


def main(model: str, *flags: str) -> None:
    common = [str(store.resolve(model)), "-n", "2", *flags]
    cases = {
        "--help": partial(first_output, ["--help"], b""),
        "run": partial(first_output, ["run", *common, "Why is the sky blue?"], b""),
        "chat, piped": partial(first_output, ["chat", *common], b"Why is the sky blue?\n"),
        "chat": partial(first_output_on_terminal, ["chat", *common], b"Why is the sky blue?\r"),
    }
    with tempfile.TemporaryDirectory() as chats:
        os.environ["XDG_DATA_HOME"] = chats
        for name, case in cases.items():
            times = [case() for _ in range(RUNS + 1)][1:]
            print(f"{name:12} median {statistics.median(times):.3f} s, worst {max(times):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
