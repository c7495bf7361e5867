"""The governor that the token generator calls: it reads the sensors, asks the policy, sleeps and says why."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from mobile_llm.device.android import on_android
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.policy import Limits, Policy
from mobile_llm.power.readings import Readings
from mobile_llm.power.sensors import Sensors

LOOK_SECONDS = 0.5  # between looks at the readings while waiting
NOTICE_SECONDS = 600.0  # without pacing, after which its return is announced again


class Refusal(NamedTuple):
    reason: str
    retry_after: int  # seconds


class Governor:
    """One for each loaded model. Making it starts the first reading, so make it before loading the weights.

    `begin` and `pace` are for the generating thread. `readings` and `refusal` may be called from any.
    `clock` goes on through a freeze, since the phone cools meanwhile; the seconds of work come from `running_time`.
    """

    def __init__(
        self,
        power: str = "balanced",
        max_temp: float | None = None,
        min_battery: float | None = None,
        max_rate: float | None = None,
        *,
        notify: Callable[[str], None] = lambda text: None,
        sensors: Sensors | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.limits = Limits.of(power, max_temp, min_battery, max_rate)
        # Off a phone, a falling speed is seldom heat.
        self.policy = Policy(self.limits, blind_steering=on_android() or power == "cool")
        self.notify = notify
        self.sensors = sensors or Sensors()
        self.clock = clock
        self.low_battery = False  # the reply should finish its sentence and stop; holds until the next `begin`
        self.sequences = 1  # in the step that `pace` is told of; a larger batch is slower without any heat
        self.paused = False
        self.rested_seconds = 0.0  # all the time spent pacing and pausing
        self.slowed = -math.inf
        self.lock = threading.Lock()
        self.sensors.latest()

    def readings(self) -> Readings:
        """The latest that are not stale. Never waits; starts the reads that are due."""
        return self.sensors.latest()

    def refusal(self) -> Refusal | None:
        """Why no new work should be taken on, if so. May wait up to a second for a first reading."""
        readings = self.sensors.settled()
        if reason := self.too_hot(readings):
            return Refusal(f"{reason}. Try again when it has cooled.", 60)
        if reason := self.limits.flat(readings):
            return Refusal(f"{reason}. Plug in, or lower --min-battery.", 300)
        return None

    def begin(self, cancel: threading.Event) -> None:
        """Before a reply's first work. Pauses while too hot. Setting `cancel` ends any wait."""
        self.low_battery = False
        self.check(self.sensors.settled(), cancel)

    def pace(self, tokens: int, seconds: float, cancel: threading.Event) -> None:
        """After `seconds` of work: a decode step that gave `tokens`, or a prefill chunk (0). Rests or pauses."""
        readings = self.sensors.latest()
        rest = self.policy.rest(readings, self.clock(), tokens, seconds, self.sequences)
        if self.policy.slowing:
            if self.clock() - self.slowed > NOTICE_SECONDS:
                heat = "" if readings.temperature is None else f" ({readings.temperature:.0f}°C)"
                self.notify(f"Slowing down to limit the heat{heat}. For full speed use --power fast.")
            self.slowed = self.clock()
        if rest:
            self.sleep(rest, cancel)
        self.check(readings, cancel)

    def wait_until_charging(self, cancel: threading.Event | None = None) -> None:
        """Return once the charger is in. An error if no sensor can tell; a sensor that falls silent is waited for."""
        cancel = cancel or threading.Event()
        plugged = self.sensors.settled(patient=True).plugged
        if not self.sensors.has_given("plugged"):
            self.sensors.retry_hung()
            plugged = self.sensors.settled(patient=True).plugged
        if not self.sensors.has_given("plugged"):
            raise MobileLLMError("No sensor says whether the charger is in. `mobile-llm doctor` shows how to get one.")
        if not plugged:
            self.notify("Waiting for the charger.")
            while not self.sensors.latest().plugged and not cancel.wait(2 * LOOK_SECONDS):
                pass

    def close(self) -> None:
        self.sensors.close()

    def check(self, readings: Readings, cancel: threading.Event) -> None:
        if reason := self.too_hot(readings):
            self.notify(f"{reason}. Paused until it cools.")
            self.paused = True
            try:
                while self.too_hot(readings):
                    self.sleep(LOOK_SECONDS, cancel)
                    if cancel.is_set():
                        return
                    readings = self.sensors.latest(eager=True)
            finally:
                self.paused = False
            blind = readings.temperature is None and readings.thermal_status is None
            if self.policy.stuck is not None:
                self.notify(f"The sensor seems stuck at {self.policy.stuck:.1f}°C. Resuming until it moves.")
            else:
                self.notify("The temperature is no longer known. Resuming." if blind else "Cooler now. Resuming.")
        if not self.low_battery and (reason := self.limits.flat(readings)):
            self.low_battery = True
            self.notify(f"{reason}: stopping after this sentence. Plug in, or lower --min-battery.")

    def too_hot(self, readings: Readings) -> str | None:
        with self.lock:
            return self.policy.too_hot(readings, self.clock())

    def sleep(self, seconds: float, cancel: threading.Event) -> None:
        start = self.clock()
        cancel.wait(seconds)
        self.rested_seconds += min(self.clock() - start, seconds + LOOK_SECONDS)  # any more was a freeze
