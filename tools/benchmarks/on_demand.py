"""What an idle server holds, and whether clients that switch between two models get right replies in flat memory."""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests

from mobile_llm import LLM

CLIENTS, TOKENS = 20, 6
NAMES = ["bench/first:Q4_0", "bench/second:Q4_0"]
QUESTIONS = [[{"role": "user", "content": f"Describe {thing}."}] for thing in ("rain", "a cat", "Rome", "tea")]


class Served:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process, self.url = (
            psutil.Process(process.pid),
            [process.stdout.readline() for _ in range(2)][1].split()[1],
        )

    def ask(self, model: str, messages: list[dict[str, str]], **more: object) -> dict:
        body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": TOKENS} | more
        return requests.post(f"{self.url}/chat/completions", json=body, timeout=300).json()

    def loaded(self) -> int:
        return sum(model["loaded"] for model in requests.get(f"{self.url}/models", timeout=300).json()["data"])

    def megabytes(self) -> int:
        return round(sum(each.memory_info().rss for each in (self.process, *self.process.children(True))) / 1e6)


@contextlib.contextmanager
def serving(files: list[Path], *flags: str) -> Iterator[Served]:
    """The files are offered as if llama.cpp had downloaded them."""
    with tempfile.TemporaryDirectory() as folder:
        for name, file in zip(("first", "second"), files, strict=False):
            Path(folder, f"bench_{name}_Q4_0.gguf").symlink_to(file.resolve())
        command = [sys.executable, "-m", "mobile_llm", "serve", "--port=0", "--no-key", "--device=cpu", *flags]
        environment = os.environ | {"LLAMA_CACHE": folder}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                yield Served(process)
            finally:
                process.terminate()


def idle(files: list[Path]) -> None:
    messages = [{"role": "user", "content": "Count on: " + " ".join(map(str, range(60)))}]
    with serving(files, "--idle-minutes=0.03") as served:
        print(f"started: {served.megabytes()} MB")
        for name in 3 * NAMES[: len(files)]:
            began, usage = time.monotonic(), served.ask(name, messages)["usage"]
            seconds, busy = time.monotonic() - began, served.megabytes()
            while served.loaded():
                time.sleep(0.5)
            time.sleep(5)  # for its prompt cache to be saved
            cached = f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} tokens cached"
            print(f"{name}: {seconds:.1f} s, {cached}, {busy} MB loaded, {served.megabytes()} MB idle", flush=True)


def soak(files: list[Path], minutes: float, pause: float) -> None:
    """One request in twenty has its model freed afterwards, so that loading and freeing take part."""
    expected = {}
    for name, file in zip(NAMES, files, strict=True):
        with LLM(file, device="cpu") as llm:
            expected[name] = [llm.chat(each, temperature=0, max_tokens=TOKENS).read() for each in QUESTIONS]
    print(f"the models differ on {sum(map(str.__ne__, *expected.values()))} of {len(QUESTIONS)} questions", flush=True)

    def client(number: int) -> Counter[str]:
        chance, outcomes = random.Random(number), Counter[str]()
        while time.monotonic() + (wait := chance.uniform(0, 2 * pause)) < end:
            time.sleep(wait)
            name, index = NAMES[(number + outcomes.total()) % 2], chance.randrange(len(QUESTIONS))
            reply = served.ask(name, QUESTIONS[index], keep_alive=0 if chance.random() < 0.05 else None)
            if "error" in reply:
                outcomes[reply["error"]["message"]] += 1
            else:
                outcomes[
                    "right" if reply["choices"][0]["message"]["content"] == expected[name][index] else "wrong"
                ] += 1
        return outcomes

    with serving(files) as served, ThreadPoolExecutor(CLIENTS) as pool:
        end = time.monotonic() + 60 * minutes
        outcomes, peak, minute = pool.map(client, range(CLIENTS)), 0, 0
        while minute < minutes:
            time.sleep(1)
            peak = max(peak, served.megabytes())
            if time.monotonic() > end - 60 * (minutes - minute - 1):
                print(f"minute {(minute := minute + 1)}: at most {peak} MB", flush=True)
                peak = 0
        print(dict(sum(outcomes, Counter())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["idle", "soak"])
    parser.add_argument("files", nargs="+", type=Path, help="two GGUF files")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--pause", type=float, default=20, help="mean seconds between a client's requests")
    given = parser.parse_args()
    if given.job == "idle":
        idle(given.files)
    else:
        soak(given.files, given.minutes, given.pause)


if __name__ == "__main__":
    main()
