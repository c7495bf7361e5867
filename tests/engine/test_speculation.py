import pytest
from support.scripted import scripted_llm
from watched_llm import DEVICES, KINDS, tiny_opener, user

from mobile_llm.engine import speculation
from mobile_llm.engine.speculation import Costs, Drafter

open_tiny = pytest.fixture(tiny_opener)


def costs_of(extra_token):
    costs = Costs()
    for size in [*range(1, 9)] * 5:
        costs.record(size, 1 + extra_token * (size - 1))
    return costs


def steps_for(prompt, reply, costs, spell=lambda token: b" word"):
    """The sizes of the steps that write `reply`."""
    drafter, sizes, done = Drafter(prompt, costs, (), spell, replays=False), [], 1
    drafter.push(reply[0])
    while done < len(reply):
        draft = drafter.draft(len(reply) - done - 1)
        sizes.append(len(draft) + 1)
        for guess in [*draft, None]:
            drafter.push(reply[done])
            done += 1
            if guess != reply[done - 1]:
                break
    return sizes


def test_a_copy_with_corrections_takes_few_steps():
    text = [token if token % 2 else token % 10 for token in range(400)]  # with common words
    corrected = [1000 + token if index % 25 == 24 else token for index, token in enumerate(text)]
    assert len(steps_for(text, corrected, costs_of(0.1))) < len(text) / 4


def test_a_misspelt_word_costs_one_step_however_many_tokens_it_took():
    text, words = list(range(300)), lambda token: b"rest" if token >= 2000 else b" word"
    misspelt = [part for token in text for part in ([1000 + token, 2000, 2001] if token % 6 == 5 else [token])]
    assert len(steps_for(misspelt, text, costs_of(0.1), words)) <= len(text) // 6 + 6


def test_nothing_is_drafted_where_it_costs_as_much_as_it_saves():
    text = list(range(200))
    assert set(steps_for(text, text, costs_of(1.0))) == {1}


def test_drafting_stops_where_guesses_keep_failing():
    reply = [token for word in range(100, 300) for token in (1, 2, word)]
    accepted_at_most = 200  # each 2 follows a 1
    assert sum(steps_for([0], reply, costs_of(0.1))) < len(reply) + accepted_at_most / 2


def test_a_slow_spell_does_not_end_drafting_for_good():
    costs = costs_of(3.0)
    for _ in range(5 * speculation.AGEING_STEPS):
        costs.record(1, 1.0)
    assert max(steps_for(list(range(50)), list(range(50)), costs)) == 8


def test_drafts_reach_the_backend_and_keep_to_the_limits(monkeypatch):
    monkeypatch.setattr(Costs, "_estimate", lambda self: setattr(self, "of", dict.fromkeys(range(1, 17), 1.0)))
    text = "Pack my box with five dozen liquor jugs, quickly now."
    with scripted_llm(text, context=120) as llm:
        reply = llm.chat([user(text)])
        assert text.startswith(reply.read())
        assert (reply.finish_reason, reply.prompt_tokens + reply.generated_tokens) == ("context", 120)
        assert len(llm.executable.submissions) < reply.generated_tokens / 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 0, "repeat_penalty": 1.3, "frequency_penalty": 0.3, "logit_bias": dict.fromkeys(b"bcd", 12)},
        {"schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}},
    ],
    ids=["greedy", "penalties", "schema"],
)
def test_the_reply_is_the_same_with_any_drafts(open_tiny, monkeypatch, architecture, device, options):
    def chat(llm):
        messages, replies = [], []
        for question in ("First?", "And second?"):
            messages.append(user(question))
            reply = llm.chat(messages, max_tokens=18, seed=3, logprobs=0, **options)
            replies.append([(piece.token, piece.logprob) for piece in reply])
            messages.append(reply.message)
        return replies

    plain, speculating = (open_tiny(architecture, device=device, speculate=on) for on in (False, True))
    expected = chat(plain)
    answers = iter(expected)

    class Oracle:
        """Knows the reply, and gets every fifth token wrong."""

        def __init__(self, *_, **__):
            self.left = [token + (index % 5 == 4) for index, (token, _) in enumerate(next(answers))]

        def push(self, token):
            del self.left[:1]

        def draft(self, most, beside):
            return self.left[: min(most, 1 + len(self.left) % 7)]

    monkeypatch.setattr("mobile_llm.engine.llm.Drafter", Oracle)
    assert chat(speculating) == expected
    assert speculating.calls["candidates"] < plain.calls["candidates"] * 0.7
