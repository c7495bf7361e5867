"""The governor and the background reading, on a fake clock."""

import math
import threading

import pytest
from support.stand_in_sensors import Scripted, eventually

from mobile_llm.errors import MobileLLMError
from mobile_llm.power.governor import Governor
from mobile_llm.power.readings import Readings, SensorError
from mobile_llm.power.sensors import Sensors


class Bench:
    """A governor whose readings are a function of the time. Also its sensors and its cancel event."""

    def __init__(self, script, **options):
        self.script, self.now, self.notices = script, 0.0, []
        self.governor = Governor(**options, notify=self.notices.append, sensors=self, clock=lambda: self.now)

    def latest(self, eager=False):
        return self.script(self.now)

    def settled(self, patient=False):
        return self.latest()

    def has_given(self, name):
        return name in self.script(0).known()

    def wait(self, seconds):
        self.now += seconds

    def is_set(self):
        return self.now > 1e4

    def run(self, seconds, step=0.1, tokens=1):
        """The time of each step."""
        times, end = [], self.now + seconds
        self.governor.begin(self)
        while self.now < end:
            self.now += step
            times.append(self.now)
            self.governor.pace(tokens, step, self)
        return times

    def said(self):
        return [word for text in self.notices for word in ("Slowing", "Paused", "Resuming", "stopping") if word in text]


def steady(**values):
    return lambda now: Readings(**values)


def test_it_slows_pauses_and_resumes_once():
    def script(now):  # 35 C, up to 46, then dithering about the limit, then 38
        temp = min(46, 35 + now / 20) if now < 240 else 44.5 + math.sin(now) if now < 400 else 38
        return Readings(battery_temp=temp)

    bench = Bench(script)
    times = bench.run(590)
    assert bench.said() == ["Slowing", "Paused", "Resuming"]
    assert sum(150 < time < 190 for time in times) < 200 < sum(time < 40 for time in times)
    assert not any(202 < time < 400 for time in times)
    assert any(400 <= time < 402 for time in times)


def test_a_flickering_severe_status_is_one_pause():
    bench = Bench(lambda now: Readings(thermal_status=2 + int(now / 7 + 1) % 2 if now < 200 else 1), power="fast")
    assert 200 <= bench.run(210)[0] < 201
    assert bench.said() == ["Paused", "Resuming"]


def test_a_pause_ends_when_the_sensor_falls_silent():
    bench = Bench(lambda now: Readings(battery_temp=47 if now < 100 else None))
    assert len(bench.run(110)) >= 90
    assert "no longer known" in bench.notices[-1]


def test_a_stuck_sensor_is_passed_over_until_it_moves():
    bench = Bench(lambda now: Readings(battery_temp=46 if now < 1000 else 47 - now / 1000 % 1 if now < 2500 else 30))
    times = bench.run(2600)
    assert sum(time < 1000 for time in times) == pytest.approx(1000, abs=10)  # at full speed from 900 s on
    assert not any(time < 900 or 1001 < time < 2500 for time in times)
    assert "stuck at 46.0" in bench.notices[1] and "Cooler" in bench.notices[3]


@pytest.mark.parametrize(
    ("options", "values", "reason"),
    [
        ({}, {"battery_temp": 44.9}, None),
        ({}, {"battery_temp": 45}, "too hot"),
        ({"power": "fast"}, {"battery_temp": 45}, "too hot"),
        ({"power": "cool"}, {"battery_temp": 42}, "too hot"),
        ({"max_temp": 50}, {"battery_temp": 47}, None),
        ({"max_temp": 38}, {"battery_temp": 39}, "too hot"),
        ({}, {"skin_temp": 48}, "too hot"),
        ({}, {"chip_temp": 95, "headroom": 1.02}, None),
        ({"max_temp": 60}, {"thermal_status": 3}, "severe"),
        ({}, {"battery_percent": 15, "plugged": False}, "15%"),
        ({}, {"battery_percent": 16, "plugged": False}, None),
        ({}, {"battery_percent": 3, "plugged": True}, None),
        ({}, {"battery_percent": 3}, None),
        ({"min_battery": 0}, {"battery_percent": 0, "plugged": False}, None),
        ({"min_battery": 50}, {"battery_percent": 40, "plugged": False}, "40%"),
    ],
)
def test_refusals(options, values, reason):
    refusal = Bench(steady(**values), **options).governor.refusal()
    assert refusal is None if reason is None else reason in refusal.reason and refusal.retry_after > 0


def test_a_low_battery_is_said_once_and_holds_for_the_reply():
    bench = Bench(lambda now: Readings(battery_percent=9, plugged=now > 1))
    bench.run(2)
    assert (bench.governor.low_battery, bench.said()) == (True, ["stopping"])
    bench.run(2)
    assert not bench.governor.low_battery


def test_charging_lowers_the_temperature_that_is_held():
    counts = [len(Bench(steady(battery_temp=40.5, plugged=plugged)).run(1800)) for plugged in (False, True)]
    assert counts[1] < counts[0] / 2


@pytest.mark.parametrize("tokens", [1, 4])
def test_max_rate_counts_tokens_and_saves_none_up(tokens):
    bench = Bench(steady(), power="fast", max_rate=5)
    for _ in range(2):
        assert len(bench.run(100, 0.01, tokens)) * tokens == pytest.approx(500, abs=tokens)
        bench.wait(300)


