"""A simulated phone on a fake clock. Its figures are plausible guesses; none was measured on a phone.

The body is one heat capacity, cooled by the air, and the battery trails it. Readings are noisy, rounded, late and
seldom, and some are lost. When the body passes its trip point the system cuts the clock, and the power with it.
"""

import bisect
import math
import random
from dataclasses import dataclass

from mobile_llm.power.governor import Governor
from mobile_llm.power.readings import Readings

TUNING_SEEDS = range(0, 1000)
HELD_OUT_SEEDS = range(2000, 3000)  # never used to choose a constant of the policy


@dataclass(frozen=True)
class Design:
    seed: int = 0
    ambient: float = 25.0  # C
    start: float = 4.0  # C above its idle temperature
    capacity: float = 150.0  # J/K
    resistance: float = 3.5  # K/W
    watts: float = 7.0  # at full load, above idle
    idle_watts: float = 0.7
    lag: float = 45.0  # s, from body to battery
    period: float = 30.0  # s between readings
    delay: float = 5.0  # s, a reading's age when it arrives
    resolution: float = 0.1  # C
    noise: float = 0.1  # C
    trip: float = 45.0  # C
    step_seconds: float = 0.2

    @classmethod
    def random(cls, seed):
        draw = random.Random(seed)
        return cls(
            seed,
            ambient=draw.uniform(18, 32),
            start=draw.uniform(0, 4),
            capacity=draw.uniform(90, 220),
            resistance=draw.uniform(2.5, 5),
            watts=draw.uniform(4, 10),
            idle_watts=draw.uniform(0.3, 0.9),
            lag=draw.uniform(15, 90),
            period=draw.choice([2, 10, 30, 35]),
            delay=draw.uniform(0, 20),
            resolution=draw.choice([0.1, 0.5, 1]),
            noise=draw.uniform(0, 0.3),
            trip=draw.uniform(43, 48),
            step_seconds=draw.uniform(0.1, 0.5),
        )


class Phone:
    """Also plays the governor's sensors, its clock and its cancel event. `senses` names the fields that it gives."""

    def __init__(self, design, senses=("battery_temp",)):
        self.design, self.senses = design, senses
        self.random = random.Random(design.seed)
        self.now = self.reading_due = self.throttled_seconds = 0.0
        self.body = self.battery = self.peak = design.ambient + design.idle_watts * design.resistance + design.start
        self.speed = 1.0
        self.tokens = 0
        self.times, self.temperatures = [0.0], [self.battery]
        self.reading = Readings()
        self.notices, self.duties = [], []

    def advance(self, seconds, load):
        design = self.design
        watts = design.idle_watts + load * design.watts * self.speed**1.5  # a slower clock is more efficient
        settled = design.ambient + watts * design.resistance
        self.body = settled + (self.body - settled) * math.exp(-seconds / (design.capacity * design.resistance))
        self.battery = self.body + (self.battery - self.body) * math.exp(-seconds / design.lag)
        if self.body > design.trip:
            self.speed = max(0.3, self.speed - 0.03 * seconds)
        elif self.body < design.trip - 1:
            self.speed = min(1.0, self.speed + 0.01 * seconds)
        self.throttled_seconds += seconds * (self.speed < 1)
        self.now += seconds
        self.peak = max(self.peak, self.battery)
        self.times.append(self.now)
        self.temperatures.append(self.battery)

    def latest(self, eager=False):
        design = self.design
        if self.now >= self.reading_due:
            self.reading_due = self.now + design.period
            if self.now == 0 or self.random.random() > 0.05:
                then = self.temperatures[bisect.bisect_left(self.times, self.now - design.delay)]
                seen = round(self.random.gauss(then, design.noise) / design.resolution) * design.resolution
                values = {
                    "battery_temp": seen,
                    "headroom": 1 + (seen - design.trip) / 30,
                    "thermal_status": sum(seen >= design.trip - below for below in (6, 3, 0)),
                }
                self.reading = Readings(**{name: values[name] for name in self.senses})
        return self.reading

    settled = latest

    def wait(self, seconds):
        self.advance(seconds, 0)

    def is_set(self):
        return False

    def run(self, minutes=30, **options):
        """Generate without a break, under the real governor."""
        governor = Governor(**options, notify=self.notices.append, sensors=self, clock=lambda: self.now)
        governor.begin(self)
        while self.now < minutes * 60:
            seconds = self.design.step_seconds / self.speed * self.random.uniform(0.9, 1.1)
            self.advance(seconds, 1)
            self.tokens += 1
            governor.pace(1, seconds, self)
            self.duties.append(governor.policy.duty)
        return self


def at_constant_duty(design, duty, minutes=30):
    """With no governor: the same share of every second is spent working."""
    phone = Phone(design)
    for _ in range(minutes * 60):
        phone.tokens += duty * phone.speed / design.step_seconds
        phone.advance(1, duty)
    return phone


def best_constant_tokens(design, ceiling, minutes=30):
    """The tokens of the fastest constant rate that keeps the battery at or under `ceiling`, found with hindsight."""
    low, high = 0.0, 1.0
    if at_constant_duty(design, 1, minutes).peak <= ceiling:
        low = 1.0
    while high - low > 0.001:
        middle = (low + high) / 2
        low, high = (middle, high) if at_constant_duty(design, middle, minutes).peak <= ceiling else (low, middle)
    return at_constant_duty(design, high, minutes).tokens
