"""Background reading of every source. A read starts only when somebody asks, so an idle program polls nothing."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mobile_llm.device.android import on_android
from mobile_llm.power.athermal import AThermal
from mobile_llm.power.battery import LaptopBattery, TermuxBattery
from mobile_llm.power.readings import TIMEOUT, Readings, SensorError, Source, merge
from mobile_llm.power.zones import ThermalZones

FIRST_WAIT = 1.0  # seconds from the start of a source's first read, during which a reply waits for it
QUICK = 0.25  # later on, only a source that answers within this is waited for
LONGEST_PERIOD = 30.0
LONGEST_RETRY = 600.0


def all_sources() -> list[Source]:
    if on_android():
        return [TermuxBattery(), AThermal(), ThermalZones()]
    # A Linux distribution under proot does not look like Android, but may reach Android's sensors.
    return [*(source for source in (TermuxBattery(), AThermal()) if source.present()), ThermalZones(), LaptopBattery()]


class Poller:
    """One source, with at most one read in flight."""

    def __init__(self, source: Source, clock: Callable[[], float]) -> None:
        self.source, self.clock = source, clock
        self.last = (-math.inf, Readings())  # the time and the readings, replaced as one
        self.started = self.ended = -math.inf
        self.latency: float | None = None
        self.failures = 0
        self.problem = "" if source.present() else "not found"
        self.absent = bool(self.problem)
        self.thread: threading.Thread | None = None

    def poll(self, now: float, eager: bool) -> None:
        if self.absent or (self.thread and self.thread.is_alive()):
            return
        if self.failures:
            period = min(LONGEST_RETRY, 5.0 * 2 ** min(self.failures - 1, 10))
        else:  # a costly source is read seldom: for 2% of the time, or 10% when no tokens are being made
            period = min(LONGEST_PERIOD, (self.latency or 0) * (10 if eager else 50))
        if now - self.ended >= max(period, self.source.period):
            self.started = now
            self.thread = threading.Thread(target=self.read, name=self.source.name, daemon=True)
            self.thread.start()

    def read(self) -> None:
        try:
            readings = self.source.read()
            if not readings.known():
                raise SensorError("gave no usable value")
            self.last, self.failures, self.problem = (self.clock(), readings), 0, ""
        except Exception as error:  # no fault of a sensor may reach a reply; `doctor` shows it
            self.failures += 1
            self.problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
        self.ended = self.clock()
        self.latency = self.ended - self.started

    def fresh(self, now: float) -> Readings | None:
        taken, readings = self.last
        return readings if now - taken <= self.source.max_age else None

    def patience(self) -> float:
        """How long after its start the read in flight is worth waiting for."""
        if self.latency is None:
            return FIRST_WAIT
        return QUICK if self.latency < QUICK and not self.failures else 0.0


@dataclass(frozen=True)
class SensorReport:
    name: str
    works: bool
    detail: str  # the readings in words, or what went wrong
    advice: str  # how to make it work; empty if it does
    readings: dict[str, Any]


class Sensors:
    def __init__(self, sources: Sequence[Source] | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.pollers = [Poller(source, clock) for source in (all_sources() if sources is None else sources)]
        self.clock = clock
        self.lock = threading.Lock()
        self.merged: tuple[list[Readings | None], Readings] = ([], Readings())
        self.finalizer = weakref.finalize(self, close_all, self.pollers)  # runs at exit too

    def latest(self, eager: bool = False) -> Readings:
        """What is known now. Starts the reads that are due, and waits for none."""
        with self.lock:
            now = self.clock()
            if self.finalizer.alive:
                for poller in self.pollers:
                    poller.poll(now, eager)
            parts = [poller.fresh(now) for poller in self.pollers]
            if parts != self.merged[0]:
                self.merged = parts, merge(part for part in parts if part)
            return self.merged[1]

    def settled(self, patient: bool = False) -> Readings:
        """As `latest`, after a short wait for sources with nothing fresh. `patient` waits until they time out."""
        self.latest()
        for poller in self.pollers:
            if poller.thread and poller.fresh(self.clock()) is None:
                patience = TIMEOUT + 1 if patient else poller.patience()
                poller.thread.join(max(0.0, poller.started + patience - self.clock()))
        return self.latest()

    def retry_hung(self) -> None:
        """Let a source whose read timed out be read again at once. Termux:API hangs now and then."""
        for poller in self.pollers:
            if poller.failures and (poller.latency or 0) >= TIMEOUT:
                poller.ended = -math.inf

    def since(self, moment: float) -> Readings:
        """The readings that arrived after this time on the clock and are not stale."""
        now = self.clock()
        return merge(part for poller in self.pollers if poller.last[0] > moment and (part := poller.fresh(now)))

    def has_given(self, name: str) -> bool:
        """Whether this field is in any source's last reading, however old."""
        return any(name in poller.last[1].known() for poller in self.pollers)

    def report(self) -> list[SensorReport]:
        self.settled(patient=True)
        reports = []
        for poller in self.pollers:
            source, readings = poller.source, poller.fresh(self.clock())
            if readings:
                reports.append(SensorReport(source.name, True, readings.describe(), "", readings.known()))
            else:
                reports.append(SensorReport(source.name, False, poller.problem or "no answer", source.advice, {}))
        return reports

    def close(self) -> None:
        with self.lock:
            self.finalizer()


def close_all(pollers: list[Poller]) -> None:
    for poller in pollers:
        poller.source.close()


def sensor_report() -> list[SensorReport]:
    """Try every source once. Takes as long as the slowest, which is about 10 s if one hangs."""
    sensors = Sensors()
    try:
        return sensors.report()
    finally:
        sensors.close()
