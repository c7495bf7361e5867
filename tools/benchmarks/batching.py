"""Tokens a second of 16 replies at once, through `run --batch` and the server, against one reply and llama.cpp.

Every figure for 16 is generated tokens over the time from the first prompt to the last token, so it includes reading
the prompts. The batch's leaves out only the command's start, which is timed on a batch of one token. Speculation is
off: past its end of turn a model repeats itself, which would flatter it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from server import KEY, server

from mobile_llm import LLM

REPLIES = 16
PREFILL_TOKENS = 256
TOPICS = ["bees", "tides", "glass", "chess", "salt", "maps", "rain", "clocks"]
TOPICS += ["bread", "owls", "silk", "bridges", "tea", "comets", "paper", "whales"]


def questions(round: int) -> list[list[dict[str, str]]]:
    """They differ from their first word on, and between rounds, so that a cache can hold only the template's part."""
    return [
        [{"role": "user", "content": f"{round}{n}. Write a long essay on {topic}."}] for n, topic in enumerate(TOPICS)
    ]


def alone(model: str, device: str, tokens: int) -> tuple[dict[str, float], int]:
    """One reply's speeds, and the length of its prompt."""
    with LLM(model, device=device, speculate=False, power="fast") as llm:
        reply = llm.chat(questions(0)[0], max_tokens=tokens, ignore_eos=True)
        reply.read()
        long = llm.generate(range(100, 100 + PREFILL_TOKENS), max_tokens=1)
        long.read()
    speeds = {"one reply": (tokens - 1) / reply.decode_seconds, "prefill": PREFILL_TOKENS / long.prefill_seconds}
    return speeds, reply.prompt_tokens


def through_batch(model: str, device: str, tokens: int, round: int) -> float:
    def seconds(chats: list[list[dict[str, str]]], each: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            prompts, replies = Path(folder, "prompts.jsonl"), Path(folder, "replies.jsonl")
            prompts.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
            flags = [f"--batch={prompts}", f"--output={replies}", f"--max-tokens={each}", f"--device={device}"]
            flags += ["--ignore-eos", "--no-speculate", "--power=fast"]
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "mobile_llm", "run", model, *flags], check=True, capture_output=True)
            elapsed = time.perf_counter() - began
            rows = [json.loads(line) for line in replies.read_bytes().splitlines()]
        assert [row["generated_tokens"] for row in rows] == [each] * len(chats)
        return elapsed - (rows[0]["prefill_seconds"] if each == 1 else 0)

    start = seconds(questions(round)[:1], 1)
    return REPLIES * tokens / (seconds(questions(round), tokens) - start)


def through_server(model: str, device: str, tokens: int, round: int) -> float:
    def generated(messages: list[dict[str, str]], limit: int = tokens) -> int:
        body = {"messages": messages, "max_tokens": limit, "ignore_eos": True}
        headers = {"Authorization": f"Bearer {KEY}"}
        response = requests.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=600)
        return int(response.json()["usage"]["completion_tokens"])

    with server(model, device) as (url, _), ThreadPoolExecutor(REPLIES) as pool:
        generated([{"role": "user", "content": "Hi"}], 1)
        began = time.perf_counter()
        return sum(pool.map(generated, questions(round))) / (time.perf_counter() - began)


def llama_cpp(program: str, model: str, prompt: int, tokens: int) -> dict[str, float]:
    sizes = ["-npp", prompt, "-ntg", tokens, "-npl", f"1,{REPLIES}", "-c", REPLIES * 2 * (prompt + tokens)]
    threads = len(os.sched_getaffinity(0))
    line = [program, "-m", model, *sizes, "-t", threads, "--output-format", "jsonl"]
    output = subprocess.run(list(map(str, line)), check=True, capture_output=True, text=True).stdout
    one, many = (json.loads(row) for row in output.splitlines() if row.startswith("{"))
    return {
        "llama.cpp, one reply": one["speed_tg"],
        "llama.cpp, 16": REPLIES * tokens / many["t"],
        "llama.cpp, 16, decode alone": many["speed_tg"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .gguf file")
    parser.add_argument("--compare", metavar="PATH", help="llama-batched-bench")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = defaultdict[str, list[float]](list)
    for round in range(args.rounds):
        speeds, prompt = alone(args.model, args.device, args.tokens)
        speeds["run --batch"] = through_batch(args.model, args.device, args.tokens, round)
        speeds["server"] = through_server(args.model, args.device, args.tokens, round)
        speeds |= llama_cpp(args.compare, args.model, prompt, args.tokens) if args.compare else {}
        for name, speed in speeds.items():
            rounds[name].append(speed)
    medians = {name: statistics.median(speeds) for name, speeds in rounds.items()}
    print(f"{REPLIES} prompts of {prompt} tokens, {args.tokens} tokens each; median of {args.rounds}")
    for name, speeds in rounds.items():
        print(f"{name:28}{medians[name]:8.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f})")
    for name in ("run --batch", "server"):
        ratios = (
            f"{medians[name] / medians[base]:.2f}x {base}"
            for base in ("one reply", "prefill", "llama.cpp, 16")
            if base in medians
        )
        print(f"{name}: {'; '.join(ratios)}")


if __name__ == "__main__":
    main()
