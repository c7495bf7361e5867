import math
import random
from collections import Counter

import numpy as np
import pytest
from support.scripted import scripted_llm

from mobile_llm import MobileLLMError
from mobile_llm.engine.options import Options, recommended
from mobile_llm.engine.sampling import Sampler, log_probabilities
from mobile_llm.runtime.executable import Candidates


def reference(logits, options, prompt=(), reply=(), allowed=None):
    """[(token, probability)], likeliest first: the definitions, one token at a time."""
    values, counts, recent = {}, Counter(reply), set([*prompt, *reply][::-1][: options.repeat_last_n])
    for token, value in enumerate(logits.tolist()):
        if token in recent:
            value = value / options.repeat_penalty if value > 0 else value * options.repeat_penalty
        value += options.logit_bias.get(token, 0)
        value -= counts[token] * options.frequency_penalty + (token in counts) * options.presence_penalty
        if value > -math.inf and (allowed is None or token in allowed):
            values[token] = value
    ranked = sorted(values, key=lambda token: (-values[token], token))[: options.top_k or None]
    if not options.temperature:
        return [(ranked[0], 1.0)]
    weights = [math.exp((values[token] - values[ranked[0]]) / options.temperature) for token in ranked]
    kept, mass, total = [], 0.0, sum(weights)
    for token, weight in zip(ranked, weights, strict=True):
        if kept and (mass >= options.top_p * total or weight < options.min_p):
            break
        kept.append((token, weight))
        mass += weight
    return [(token, weight / mass) for token, weight in kept]


def candidates_of(logits, rng, count=64):
    tokens = rng.permutation(np.flatnonzero(logits >= np.sort(logits)[-count])).astype(np.int32)
    return Candidates(tokens, logits[tokens])


class Allowed:
    """A constraint that always allows the same tokens."""

    complete = False
    room = -1  # never inside a string

    def __init__(self, mask):
        self.mask, self.allows, self.advance = lambda *_: mask, lambda token: mask[token], lambda token: None


def never():
    raise AssertionError("all the logits were fetched")


@pytest.mark.parametrize("seed", range(8))
def test_each_draw_falls_where_the_reference_puts_it(seed):
    rng, pick = np.random.default_rng(seed), random.Random(seed).choice
    paths = Counter()
    for _ in range(40):
        size = pick([70, 400])
        options = Options(
            temperature=pick([0, 0.3, 1, 2.5]),
            top_k=pick([0, 1, 5, 40, 64, 100, 10**6]),
            top_p=pick([1, 1, 0.95, 0.5, 0]),
            min_p=pick([0, 0, 0.05, 1e-4]),
            repeat_penalty=pick([1, 1, 2, 0.5]),  # all exact in float32, so that ties are ties in the reference too
            repeat_last_n=pick([64, 64, 0, 5, 10**6]),
            presence_penalty=pick([0, 0, 1.5, -2]),
            frequency_penalty=pick([0, 0, 0.5, -0.25]),
            logit_bias=pick([{}, {}, {3: 9.0, 5: -math.inf}, {7: -4}]),
            seed=seed,
        )
        prompt, reply = rng.integers(size, size=pick([3, 90])).tolist(), []
        mask = pick([None, None, rng.random(size) < 0.5, np.arange(size) % 50 == 9])
        allowed = None if mask is None else set(np.flatnonzero(mask).tolist())
        sampler = Sampler(options, prompt, size, constraint=None if mask is None else Allowed(mask))
        for _ in range(8):
            logits = (np.round(rng.normal(pick([-9, 0]), pick([0.3, 2, 5]), size) * 8) / 8).astype(np.float32)
            fetched = []
            token = sampler.choose(candidates_of(logits, rng), lambda: fetched.append(1) or logits)  # noqa: B023
            tokens, shares = zip(*reference(logits, options, prompt, reply, allowed), strict=True)
            assert token == tokens[np.searchsorted(np.cumsum(shares), sampler.draw, "right")], options
            paths[bool(fetched)] += 1
            sampler.accept(token)
            reply.append(token)
    assert min(paths[True], paths[False]) > 20


