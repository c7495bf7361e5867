"""The governor's decisions: a function of readings and times alone. Nothing here sleeps, reads a sensor or prints."""

import math
from dataclasses import dataclass, replace

from mobile_llm.errors import MobileLLMError
from mobile_llm.power.heat_model import HeatModel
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
STUCK_SECONDS = 900.0  # of a pause with the very same temperature: a resting phone cools by degrees in that time

MIN_DUTY = 0.1  # the duty is the share of the time spent working
BURST_SECONDS = 5.0  # of work that is never slowed, so that a warm phone still gives a short reply at once
STEER_SECONDS = 2.0  # between decisions
FORGET_SECONDS = 600.0  # of idleness, after which the phone may be anywhere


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
        self.stuck: float | None = None  # a temperature that is not believed
        self.unchanged: tuple[float | None, float] = (None, 0.0)  # the temperature in a pause, and since when
        self.severe_until = -math.inf
        self.model: HeatModel | None = None
        self.steered = -math.inf  # when the duty was last decided
        self.worked = 0.0  # seconds since then
        self.slowdown = Slowdown()
        self.burst = BURST_SECONDS
        self.work_due = self.token_due = -math.inf

    @property
    def slowing(self) -> bool:
        return self.duty < 1 and not self.burst

    def believed(self, readings: Readings) -> Readings:
        """Without the temperature while it is stuck. Should work then heat the phone, it moves and counts again."""
        if self.stuck is None or readings.temperature != self.stuck:
            return readings
        skin = None if readings.battery_temp is None else readings.skin_temp
        return replace(readings, battery_temp=None, skin_temp=skin)

    def too_hot(self, readings: Readings, now: float) -> str | None:
        """Why work must pause, if it must. A pause ends well below where it began, so it does not flap."""
        if readings.temperature not in (None, self.stuck):
            self.stuck = None
        if not self.cooling or readings.temperature != self.unchanged[0]:
            self.unchanged = readings.temperature, now
        elif now - self.unchanged[1] >= STUCK_SECONDS:
            self.stuck = readings.temperature
        readings = self.believed(readings)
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

    def rest(self, readings: Readings, now: float, tokens: int, seconds: float, sequences: int = 1) -> float:
        """How long to rest after `seconds` of work that ended at `now` and gave `tokens` (none in prefill)."""
        if self.limits.max_headroom:
            self.steer(self.believed(readings), now, tokens, seconds, sequences)
        # Time lost since the last rest was due (an oversleep, a slow reader) counts as rest, up to a point.
        start = now - seconds - 0.05
        if start > self.work_due + 1:  # idle time earns the burst back
            self.burst = min(BURST_SECONDS, self.burst + (start - self.work_due) * MIN_DUTY)
        self.burst = max(0.0, self.burst - seconds)
        self.work_due = max(self.work_due, start) + seconds / self.duty if self.slowing else now
        if self.limits.max_rate and tokens:
            first = self.token_due < start - 1
            self.token_due = (now - seconds if first else max(self.token_due, start)) + tokens / self.limits.max_rate
        return max(self.work_due - now, self.token_due - now, 0.0)

    def steer(self, readings: Readings, now: float, tokens: int, seconds: float, sequences: int = 1) -> None:
        margin = self.limits.margin(readings)
        if not tokens:
            self.slowdown.new_prompt()
        timed = seconds if tokens and margin is None and self.blind_steering else None
        warned = (readings.thermal_status or 0) >= MODERATE
        ceiling = self.slowdown.update(seconds / self.duty, timed, warned, sequences)
        self.worked += seconds
        elapsed = now - self.steered
        if elapsed < STEER_SECONDS:
            return
        if margin is None:
            self.model = None
        elif self.model is None or elapsed > FORGET_SECONDS:
            self.model = HeatModel(-margin)
        else:
            self.model.observe(-margin, elapsed, min(1.0, self.worked / elapsed))
        self.steered, self.worked = now, 0.0
        self.duty = max(MIN_DUTY, min(self.model.duty(), ceiling)) if self.model else ceiling
