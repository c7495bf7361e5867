import gc
import tracemalloc

import pytest
from watched_llm import DEVICES, KINDS, assert_as_if_cold, assistant, tiny_opener, user

from mobile_llm.device import ram
from mobile_llm.models import ARCHITECTURES

open_tiny = pytest.fixture(tiny_opener)

PLAIN = {
    "max_tokens": 12,
    "seed": 1,
    "logprobs": 5,
    "logit_bias": dict.fromkeys(b"bcdfg", 100),
}  # it encodes back
SYSTEM = {"role": "system", "content": "You answer in a few letters, whatever you are asked."}
# Like Qwen3.5's: a new reply opens with a thinking block, which old replies lose.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think></think>{% endif %}"
)


def read_for(llm, cold, messages):
    """Takes a turn, checks it against a cold run, and returns the reply and the text that had to be read."""
    prompt, reply = llm.prompt_tokens(messages), llm.chat(messages, **PLAIN)
    llm.submissions.clear()
    assert_as_if_cold(reply, prompt, cold)
    assert sum(llm.submissions) == len(prompt) - reply.cached_tokens + reply.generated_tokens - 1
    return reply, llm.tokenizer.decode(prompt[reply.cached_tokens :])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_turns_retries_and_edits_read_only_what_is_new(open_tiny, architecture, device):
    llm, cold = (open_tiny(architecture, device=device, speculate=False) for _ in range(2))
    opening = "<|im_end|>\n<|im_start|>assistant\n"
    messages = [SYSTEM, user("What comes first?")]
    first, _ = read_for(llm, cold, messages)
    messages += [first.message, user("And what comes next, after that?")]
    second, read = read_for(llm, cold, messages)
    assert read == f"{first.text[-1]}<|im_end|>\n<|im_start|>user\nAnd what comes next, after that?{opening}"

    retried, read = read_for(llm, cold, messages)
    assert opening.endswith(read)
    assert retried.text == second.text
    _, read = read_for(llm, cold, [*messages[:-1], user("Or not?")])
    assert f"{first.text[-1]}<|im_end|>\n<|im_start|>user\nOr not?{opening}".endswith(read)
    _, read = read_for(llm, cold, [SYSTEM, user("New chat.")])
    assert f"\n<|im_start|>user\nNew chat.{opening}".endswith(read)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_template_that_rewrites_old_turns_costs_only_the_last_reply(open_tiny, architecture):
    llm = open_tiny(architecture, file={"template": REWRITING}, speculate=False)
    cold, messages = open_tiny(architecture), [SYSTEM]
    for turn in range(3):
        messages.append(user(f"Question {turn}"))
        reply, read = read_for(llm, cold, messages)
        assert f"Question {turn - 1}" not in read
        messages.append(reply.message)
    assert "Question" not in read_for(llm, cold, messages[:-1])[1]


@pytest.mark.parametrize("architecture", KINDS)
def test_a_change_before_every_checkpoint_reads_all_again(open_tiny, architecture):
    llm, cold = (open_tiny(architecture, speculate=False) for _ in range(2))
    read_for(llm, cold, [SYSTEM, user("One"), assistant("Two"), user("Three")])
    read_for(llm, cold, [{"role": "system", "content": "You do not."}, user("One"), assistant("Two"), user("Three")])


def test_checkpoints_give_way_where_memory_is_short(open_tiny, monkeypatch):
    llm, cold = (open_tiny("qwen35", speculate=False) for _ in range(2))
    monkeypatch.setattr(ram, "available_bytes", lambda: 0)
    messages = [SYSTEM, user("One"), assistant("Two"), user("Three")]
    for _ in range(2):
        read_for(llm, cold, messages)
    assert llm.scheduler.session.cache.extra_bytes == 0


@pytest.mark.slow
def test_memory_is_flat_over_200_turns(open_tiny):
    llm, messages, sizes, entries = open_tiny("lfm2", context=256), [SYSTEM], [], []
    for turn in range(200):
        if turn == 100:
            tracemalloc.start()
        messages.append(user(f"Turn {turn}"))
        reply = llm.chat(messages, max_tokens=4, seed=turn)
        reply.read()
        messages.append(reply.message)
        entries.append(len(llm.scheduler.session.prompts.entries))
        if turn in (130, 199):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100_000  # the messages themselves take about 50,000
    assert min(entries[-6:]) <= 4  # replies that don't encode back add one each, until the oldest turns are dropped
