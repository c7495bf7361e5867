"""The time to the first token of a long chat's next turn: from a saved state, and by reading it all again."""

import argparse
import random
import time

from mobile_llm import LLM
from mobile_llm.engine import saved

STATE = "resume-benchmark"
WORDS = ["river", "stone", "window", "carry", "green", "under", "the", "a", "morning", "slowly", "and", "market"]


def first_token(llm: LLM, messages: list[dict[str, str]]) -> tuple[int, int]:
    """The token, and how many were read for it."""
    reply = llm.chat(messages, max_tokens=1, temperature=0)
    return next(reply).token, reply.prompt_tokens - reply.cached_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-360m")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=2000)
    arguments = parser.parse_args()
    settings = {"device": arguments.device, "context": max(4096, 2 * arguments.tokens), "power": "fast"}
    words, question = random.Random(0), {"role": "user", "content": "Which word came most often?"}

    with LLM(arguments.model, **settings) as llm:
        messages: list[dict[str, str]] = []
        while not messages or len(llm.prompt_tokens(messages)) < arguments.tokens:
            messages += [{"role": r, "content": " ".join(words.choices(WORDS, k=30))} for r in ("user", "assistant")]
        began = time.perf_counter()
        expected, count = first_token(llm, [*messages, question])
        cold = time.perf_counter() - began
        print(f"read again  {cold:7.3f} s  {count} tokens read")

        first_token(llm, [*messages, {"role": "user", "content": "Thanks."}])
        began = time.perf_counter()
        llm.save_state(STATE)
        blocked = time.perf_counter() - began
        saved.wait()
        megabytes = saved.path_of(STATE).stat().st_size / 1e6
        print(f"save        {blocked:7.3f} s  {megabytes:.0f} MB, on disk after {time.perf_counter() - began:.3f} s")

    with LLM(arguments.model, **settings) as llm:
        llm.prompt_tokens([question])  # both ways need the tokenizer and the template
        began = time.perf_counter()
        llm.load_state(STATE)
        token, count = first_token(llm, [*messages, question])
        warm = time.perf_counter() - began
        print(f"resume      {warm:7.3f} s  {count} tokens read, {warm / cold:.1%} of the time")
    saved.remove(STATE)
    if token != expected:
        raise SystemExit("The first tokens differ.")


if __name__ == "__main__":
    main()
