"""The kernel's thermal zones. Only known names count: some zones hold a current or a percentage."""

import os
import re
from pathlib import Path

from mobile_llm.power.readings import Readings, SensorError, Source, within

# Field -> the zones' `type` in lower case, and the hottest value to believe.
KINDS = {
    "battery_temp": (r"battery|bms|batt[-_]therm(-adc|-usr)?|mtktsbattery", 80),
    "skin_temp": (r"(virtual-)?skin|(skin|skin-msm|quiet|case)[-_]therm(-adc|-usr)?", 80),
    "chip_temp": (
        r"(cpu|gpu)(ss)?([-_]?\d+)*(-usr|[-_]thermal)?|tsens_tz_sensor\d+|mtktscpu|big|mid|little|g3d|x86_pkg_temp",
        125,
    ),
}


class ThermalZones(Source):
    name = "thermal zones"  # there is no advice: where a system lacks or hides them, no setting changes that
    max_age = 60.0

    def __init__(self, root: str = "/sys/class/thermal") -> None:
        self.root = Path(root)
        self.zones: list[tuple[str, Path]] = []

    def present(self) -> bool:
        return os.path.isdir(self.root)

    def read(self) -> Readings:
        self.zones = self.zones or self.find()
        hottest: dict[str, float] = {}
        for field, path in self.zones:
            try:
                value = within(celsius(int(path.read_bytes())), 1, KINDS[field][1])
            except (OSError, ValueError):  # a sensor that is switched off
                continue
            if value is not None:
                hottest[field] = max(value, hottest.get(field, value))
        return Readings(hottest.get("battery_temp"), hottest.get("skin_temp"), hottest.get("chip_temp"))

    def find(self) -> list[tuple[str, Path]]:
        zones = []
        for folder in self.root.iterdir():
            try:
                name = (folder / "type").read_text("ascii").strip().lower()
            except (OSError, ValueError):
                continue
            zones += [(field, folder / "temp") for field, (names, _) in KINDS.items() if re.fullmatch(names, name)]
        if not zones:
            raise SensorError("none has a known name")
        return zones


def celsius(raw: int) -> float:
    """Thousandths of a degree as a rule, but tenths and whole degrees occur."""
    return raw / (1000 if raw >= 1000 else 10 if raw > 125 else 1)