def test_prefill_is_paced_by_heat_but_not_by_max_rate():
    assert len(Bench(steady(), max_rate=1).run(100, 0.5, tokens=0)) == 200
    assert len(Bench(steady(battery_temp=43)).run(100, 0.5, tokens=0)) < 50


def test_short_replies_on_a_warm_phone_are_not_slowed():
    bench = Bench(steady(battery_temp=42))
    for _ in range(5):
        bench.run(4)
        bench.wait(60)
    assert (bench.governor.rested_seconds, bench.notices) == (0, [])


@pytest.mark.parametrize("temp", [5, 25, 30, 35])
def test_a_phone_that_stays_cool_loses_under_one_percent(temp):
    bench = Bench(steady(battery_temp=temp))
    bench.run(120)
    assert bench.governor.rested_seconds < 1.2


def test_waiting_for_the_charger():
    bench = Bench(lambda now: Readings(plugged=False if now < 50 else None if now < 500 else True))
    bench.governor.wait_until_charging(bench)
    assert (bench.now, bench.notices) == (500, ["Waiting for the charger."])
    with pytest.raises(MobileLLMError, match="doctor"):
        Governor(sensors=Sensors([Scripted(SensorError("no"))])).wait_until_charging()


def test_one_hang_does_not_end_a_wait_for_the_charger():
    class HangsOnce(Scripted):
        def read(self):
            if not polled.now:
                polled.now = 10
                raise SensorError("no answer in 10 s")
            return super().read()

    source = HangsOnce(Readings(plugged=True))
    polled = Polled(source)
    Governor(sensors=polled.sensors, notify=pytest.fail).wait_until_charging()
    assert source.reads == 1


@pytest.mark.parametrize(
    "options",
    [
        {"power": "eco"},
        {"power": []},
        {"max_temp": 113},
        {"max_temp": "45"},
        {"min_battery": -1},
        {"max_rate": math.nan},
    ],
)
def test_bad_limits_are_named(options):
    with pytest.raises(MobileLLMError, match=next(iter(options))):
        Governor(**options)


def test_cancel_ends_a_pause():
    cancel = threading.Event()
    governor = Governor(sensors=Sensors([Scripted(Readings(battery_temp=50))]))
    thread = threading.Thread(target=governor.begin, args=[cancel], daemon=True)
    thread.start()
    assert eventually(lambda: governor.paused)
    cancel.set()
    assert eventually(lambda: not thread.is_alive())
    assert not governor.paused


class Polled:
    def __init__(self, *sources):
        self.now = 0.0
        self.sensors = Sensors(sources, clock=lambda: self.now)

    def at(self, now):
        self.now = now
        self.sensors.latest()
        for poller in self.sensors.pollers:
            poller.thread.join(0.01 if poller.source.gate else None)
        return self.sensors.latest()


def test_a_hung_source_is_asked_once_and_its_reading_goes_stale():
    source = Scripted(Readings(battery_temp=40))
    polled = Polled(source, Scripted(Readings(battery_temp=31, battery_percent=50)))
    assert polled.at(0) == Readings(battery_temp=40, battery_percent=50)
    source.gate = threading.Event()
    assert [polled.at(now).battery_temp for now in (10, 80, 100, 1000)] == [40, 40, 31, 31]
    assert source.reads == 2
    source.gate.set()


def test_only_the_first_reply_waits_for_a_hung_source():
    source = Scripted(Readings(), threading.Event())
    polled = Polled(source)
    polled.sensors.latest()
    waits = []
    polled.sensors.pollers[0].thread.join = waits.append
    for polled.now in (0.25, 3):
        polled.sensors.settled()
    assert waits == [0.75, 0]
    source.gate.set()


def test_reads_are_on_demand_and_a_failing_source_is_tried_ever_less():
    working, failing = Scripted(Readings(battery_temp=30)), Scripted(SensorError("no"))
    polled = Polled(working, failing)
    for now in range(200):
        polled.at(now)
    assert (working.reads, failing.reads) == (100, 6)
    assert not any(poller.thread.is_alive() for poller in polled.sensors.pollers)  # nothing is left to poll


def test_a_slow_source_is_read_seldom():
    source = Scripted(Readings(battery_temp=30), threading.Event())
    polled = Polled(source)
    polled.at(0)
    polled.now = 1
    source.gate.set()
    source.gate = None
    polled.sensors.pollers[0].thread.join()
    polled.at(30)
    assert source.reads == 1
    polled.at(31)
    assert source.reads == 2


def test_the_report_says_what_works_and_how_to_get_the_rest():
    denied = Scripted(PermissionError(13, "Permission denied"))
    denied.advice = "Ask nicely."
    good, bad = Sensors([Scripted(Readings(31.5, thermal_status=1, plugged=True)), denied]).report()
    assert (good.works, good.detail, good.advice) == (True, "battery 31.5°C, status light, plugged in", "")
    assert (bad.works, bad.detail, bad.advice) == (False, "Permission denied", "Ask nicely.")


@pytest.mark.parametrize(("sequences", "slowed"), [(1, True), (8, False)])
def test_slower_steps_are_a_sign_of_heat_unless_the_batch_has_grown(sequences, slowed):
    bench = Bench(steady(), power="cool")
    bench.run(60, step=0.1)
    bench.governor.sequences = sequences
    bench.run(90, step=0.2, tokens=sequences)
    assert bool(bench.governor.rested_seconds) == slowed
