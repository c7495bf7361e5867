"""Does a chat lose turns when it is killed, and does its memory grow over many turns?

python tools/benchmarks/kill_chat.py smollm2-360m --kills 50 --turns 200 [FLAGS...]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading

import psutil

from mobile_llm.apps import chats
from mobile_llm.weights import store


def start(arguments: list[str]) -> subprocess.Popen:
    line = [sys.executable, "-m", "mobile_llm", "chat", "-n", "6", "-c", "512", *arguments]
    return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, bufsize=0)


def turn(process: subprocess.Popen, question: str) -> bool:
    """A turn is finished once its status line is shown."""
    try:
        process.stdin.write(question.encode() + b"\n")
    except BrokenPipeError:
        return False
    return any(b"/512" in line for line in process.stderr)


def kills(arguments: list[str], count: int) -> None:
    chance, finished = random.Random(1), ["Hello."]
    with start(arguments) as process:
        assert turn(process, finished[0])
        process.stdin.close()
        process.wait()
    for life in range(count):
        with start([*arguments, "--resume"]) as process:
            threading.Timer(chance.uniform(0.1, 2), process.kill).start()
            while turn(process, question := f"What is {life} plus {len(finished)}?"):
                finished.append(question)
            assert process.wait() == -9, "the chat ended by itself"
        [summary] = chats.recent()
        kept = {message["content"] for message in chats.load(summary.id).messages}
        assert kept >= set(finished), f"lost: {set(finished) - kept}"
    print(f"{count} kills, {len(finished)} finished turns, none lost")


def memory(arguments: list[str], count: int) -> None:
    with start(arguments) as process:
        for number in range(1, count + 1):
            assert turn(process, f"What is {number} times {number + 7}?")
            if number % max(count // 8, 1) == 0:
                print(f"turn {number}: {psutil.Process(process.pid).memory_info().rss / 1e6:.1f} MB")
        process.stdin.close()
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--turns", type=int, default=200)
    given, flags = parser.parse_known_args()
    arguments = [str(store.resolve(given.model)), *flags]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_DATA_HOME"] = folder
        if given.kills:
            kills(arguments, given.kills)
        if given.turns:
            memory(arguments, given.turns)


if __name__ == "__main__":
    main()
