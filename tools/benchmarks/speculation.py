"""Decode speed with speculation on and off, on replies that copy their input and on free prose."""

import argparse
import statistics

from mobile_llm import LLM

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
    "spelling": f"Fix the spelling mistakes in this text, and write out the whole corrected text.\n\n{PARAGRAPH}",
    "typos": f"Fix the spelling. Reply with the corrected text only.\n\n{MISSPELT}",
    "code": f"Rename the variable result to totals in this code. Reply with the code only.\n\n```python\n{CODE}```",
    "story": "Write a story about a fox who learns to sail.",
    "essay": "Explain why the seasons change, and how that differs near the equator.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-360m")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()
    options = {"max_tokens": arguments.tokens, "temperature": arguments.temperature, "seed": 1}

    with LLM(arguments.model, device=arguments.device, power="fast") as llm:
        print(f"{llm.name} on {llm.info.backend}\n{'task':10}{'tokens':>7}{'off':>8}{'on':>8}{'gain':>8}  (tokens/s)")
        for task in arguments.tasks:
            rates: dict[bool, list[float]] = {False: [], True: []}
            texts = set()
            for turn in range(2 * arguments.rounds):
                llm.speculate = turn % 4 in (1, 2)  # off, on, on, off: a drift in speed falls on both
                reply = llm.chat([{"role": "user", "content": TASKS[task]}], **options)
                texts.add(reply.read())
                rates[llm.speculate].append((reply.generated_tokens - 1) / reply.decode_seconds)
            off, on = (statistics.median(rates[each]) for each in (False, True))
            print(f"{task:10}{reply.generated_tokens:7}{off:8.1f}{on:8.1f}{on / off:7.2f}x")
            if len(texts) > 1:
                raise SystemExit(f"The replies to {task} differ.")


if __name__ == "__main__":
    main()
