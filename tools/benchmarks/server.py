"""What the server and a schema cost in decode speed, and how the server bears a crowd and idleness."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import requests

from mobile_llm import LLM
from mobile_llm.models.shapes import RandomFile
from mobile_llm.weights.gguf_file import GGUFFile

KEY = "benchmark"
TOKENS = 96
CLIENTS = 20
PERSON = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
PERSON |= {"mood": {"enum": ["glad", "sad"]}}
CONTACT = {name: {"type": "string", "format": name} for name in ("date", "email", "uri", "uuid")}
SCHEMAS = {
    "records": {"type": "array", "minItems": 50, "items": {"properties": PERSON, "required": list(PERSON)}},
    "long text": {"properties": {"story": {"type": "string", "minLength": 3000}}, "required": ["story"]},
    "numbers": {"type": "array", "minItems": 200, "items": {"type": "number", "minimum": -1, "maximum": 1000}},
    "free keys": {"type": "array", "minItems": 50, "items": {"type": "object"}},
    "formats": {"type": "array", "minItems": 50, "items": {"properties": CONTACT, "required": list(CONTACT)}},
    "patterns": {"type": "array", "minItems": 50, "items": {"pattern": "^[A-Z][a-z]{1,12} [A-Z][a-z]{1,12}$"}},
    "multiples": {"type": "array", "minItems": 200, "items": {"type": "number", "multipleOf": 0.01, "maximum": 1000}},
    "distinct": {"type": "array", "minItems": 50, "items": PERSON["name"], "uniqueItems": True},
}


def question(number: int = 0) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Invent {number + 50} people, as JSON."}]


def python_speed(llm: LLM, seed: int, **options: Any) -> float:
    reply = llm.chat(question(), max_tokens=TOKENS, seed=seed, **options)
    reply.read()
    return (reply.generated_tokens - 1) / reply.decode_seconds


@contextlib.contextmanager
def server(model: str, device: str) -> Iterator[tuple[str, psutil.Process]]:
    flags = ["--port=0", f"--api-key={KEY}", f"--device={device}", "--no-speculate", "--power=fast"]
    with subprocess.Popen(
        [sys.executable, "-m", "mobile_llm", "serve", model, *flags], stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout
            yield child.stdout.readline().decode().split()[1].partition("/#")[0], psutil.Process(child.pid)
        finally:
            child.terminate()


def post(url: str, number: int = 0, **body: Any) -> requests.Response:
    body |= {"messages": question(number), "ignore_eos": True}
    headers = {"Authorization": f"Bearer {KEY}"}
    return requests.post(f"{url}/v1/chat/completions", json=body, headers=headers, stream=True, timeout=300)


def streamed_speed(url: str, seed: int) -> float:
    """As the client sees it, from the first token's arrival to the last one's."""
    with post(url, max_tokens=TOKENS, seed=seed, stream=True) as response:
        arrivals = [time.perf_counter() for data in response.iter_content(None) if b'"content"' in data]
    return (TOKENS - 1) / (arrivals[-1] - arrivals[0])


def compare(name: str, pairs: list[tuple[float, float]]) -> None:
    plain, other = map(statistics.median, zip(*pairs, strict=True))
    ratios = [100 * second / first for first, second in pairs]
    print(f"{name}: {other:.1f} against {plain:.1f} tokens/s, {statistics.median(ratios):.1f}%", end=" ")
    print(f"(first {ratios[0]:.0f}%, from {min(ratios):.0f}% to {max(ratios):.0f}%)")


def speed(model: str, device: str, rounds: int) -> None:
    with LLM(model, device=device, speculate=False, power="fast") as llm, server(model, device) as (url, _):
        compare("server", [(python_speed(llm, n, ignore_eos=True), streamed_speed(url, n)) for n in range(rounds)])


def schemas(model: str, device: str, rounds: int) -> None:
    with LLM(model, device=device, speculate=False, power="fast") as llm:
        python_speed(llm, 0, ignore_eos=True)
        for name, schema in SCHEMAS.items():
            pairs = [
                (python_speed(llm, n, ignore_eos=True), python_speed(llm, n, schema=schema)) for n in range(rounds)
            ]
            compare(name, pairs)


def crowd(model: str, device: str, rounds: int) -> None:
    def text_of(number: int, slow: bool = False) -> str | None:
        with post(url, number, max_tokens=6, seed=number, temperature=2, stream=True) as response:
            if response.status_code == 429:
                return None
            time.sleep(0.3 * slow)
            *events, done = (line.removeprefix(b"data: ") for line in response.iter_lines() if line)
        assert done == b"[DONE]"
        return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)

    def client(number: int) -> str:
        if number % 5 == 0:
            post(url, number, stream=True).close()
            return "hung up"
        text = text_of(number, slow=number % 5 == 1)
        return "429" if text is None else "own reply" if text == alone[number] else "DIFFERENT"

    with server(model, device) as (url, process), ThreadPoolExecutor(CLIENTS) as pool:
        alone = [text_of(number) for number in range(CLIENTS)]
        outcomes, megabytes = Counter[str](), []
        for _ in range(rounds):
            outcomes.update(pool.map(client, range(CLIENTS)))
            megabytes.append(round(process.memory_info().rss / 1e6, 1))
        print(f"{CLIENTS} clients, {rounds} times: {dict(outcomes)}\nMB after each: {megabytes}")
        time.sleep(1)
        process.cpu_percent()
        print(f"idle: {process.cpu_percent(10):.1f}% of a core")


def with_random_weights(vocabulary: str, path: Path) -> str:
    """Eight layers of SmolLM2-360M's width: so little work that every other cost shows."""
    with GGUFFile(vocabulary) as source:
        keys = [key for key in source.metadata if key.startswith("tokenizer.")]
        model = RandomFile("360M", vocabulary=len(source.metadata["tokenizer.ggml.tokens"]))
        model.metadata = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer.ggml")}
        model.metadata |= {key: source.metadata[key] for key in keys}
    model.write(path)
    return str(path)


def main() -> None:
    measures = {measure.__name__: measure for measure in (speed, schemas, crowd)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("--random", action="store_true", help="take only the file's vocabulary, with random weights")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = with_random_weights(args.model, Path(folder) / "random.gguf") if args.random else args.model
        measures[args.measure](model, args.device, args.rounds)


if __name__ == "__main__":
    main()