def test_frequencies_follow_the_distribution_into_the_tail():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, 150).astype(np.float32)
    options, draws = Options(temperature=1.3, top_k=0, seed=1), 6000
    sampler, candidates, seen = Sampler(options, [], 150), candidates_of(logits, rng), Counter()
    for _ in range(draws):
        seen[token := sampler.choose(candidates, lambda: logits)] += 1
        sampler.accept(token)
    chi_square = sum((seen[token] - draws * p) ** 2 / (draws * p) for token, p in reference(logits, options))
    assert chi_square < 215  # 149 degrees of freedom: exceeded 3 times in 10,000
    assert len(seen) > 140


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0}, {"top_k": 64, "top_p": 0.95}, {"top_k": 0, "min_p": 0.05}, {"repeat_penalty": 1.1}],
)
def test_usual_settings_need_only_the_candidates(options):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, 20_000).astype(np.float32)
    sampler, candidates = Sampler(Options(seed=0, **options), [], len(logits)), candidates_of(logits, rng)
    for _ in range(20):
        sampler.accept(token := sampler.choose(candidates, never))
        assert token in candidates.tokens


def test_a_confident_token_that_the_schema_allows_needs_no_mask():
    logits = np.zeros(150_000, np.float32)
    logits[:64], logits[9] = np.arange(64) / 64 + 1, 20
    constraint = Allowed(np.arange(len(logits)) % 1000 == 9)
    constraint.mask = never
    sampler = Sampler(Options(seed=0), [], len(logits), constraint=constraint)
    assert sampler.choose(candidates_of(logits, np.random.default_rng(0)), never) == 9


def test_a_flat_tail_is_reached_on_a_large_vocabulary():
    logits = np.full(152_000, -16, np.float32)
    logits[:64] = -15.5
    logits[0] = 0
    sampler = Sampler(Options(temperature=1, top_k=0), [], len(logits))
    head, tail = 1 + 63 * math.exp(-15.5), math.exp(-16)
    sampler.draw = (head + 100_000.5 * tail) / (head + (len(logits) - 64) * tail)
    assert sampler.choose(candidates_of(logits, np.random.default_rng(0)), lambda: logits) == 100_064


def test_banning_every_token_is_an_error():
    logits = np.zeros(64, np.float32)
    sampler = Sampler(Options(), [], 64, banned=range(64))
    with pytest.raises(MobileLLMError, match="No token is allowed"):
        sampler.choose(Candidates(np.arange(64, dtype=np.int32), logits), lambda: logits)


@pytest.mark.parametrize("opening", ["", "\n\n"])
def test_a_model_that_is_told_not_to_think_cannot_begin_to_but_may_name_the_marker(opening):
    messages = [{"role": "user", "content": "Hi"}]
    with scripted_llm(f"{opening}<think>Hm.</think>Yes", user_defined=["<think>", "</think>"]) as llm:
        free, told = llm.chat(messages), llm.chat(messages, think=False, temperature=0)
        free.read(), told.read()
        assert (free.thinking, told.thinking) == ("Hm.", "")
        llm.replies = ["Write <think> first."]
        assert llm.chat(messages, think=False).read() == "Write <think> first."


def test_log_probabilities():
    logprob, top = log_probabilities(np.log(np.float32([0.1, 0.3, 0.3, 0.25, 0.05])) + 7, 4, 3)
    assert math.exp(logprob) == pytest.approx(0.05)
    assert [token for token, _ in top] == [1, 2, 3]
    assert np.exp([value for _, value in top]) == pytest.approx([0.3, 0.3, 0.25])


@pytest.mark.parametrize("last_n, penalised", [(0, False), (64, False), (-1, True)])
def test_the_file_says_how_far_back_repeats_are_penalised(last_n, penalised):
    metadata = {"general.sampling.penalty_repeat": 2.0, "general.sampling.penalty_last_n": last_n}
    sampler = Sampler(Options(**recommended(metadata), temperature=0), [0] * 256 + [2] * 64, 3)
    logits = np.array([3, 2, 1], np.float32)
    assert sampler.choose(Candidates(np.arange(3, dtype=np.int32), logits), logits.view) == int(penalised)
