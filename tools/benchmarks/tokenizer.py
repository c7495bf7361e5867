"""How soon a file's tokenizer and template are ready, and how fast they run.

Usage: python tools/benchmarks/tokenizer.py MODEL.gguf [PROSE.txt]
"""

import random
import resource
import string
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from mobile_llm.weights.gguf_file import GGUFFile


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def hard_texts(size: int) -> dict[str, str]:
    rng = random.Random(size)
    return {
        "one word": "".join(rng.choices(string.ascii_lowercase, k=size)),
        "spaces": " " * size,
        "brackets": "<|" * (size // 2),
        "Chinese": "".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(size // 3)),
    }


def main(path: str, prose_path: str | None = None) -> None:
    start = time.perf_counter()
    from mobile_llm.text.chat_template import ChatTemplate
    from mobile_llm.text.stream import ReplyStream
    from mobile_llm.text.tokenizer import Tokenizer

    file = GGUFFile(path)
    tokenizer = Tokenizer(file)
    tokenizer.encode("Hello")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(tokenizer)} tokens ready in {time.perf_counter() - start:.3f} s; the process's peak is {peak:.0f} MiB")

    prose = Path(prose_path).read_text("utf-8-sig") if prose_path else "\n".join(topics.values())
    turns = [{"role": role, "content": prose[:400]} for role in ("user", "assistant")]
    if "tokenizer.chat_template" in file.metadata:
        template = ChatTemplate(file, tokenizer)
        template.encode(turns[:1])
        print(f"with the template, in {time.perf_counter() - start:.3f} s")
        for count in (50, 500):
            print(f"a chat of {2 * count} messages: {timed(template.encode, turns * count)[1] * 1e3:.1f} ms")

    ids, seconds = timed(tokenizer.encode, prose)
    print(f"prose, {len(prose.encode()) // 1000} KB: {len(prose.encode()) / seconds / 1e3:.0f} KB/s")
    small, large = hard_texts(20_000), hard_texts(200_000)
    for name in small:
        rates = [len(texts[name].encode()) / timed(tokenizer.encode, texts[name])[1] / 1e3 for texts in (small, large)]
        print(f"{name}: {rates[0]:.0f} KB/s at 20 KB, {rates[1]:.0f} KB/s at 200 KB")

    print(f"the bytes of every token: {timed(lambda: tokenizer.token_bytes)[1]:.3f} s")
    for count in (2_000, 50_000):
        stream = ReplyStream(tokenizer, ["\0stop"], chat_prompt=[], tools=[{"name": "f"}])
        seconds = timed(list, map(stream.push, ids[:count]))[1]
        print(f"streaming {len(ids[:count])} tokens: {seconds / len(ids[:count]) * 1e6:.1f} us each")


if __name__ == "__main__":
    main(*sys.argv[1:])
