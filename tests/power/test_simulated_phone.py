"""The real governor on simulated phones that it was not tuned on."""

import random
from dataclasses import replace

import pytest
from support.simulated_phone import HELD_OUT_SEEDS, Design, Phone, at_constant_duty, best_constant_tokens

from mobile_llm.power.policy import Limits, Policy
from mobile_llm.power.readings import Readings

LIMIT = 41
HOT = Design(ambient=28, watts=8, resistance=4)  # passes its trip point in five minutes


@pytest.mark.parametrize(
    "seeds", [HELD_OUT_SEEDS[:20], pytest.param(HELD_OUT_SEEDS[20:200], marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_balanced_holds_its_limit_and_rivals_the_best_constant_rate(seeds):
    for design in map(Design.random, seeds):
        phone = Phone(design).run()
        assert phone.peak <= LIMIT + 1, design
        assert phone.tokens >= 0.9 * best_constant_tokens(design, LIMIT + 1), design
        assert len(phone.notices) <= 1, design


def test_the_rate_is_steady_where_no_pacing_meets_the_throttle():
    assert at_constant_duty(HOT, 1).throttled_seconds > 1000
    phone = Phone(HOT).run()
    settled = phone.duties[len(phone.duties) * 2 // 3 :]
    assert phone.throttled_seconds == 0
    assert max(settled) < 1.25 * min(settled)


def test_a_cool_phone_loses_under_one_percent():
    designs = [replace(Design.random(seed), ambient=18, watts=3) for seed in HELD_OUT_SEEDS[:5]]
    for design in designs:
        assert Phone(design).run().tokens > 0.99 * Phone(design).run(power="fast").tokens


def test_the_modes_and_max_temp():
    assert Phone(HOT).run(power="cool").peak == pytest.approx(38, abs=1)
    assert Phone(HOT).run(max_temp=47).peak == pytest.approx(43, abs=1)
    fast = Phone(replace(HOT, trip=60)).run(power="fast")
    assert "Paused" in fast.notices[0]
    assert len(fast.notices) < 20


def test_headroom_alone_keeps_clear_of_the_throttle():
    phone = Phone(HOT, ["headroom"]).run()
    assert phone.throttled_seconds == 0
    assert phone.peak == pytest.approx(HOT.trip - 3, abs=1)


def test_the_status_alone_lessens_the_throttling():
    paced, unpaced = (Phone(HOT, ["thermal_status"]).run(power=power) for power in ("balanced", "fast"))
    assert paced.throttled_seconds < unpaced.throttled_seconds / 2


def test_with_no_sensor_a_phone_rests_when_its_speed_falls(monkeypatch):
    monkeypatch.setenv("TERMUX_VERSION", "0.118")
    design = replace(HOT, watts=7)
    paced, unpaced = (Phone(design, []).run(power=power) for power in ("balanced", "fast"))
    assert "Slowing" in paced.notices[0]
    assert paced.throttled_seconds < 0.6 * unpaced.throttled_seconds
    assert paced.tokens > 0.85 * unpaced.tokens


def rest_share(policy, step_seconds):
    now = rested = 0.0
    replies = 0
    while now < 1800:
        seconds = step_seconds(now)
        tokens, replies = int(now // 200 == replies), now // 200  # a prompt is read every 200 s
        rest = policy.rest(Readings(chip_temp=90), now + seconds, tokens, seconds)
        now, rested = now + seconds + rest, rested + rest
    return rested / now


NOT_HEAT = {
    "drafts": lambda now: 0.1 * random.Random(now).choice([1, 1, 2, 3]),
    "growing context": lambda now: 0.1 + now / 6000,
    "a context for each reply": lambda now: 0.1 + now % 200 / 2000,
    "a short context for each reply": lambda now: 0.1 + now % 200 / 7000,
    "another process": lambda now: 0.1 if now < 300 else 0.25,
    "another process at times": lambda now: 0.1 if now % 300 < 150 else 0.25,
}


@pytest.mark.parametrize("cause", NOT_HEAT)
def test_a_speed_that_falls_for_another_reason(cause):
    assert rest_share(Policy(Limits.of()), NOT_HEAT[cause]) == 0  # off a phone
    assert rest_share(Policy(Limits.of(), blind_steering=True), NOT_HEAT[cause]) < 0.1
