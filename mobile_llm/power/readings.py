"""What the sensors say, and the shape of a source of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

STATUS_NAMES = ("none", "light", "moderate", "severe", "critical", "emergency", "shutdown")
MODERATE, SEVERE = 2, 3
TIMEOUT = 10.0  # seconds for a source's command


@dataclass(frozen=True)
class Readings:
    """None is unknown. Temperatures are in Celsius."""

    battery_temp: float | None = None
    skin_temp: float | None = None
    chip_temp: float | None = None
    thermal_status: int | None = None  # Android's: an index into STATUS_NAMES
    headroom: float | None = None  # Android's: higher is hotter, and 1.0 is where the status turns severe
    battery_percent: float | None = None
    plugged: bool | None = None
    watts: float | None = None  # what the whole phone draws from its battery; unknown when plugged in

    @property
    def temperature(self) -> float | None:
        """The one to show: the battery's, or else the skin's, or else the chip's."""
        return next((t for t in (self.battery_temp, self.skin_temp, self.chip_temp) if t is not None), None)

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def summary(self) -> str:
        """For a status line: "38°C 76%", with a "+" when plugged in. Empty if nothing is known."""
        heat = "" if self.temperature is None else f"{self.temperature:.0f}°C"
        charge = "" if self.battery_percent is None else f"{self.battery_percent:.0f}%{'+' if self.plugged else ''}"
        return f"{heat} {charge}".strip()

    def describe(self) -> str:
        """All that is known, in words."""
        words = {
            "battery_temp": "battery {:.1f}°C".format,
            "skin_temp": "skin {:.1f}°C".format,
            "chip_temp": "chip {:.0f}°C".format,
            "thermal_status": lambda status: f"status {STATUS_NAMES[status]}",
            "headroom": "headroom {:.2f}".format,
            "battery_percent": "{:.0f}%".format,
            "plugged": lambda plugged: "plugged in" if plugged else "unplugged",
            "watts": "{:.1f} W".format,
        }
        return ", ".join(words[name](value) for name, value in self.known().items())


def merge(parts: Iterable[Readings]) -> Readings:
    """Where two sources differ, the hotter temperature holds, and otherwise the earlier source."""
    values: dict[str, Any] = {}
    for part in parts:
        for name, value in part.known().items():
            if name not in values or (name.endswith("_temp") and value > values[name]):
                values[name] = value
    return Readings(**values)


def within(value: object, low: float, high: float) -> float | None:
    """The value if it is a number in this range. NaN is in no range."""
    if isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high:
        return float(value)
    return None


class SensorError(Exception):
    """Why a source gave nothing, in a few words."""


class Source:
    """One way to get readings. Only `read` may block, and it is never called on the caller's thread."""

    name: str
    advice = ""  # how to make it work
    period = 2.0  # the fewest seconds between reads
    max_age = 90.0  # a reading older than this is unknown

    def present(self) -> bool:
        """False if a read is sure to fail, so that no thread is started for it."""
        return True

    def read(self) -> Readings:
        raise NotImplementedError

    def close(self) -> None:
        """End any process, and with it a read in progress. None is started afterwards."""
