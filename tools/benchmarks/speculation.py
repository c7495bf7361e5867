"""Decode speed with speculation on and off, on replies that copy their input, on prose and on code.

With --llama, the path of llama.cpp's llama-speculative-simple, that runs too, and so does the llama-bench on the PATH.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import time

from mobile_llm import LLM
from mobile_llm.device import cpu
from mobile_llm.storage import cache_dir

TURN = 16  # tokens
PARAGRAPH = (
    "The lighthouse keeper woke before dawn and climbed the narrow stairs to the lamp room. He cleaned the salt from "
    "the windows, checked the oil, and wrote the weather in his log. A fishing boat had passed in the nigth, and he "
    "could still see its lantern far out beyond the rocks. After breakfast he walked down to the harbour to colect "
    "the post, which came only once a week when the sea was calm. There was a letter from his sister, who wanted to "
    "know when he would finaly come home. He read it twice, folded it carefully, and put it in his coat."
)
MISSPELT = (
    "To make the suop, chop two oinons and fry them gently in buter until they become soft. Add the carots and "
    "potatoes, cover evrything with water, and let it simer for twenty minutes. Season with peper and serve "
    "immediatly with fresh bread."
)
CODE = '''def summarise(orders):
    """Total the orders of each customer."""
    result = {}
    for order in orders:
        if order.get("cancelled"):
            continue
        customer = order["customer"].strip().lower()
        amount = order["price"] * order["quantity"]
        if order.get("discount"):
            amount -= amount * order["discount"] / 100
        result[customer] = result.get(customer, 0) + round(amount, 2)
    return sorted(result.items(), key=lambda item: item[1], reverse=True)
'''
TASKS = {
    "copying": [
        f"Fix the spelling mistakes in this text, and write out the whole corrected text.\n\n{PARAGRAPH}",
        f"Rename the variable result to totals in this code. Reply with the code only.\n\n```python\n{CODE}```",
        f"Fix the spelling. Reply with the corrected text only.\n\n{MISSPELT}",
    ],
    "prose": [
        "Why do cats purr? Explain it to a curious child.",
        "Write a short story about an astronaut who misses the rain.",
        "What should I think about before moving to another country?",
    ],
    "code": [
        "Write a Python function that parses a CSV file and returns the average of each numeric column.",
        "Implement binary search in Java, with a main method that tries it.",
        "Write a Python class for a least-recently-used cache.",
    ],
}


def ours(both: list[LLM], prompt: str, options: dict) -> list[float]:
    """Tokens a second without drafts and with them, then the tokens drafted and accepted.

    The two replies take turns, a few tokens at a time, so that a drift in the machine's speed falls on both.
    """
    replies, seconds = [llm.chat([{"role": "user", "content": prompt}], **options) for llm in both], [0.0, 0.0]
    for turn in itertools.count():
        if all(reply.finish_reason for reply in replies):
            break
        for index, (llm, reply) in enumerate(zip(both, replies, strict=True)):
            began = time.perf_counter()
            list(itertools.islice(reply, TURN if turn else 1))
            with llm.scheduler.exclusive():  # waits for the step under way
                seconds[index] += time.perf_counter() - began - (0 if turn else reply.prefill_seconds)
    if replies[0].text != replies[1].text:
        raise SystemExit(f"The replies differ: {prompt}")
    drafts = replies[1].drafts
    return [*((replies[0].generated_tokens - 1) / each for each in seconds), drafts.drafted, drafts.accepted]


def theirs(program: str, llm: LLM, draft: str, prompt: str, options: dict, most: int) -> float:
    """Tokens a second with drafts of up to `most` tokens."""
    text = llm.tokenizer.decode(llm.prompt_tokens([{"role": "user", "content": prompt}]))
    threads = len(cpu.usable_cores())
    if not most:
        plain = [
            "llama-bench",
            "-m",
            llm.path,
            "-p",
            0,
            "-n",
            options["max_tokens"],
            "-r",
            1,
            "-t",
            threads,
            "-o",
            "json",
        ]
        return json.loads(subprocess.check_output(list(map(str, plain)), stderr=subprocess.DEVNULL))[0]["avg_ts"]
    flags = ["-m", llm.path, "-p", text, "-n", options["max_tokens"], "-c", 1024, "-t", threads, "-s", options["seed"]]
    flags += ["--temp", options["temperature"], "--top-k", 40, "--top-p", 1, "--min-p", 0]
    flags += ["-md", draft, "-td", threads, "--spec-type", "draft-simple", "--spec-draft-n-max", most]
    said = subprocess.run([program, *map(str, flags)], capture_output=True, text=True, errors="replace", check=True)
    return float(re.findall(r"decoded .* speed: +([\d.]+)", said.stderr + said.stdout)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-360m")
    parser.add_argument("--draft")
    parser.add_argument("--llama")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--prompts", type=int, default=3, help="of each task")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--avx2", action="store_true", help="keep our kernels from newer instructions")
    arguments = parser.parse_args()
    if arguments.avx2:
        older = frozenset(each for each in cpu.features() if not re.search("512|vnni|bf16", each))
        cpu.features = lambda: older
        os.environ["XDG_CACHE_HOME"] = str(cache_dir() / "avx2")  # or later runs would remember these kernels
    options = {"max_tokens": arguments.tokens, "temperature": arguments.temperature, "seed": 1}

    settings = {"device": arguments.device, "power": "fast"}
    with (
        LLM(arguments.model, speculate=False, **settings) as plain,
        LLM(arguments.model, draft=arguments.draft, **settings) as llm,
    ):
        for each in (plain, llm):
            each.scheduler.session.finish_tuning()
            each.generate("Once upon a time", max_tokens=8, ignore_eos=True).read()
        print(f"{llm.name} on {llm.info.gpu or 'the CPU'}, with {' and '.join(llm.drafters)} (tokens/s)")
        print(f"{'task':9}{'off':>7}{'on':>7}{'gain':>7}{'accepted':>10}  each prompt's gain")
        for task in arguments.tasks:
            prompts = TASKS[task][: arguments.prompts]
            runs = [ours([plain, llm], prompt, options) for prompt in prompts]
            offs, ons, drafted, accepted = zip(*runs, strict=True)
            off, on = statistics.harmonic_mean(offs), statistics.harmonic_mean(ons)
            gains = " ".join(f"{run[1] / run[0]:.2f}" for run in runs)
            print(f"{task:9}{off:7.1f}{on:7.1f}{on / off:6.2f}x{sum(accepted) / max(sum(drafted), 1):10.0%}  {gains}")
            for most in (0, 3) if arguments.llama else ():
                rates = [theirs(arguments.llama, llm, arguments.draft, prompt, options, most) for prompt in prompts]
                rate = statistics.harmonic_mean(rates)
                print(f"  llama.cpp with drafts of {most}: {rate:.1f}, and ours is {on / rate:.2f}x that", flush=True)
        speculator = llm.scheduler.speculator
        print("Steps of 1 to 16 tokens cost", *(f"{cost:.2f}" for cost in speculator.costs.of.values()))
        if speculator.model:
            print(f"A step of the drafter costs {speculator.model.step_cost:.2f}")


if __name__ == "__main__":
    main()
