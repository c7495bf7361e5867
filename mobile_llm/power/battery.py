"""The battery: from Termux:API on a phone, and from psutil on a laptop."""

import contextlib
import json
import os
import shutil
import sys

from mobile_llm.device.child import Child, leashed
from mobile_llm.power.readings import TIMEOUT, Readings, SensorError, Source, within


class TermuxBattery(Source):
    name = "termux-battery-status"
    advice = (
        "Run `pkg install termux-api`, install the Termux:API app from the same store as Termux, "
        "open it once, and let it run in the background."
    )

    def __init__(self, timeout: float = TIMEOUT) -> None:
        self.timeout = timeout
        self.child = Child()

    def present(self) -> bool:
        return shutil.which(self.name) is not None

    def read(self) -> Readings:
        try:
            self.child.start(leashed([self.name]))
            return parse_status(self.child.read_until(b"}\n", self.timeout))
        finally:
            self.child.stop()

    def close(self) -> None:
        self.child.close()


def parse_status(output: bytes) -> Readings:
    """Any version of the app: a field may be missing, null, or a number that stands for unknown."""
    try:
        status = json.loads(output)
    except (ValueError, RecursionError):
        status = None
    if not isinstance(status, dict):
        raise SensorError("printed no JSON object" if output.strip() else "printed nothing")

    temperature = status.get("temperature")
    if isinstance(temperature, str):  # 0.51 formats it in the phone's locale, whose digits float() knows
        with contextlib.suppress(ValueError):
            temperature = float(temperature.replace(",", ".").replace("\u066b", "."))

    percent = within(status.get("percentage"), 0, 100)
    level, scale = within(status.get("level"), 0, 1e6), within(status.get("scale"), 1, 1e6)
    if not percent and level is not None and scale:  # an unsupported property can read 0
        percent = within(100 * level / scale, 0, 100)
    if status.get("present") is False:
        percent = None

    plug = str(status.get("plugged"))
    plugged = {"CHARGING": True, "FULL": True, "DISCHARGING": False}.get(str(status.get("status")))
    if plug == "UNPLUGGED" or (plug.startswith("PLUGGED_") and plug != "PLUGGED_-1"):
        plugged = plug != "UNPLUGGED"

    watts = None
    current, millivolts = within(status.get("current"), -2e7, 2e7), within(status.get("voltage"), 2500, 10000)
    if current and millivolts and plugged is False:
        # It should be in µA and negative, but phones differ in both, and a running phone draws more than 20 mA.
        amperes = abs(current) / (1e3 if abs(current) < 20_000 else 1e6)
        watts = within(amperes * millivolts / 1e3, 0.01, 40)
    return Readings(battery_temp=within(temperature, -30, 80), battery_percent=percent, plugged=plugged, watts=watts)


class LaptopBattery(Source):
    name = "laptop battery"
    period = 5.0

    def __init__(self, root: str = "/sys/class/power_supply") -> None:
        self.root = root

    def present(self) -> bool:
        """Spares a desktop the import of psutil."""
        try:
            return sys.platform != "linux" or bool(os.listdir(self.root))
        except OSError:
            return False

    def read(self) -> Readings:
        import psutil

        battery = psutil.sensors_battery()
        if battery is None:
            raise SensorError("no battery")
        return Readings(battery_percent=within(battery.percent, 0, 100), plugged=battery.power_plugged)
