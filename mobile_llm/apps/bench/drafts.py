"""What a draft model gains. Its guesses depend on the text, so these are real replies, not random tokens."""

import statistics
from collections.abc import Callable
from typing import Any

from mobile_llm.engine.llm import LLM
from mobile_llm.engine.reply import Reply
from mobile_llm.errors import MobileLLMError

TASKS = {
    "prose": "Explain how bread rises, and what can go wrong when baking it.",
    "code": "Write a Python class for a bank account, with deposits, withdrawals and a history.",
}


def measure(
    llm: LLM, tokens: int, rounds: int, progress: Callable[[str, int, int | None], None]
) -> dict[str, Any] | None:
    """None for a model without a draft model, or one that cannot chat within its context."""
    drafter = llm.scheduler.speculator.model
    if drafter is None:
        return None
    try:
        if max(len(llm.prompt_tokens(_chat(prompt))) for prompt in TASKS.values()) + 2 > llm.context:
            raise MobileLLMError("The --context is too short for their prompts.")
    except MobileLLMError as error:
        llm.notify(f"Drafts were not measured. {error}")
        return None
    tasks = {}
    for task, prompt in TASKS.items():
        progress(f"Drafts on {task}", 0, None)
        pairs = [
            [_reply(llm, prompt, tokens, seed, speculate) for speculate in (False, True)] for seed in range(rounds)
        ]
        drafted = sum(reply.drafts.drafted for _, reply in pairs)
        tasks[task] = {
            "decode": statistics.median(_rate(reply) for _, reply in pairs),
            "gain": statistics.median(_rate(reply) / _rate(plain) for plain, reply in pairs),
            "acceptance": sum(reply.drafts.accepted for _, reply in pairs) / max(drafted, 1),
        }
    return {"drafter": drafter.name, "tasks": tasks}


def _reply(llm: LLM, prompt: str, tokens: int, seed: int, speculate: bool) -> Reply:
    before, llm.speculate = llm.speculate, speculate
    try:
        reply = llm.chat(_chat(prompt), max_tokens=tokens + 1, ignore_eos=True, seed=seed)
        reply.read()
    finally:
        llm.speculate = before
    return reply


def _chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def _rate(reply: Reply) -> float:
    return max(reply.generated_tokens - 1, 1) / max(reply.decode_seconds, 1e-9)
