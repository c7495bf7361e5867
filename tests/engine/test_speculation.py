import pytest
from support.scripted import scripted_llm
from watched_llm import DEVICES, KINDS, always_draft, tiny_opener, user

from mobile_llm.engine.speculation.costs import AGEING_STEPS, Costs
from mobile_llm.engine.speculation.drafter import Offer
from mobile_llm.engine.speculation.lookup import Copying

open_tiny = pytest.fixture(tiny_opener)


def costs_of(extra_token):
    costs = Costs()
    for size in [*range(1, 9)] * 5:
        costs.record(size, 1 + extra_token * (size - 1))
    return costs


def steps_for(prompt, reply, costs, spell=lambda token: b" word"):
    """The sizes of the steps that write `reply`."""
    copying, sizes, done = Copying(prompt, (), spell), [], 1
    while done < len(reply):
        offer = Offer([costs.of[size] - 1 for size in range(1, min(8, len(reply) - done) + 1)], 1.0)
        guesses, chances = copying.guess(prompt + reply[:done], offer.most)
        draft = guesses[: offer.best(chances)[0]]
        sizes.append(len(draft) + 1)
        for guess in [*draft, None]:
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
    for _ in range(5 * AGEING_STEPS):
        costs.record(1, 1.0)
    assert max(steps_for(list(range(50)), list(range(50)), costs)) == 8


def test_a_slow_spell_does_not_make_drafts_look_free():
    costs = Costs()
    for size in [1] * 5 + [4] * 40:
        costs.record(size, 10.0 if size == 1 else 4.0)
    assert not costs.known
    for size in [1, 1, 1, 4, 4, 4]:
        costs.record(size, size)
    assert costs.known and costs.of[4] == 4


def test_a_cliff_does_not_raise_the_cost_of_smaller_steps():
    costs = Costs()
    for size, seconds in [(1, 1.0), (1, 1.0), *[(2, 3.0), (4, 1.3), (5, 3.2), (8, 3.3)] * 3]:
        costs.record(size, seconds)
    assert max(costs.of[size] for size in (2, 3, 4)) == pytest.approx(1.3) and costs.of[6] > 3


def test_drafts_reach_the_backend_and_keep_to_the_limits(monkeypatch):
    monkeypatch.setattr(Costs, "known", True)
    monkeypatch.setattr(Costs, "_estimate", lambda self: setattr(self, "of", dict.fromkeys(range(1, 17), 1.0)))
    text = "Pack my box with five dozen liquor jugs, quickly now."
    with scripted_llm(text, context=120) as llm:
        reply = llm.chat([user(text)])
        assert text.startswith(reply.read())
        assert (reply.finish_reason, reply.prompt_tokens + reply.generated_tokens) == ("context", 120)
        assert len(llm.executable.submissions) < reply.generated_tokens / 2
        assert reply.drafts.drafted == reply.drafts.accepted > reply.generated_tokens / 2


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
    answers, known = iter(expected), {}

    def oracle(reply):
        """Knows the reply, and gets every fifth token wrong."""
        if reply not in known:
            known[reply] = [token + (index % 5 == 4) for index, (token, _) in enumerate(next(answers))]
        left = known[reply][len(reply.tokens) - reply.prompt_tokens :]
        return left[: 1 + len(left) % 7]

    always_draft(monkeypatch, oracle)
    assert chat(speculating) == expected
    assert speculating.calls["candidates"] < plain.calls["candidates"] * 0.7
