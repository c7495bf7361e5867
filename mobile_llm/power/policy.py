"""The governor's decisions: a function of readings and times alone. Nothing here sleeps, reads a sensor or prints."""

import math
from dataclasses import dataclass

from mobile_llm.errors import MobileLLMError
from mobile_llm.power.readings import MODERATE, SEVERE, STATUS_NAMES, Readings, within
from mobile_llm.power.slowdown import Slowdown

#        pause at C, stop at %, headroom to steer for
MODES = {"fast": (45.0, 5.0, None), "balanced": (45.0, 15.0, 0.9), "cool": (42.0, 20.0, 0.8)}
STEER_BELOW = 4.0  # C from the pause down to the temperature that is held
CHARGING_BELOW = 1.0  # and this much lower when plugged in: a hot battery charges slowly and wears faster
RESUME_BELOW = 3.0
SKIN_ABOVE_BATTERY = 3.0  # assumed, where only the skin can be read
DEGREES_PER_HEADROOM = 30.0  # Android's own scale
SEVERE_HOLD = 60.0  # seconds that a pause outlasts the severe status, unless the status falls to light

# The controller, tuned on the simulated phone's seeds below 1000. `duty` is the share of the time spent working.
MIN_DUTY = 0.1
GAIN = 0.2  # change in log(duty) for a degree
RESET_SECONDS = 200.0  # how soon a lasting error is made up for
UNSEEN_DEGREES = 6.0  # how far the sensors are taken to trail the heat of full load
UNSEEN_SECONDS = 90.0  # and for how long
SMOOTH_SECONDS = 15.0  # readings come in steps


@dataclass(frozen=True)
class Limits:
    max_temp: float
    min_battery: float
    max_rate: float | None
    max_headroom: float | None  # None: no steering, only the pause

    @classmethod
    def of(
        cls,
        power: str = "balanced",
        max_temp: float | None = None,
        min_battery: float | None = None,
        max_rate: float | None = None,
    ) -> "Limits":
        if not isinstance(power, str) or power not in MODES:
            raise MobileLLMError(f"There is no power mode {power!r}. Choose fast, balanced or cool.")
        for name, value, low, high, wanted in (
            ("max_temp", max_temp, 20, 60, "a battery temperature from 20 to 60, in Celsius"),
            ("min_battery", min_battery, 0, 100, "a percentage from 0 to 100"),
            ("max_rate", max_rate, 0.01, math.inf, "at least 0.01 tokens a second"),
        ):
            if value is not None and within(value, low, high) is None:
                raise MobileLLMError(f"{name} (--{name.replace('_', '-')}) cannot be {value!r}. Give {wanted}.")
        temp, battery, headroom = MODES[power]
        return cls(max_temp or temp, battery if min_battery is None else min_battery, max_rate, headroom)

    def held_temp(self, plugged: bool | None = False) -> float:
        """The battery temperature that a long run settles at."""
        return self.max_temp - STEER_BELOW - (CHARGING_BELOW if plugged else 0)

    def margin(self, readings: Readings) -> float | None:
        """Degrees left before the nearest limit that is steered for."""
        margins = []
        if (temp := battery_temp(readings)) is not None:
            margins.append(self.held_temp(readings.plugged) - temp)
        if readings.headroom is not None and self.max_headroom:
            margins.append((self.max_headroom - readings.headroom) * DEGREES_PER_HEADROOM)
        return min(margins, default=None)

    def flat(self, readings: Readings) -> str | None:
        """Why the battery is too low to go on, if it is."""
        percent = readings.battery_percent
        if readings.plugged is False and percent is not None and self.min_battery and percent <= self.min_battery:
            return f"The battery is at {percent:.0f}%"
        return None


def battery_temp(readings: Readings) -> float | None:
    if readings.battery_temp is None and readings.skin_temp is not None:
        return readings.skin_temp - SKIN_ABOVE_BATTERY
    return readings.battery_temp


class Policy:
    """`blind_steering` lets a falling speed stand in for a missing temperature."""

    def __init__(self, limits: Limits, blind_steering: bool = False) -> None:
        self.limits = limits
        self.blind_steering = blind_steering
        self.duty = 1.0
        self.cooling = False
        self.severe_until = -math.inf
        self.steered: float | None = None  # when the controller last ran
        self.load = 0.0  # the duty really worked of late
        self.margin: float | None = None
        self.offset = 0.0  # the integral term, in degrees
        self.slowdown = Slowdown()
        self.work_due = self.token_due = -math.inf

    def too_hot(self, readings: Readings, now: float) -> str | None:
        """Why work must pause, if it must. A pause ends well below where it began, so it does not flap."""
        temp, status = battery_temp(readings), readings.thermal_status or 0
        resume = self.limits.max_temp - RESUME_BELOW
        self.cooling = temp is not None and (temp >= self.limits.max_temp or (self.cooling and temp > resume))
        if status >= SEVERE:
            self.severe_until = now + SEVERE_HOLD
        elif status < MODERATE:
            self.severe_until = -math.inf
        if self.cooling:
            part = "phone" if readings.battery_temp is None else "battery"
            return f"The {part} is too hot ({readings.temperature:.1f}°C)"
        if now < self.severe_until:
            return f"The phone is too hot (Android's thermal status is {STATUS_NAMES[status]})"
        return None

    def rest(self, readings: Readings, now: float, tokens: int, seconds: float) -> float:
        """How long to rest after `seconds` of work that ended at `now` and gave `tokens` (none in prefill)."""
        if self.limits.max_headroom:
            self.steer(readings, now, tokens, seconds)
        # Time lost since the last rest was due (an oversleep, a slow reader) counts as rest, up to a point.
        start = now - seconds - 0.05
        self.work_due = now if self.duty == 1 else max(self.work_due, start) + seconds / self.duty
        if self.limits.max_rate and tokens:
            first = self.token_due < start - 1
            self.token_due = (now - seconds if first else max(self.token_due, start)) + tokens / self.limits.max_rate
        return max(self.work_due - now, self.token_due - now, 0.0)

    def steer(self, readings: Readings, now: float, tokens: int, seconds: float) -> None:
        """Proportional-integral control of log(duty), on the margin less the heat that the sensors are yet to see."""
        elapsed = seconds if self.steered is None else max(now - self.steered, seconds)
        self.steered = now
        if elapsed <= 0:
            return
        self.load += (seconds / elapsed - self.load) * share(elapsed, UNSEEN_SECONDS)
        # What was learnt about the surroundings fades over time that was neither work nor its rest.
        active = min(elapsed, seconds / self.duty + 1)
        self.offset *= 1 - share(elapsed - active, RESET_SECONDS)

        margin, duty = self.limits.margin(readings), 1.0
        if margin is None:
            self.margin = None
        else:
            previous = margin if self.margin is None else self.margin
            self.margin = previous + (margin - previous) * share(elapsed, SMOOTH_SECONDS)
            duty = math.exp(GAIN * (self.margin - UNSEEN_DEGREES * self.load + self.offset))
            if (duty < 1 or self.margin < 0) and (duty > MIN_DUTY or self.margin > 0):  # no wind-up at either end
                self.offset += self.margin * active / RESET_SECONDS

        timed = seconds if tokens and margin is None and self.blind_steering else None
        ceiling = self.slowdown.update(active, timed, (readings.thermal_status or 0) >= MODERATE)
        self.duty = max(MIN_DUTY, min(duty, ceiling))


def share(elapsed: float, time_constant: float) -> float:
    """How much of a gap a first-order lag closes in this time."""
    return -math.expm1(-elapsed / time_constant)
