"""`mobile-llm bench --sustained`: generate without a break, and show what heat does to the speed."""

import contextlib
import csv
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mobile_llm.cli import terminal
from mobile_llm.device.clock import running_time
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.readings import Readings

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM

REPLY_TOKENS = 128  # then the context starts afresh, so that a fall in speed is not from its growth
MAX_MINUTES = 24 * 60
IDLE_SECONDS = 40.0  # long enough for a new reading from the slowest sensor
COLUMNS = 32  # with the axis, 40
ROWS = 4
BLOCKS = " ▁▂▃▄▅▆▇█"


class Sample(NamedTuple):
    start: float  # seconds into the run
    end: float
    tokens: int
    rested: float  # seconds of it that the governor spent pacing or pausing
    readings: Readings


def sustained(llm: "LLM", minutes: float, csv_path: Path | None = None, as_json: bool = False) -> dict[str, Any]:
    """Run, print the charts and the figures (or the figures as JSON), and return the figures.

    Ctrl-C or a low battery ends the run early, with a report on what was done. The CSV is written as the run goes.
    """
    if not 0 < minutes <= MAX_MINUTES:
        raise MobileLLMError(f"--sustained cannot be {minutes:g}. Give a number of minutes, up to {MAX_MINUTES}.")
    samples: list[Sample] = []
    ended = "time"
    with csv_rows(csv_path) as write_row:
        idle = idle_watts(llm, min(IDLE_SECONDS, minutes * 15))
        try:
            for sample in measure(llm, minutes * 60):
                samples.append(sample)
                write_row(sample)
                terminal.progress("Generating", int(sample.end), math.ceil(minutes * 60))
        except KeyboardInterrupt:
            if not samples:
                raise
            ended = "interrupted"
    figures = summarise(samples, idle) | {"ended": "battery" if llm.governor.low_battery else ended}
    if as_json:
        terminal.echo_json(figures)
    else:
        terminal.echo("\n".join([*charts(samples), *describe(figures)]))
    return figures


def idle_watts(llm: "LLM", seconds: float) -> float | None:
    """What the phone draws while we do nothing. The reading taken while the model loaded is not used."""
    if llm.governor.sensors.settled(patient=True).watts is None:
        return None
    terminal.notify(f"Measuring the idle draw for {seconds:.0f} s.")
    began, seen = running_time(), []
    while running_time() < began + seconds:
        time.sleep(min(0.5, seconds))
        llm.governor.sensors.latest(eager=True)
        if (watts := llm.governor.sensors.since(began).watts) is not None:
            seen.append(watts)
    return statistics.median(seen) if seen else None


def measure(llm: "LLM", seconds: float) -> Iterator[Sample]:
    """A sample at the first token after each interval, so no token is split between two."""
    interval = min(5.0, seconds / COLUMNS)
    governor = llm.governor
    speculate, llm.speculate = llm.speculate, False  # drafts would measure how repetitive the text is
    llm.generate([0], max_tokens=1).close()  # loads the tokenizer before the clock starts
    began = running_time()
    start, tokens, rested = 0.0, 0, governor.rested_seconds

    def readings() -> Readings:
        """A draw that was read before the run began is the idle one."""
        return replace(governor.readings(), watts=governor.sensors.since(began).watts)

    try:
        while True:
            with llm.generate([0], max_tokens=REPLY_TOKENS, temperature=0, ignore_eos=True) as reply:
                alarm = threading.Timer(began + seconds - running_time(), reply.cancel)  # ends a pause too
                alarm.start()
                try:
                    for _ in reply:
                        tokens += 1
                        if (now := running_time() - began) - start >= interval:
                            yield Sample(start, now, tokens, governor.rested_seconds - rested, readings())
                            start, tokens, rested = now, 0, governor.rested_seconds
                finally:
                    alarm.cancel()
            if (now := running_time() - began) >= seconds or governor.low_battery:
                if not start or now - start >= interval / 2:
                    yield Sample(start, now, tokens, governor.rested_seconds - rested, readings())
                return
    finally:
        llm.speculate = speculate


@contextlib.contextmanager
def csv_rows(path: Path | None) -> Iterator[Callable[[Sample], object]]:
    if path is None:
        yield lambda sample: None
        return
    with open(path, "w", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(["seconds", "tokens", "tokens_per_second", "rested_seconds", *vars(Readings())])

        def write_row(sample: Sample) -> None:
            values = [sample.end, sample.tokens, rate([sample]), sample.rested, *vars(sample.readings).values()]
            writer.writerow([value if value is None else round(value, 3) for value in values])

        yield write_row


def rate(samples: Sequence[Sample]) -> float:
    return sum(sample.tokens for sample in samples) / (samples[-1].end - samples[0].start)


def summarise(samples: Sequence[Sample], idle: float | None) -> dict[str, Any]:
    """The peak is that of the best three samples in a row; the sustained speed is that of the last third."""
    seconds, tokens = samples[-1].end, sum(sample.tokens for sample in samples)
    last = rate([sample for sample in samples if sample.end > seconds * 2 / 3])
    peak = max(last, *(rate(samples[first : first + 3]) for first in range(max(1, len(samples) - 2))))
    temperatures = [t for sample in samples if (t := sample.readings.temperature) is not None]
    charges = [charge for sample in samples if (charge := sample.readings.battery_percent) is not None]

    metered = [(watts, sample) for sample in samples if (watts := sample.readings.watts) is not None]
    joules = None
    if idle is not None and (metered_tokens := sum(sample.tokens for _, sample in metered)):
        joules = sum((watts - idle) * (sample.end - sample.start) for watts, sample in metered) / metered_tokens
    return {
        "seconds": seconds,
        "tokens": tokens,
        "peak_tokens_per_second": peak,
        "sustained_tokens_per_second": last,
        "rested_seconds": sum(sample.rested for sample in samples),
        "highest_temperature": max(temperatures, default=None),
        "battery_used_percent": charges[0] - charges[-1] if charges else None,
        "idle_watts": idle,
        "joules_per_token": joules if joules and joules > 0 else None,
    }


def describe(figures: dict[str, Any]) -> list[str]:
    peak, last = figures["peak_tokens_per_second"], figures["sustained_tokens_per_second"]
    lines = [f"Peak       {peak:.1f} tok/s", f"Sustained  {last:.1f} tok/s" + (f" ({last / peak:.0%})" if peak else "")]
    lines.append(f"Paced      {figures['rested_seconds'] / figures['seconds']:.0%} of the time")
    if figures["joules_per_token"] is None:
        lines.append("Energy     not measured")
    else:
        lines.append(f"Energy     {figures['joules_per_token']:.3g} J a token")
        lines.append(f"           whole phone, less {figures['idle_watts']:.1f} W idle")
    if figures["ended"] != "time":
        lines.append("Ended early: " + ("low battery" if figures["ended"] == "battery" else "interrupted"))
    return lines


def charts(samples: Sequence[Sample]) -> list[str]:
    """Each column is an equal span of time, so a pause shows at its true width."""
    seconds = samples[-1].end
    spans = [(seconds * column / COLUMNS, seconds * (column + 1) / COLUMNS) for column in range(COLUMNS)]
    columns = [[sample for sample in samples if sample.end > low and sample.start < high] for low, high in spans]
    lines = []
    for title, values, low in (
        ("Tokens a second", [rate(column) for column in columns], 0.0),
        ("Temperature, °C", [column[-1].readings.temperature for column in columns], None),
        ("Battery, %", [column[-1].readings.battery_percent for column in columns], None),
    ):
        if any(value is not None for value in values):
            lines += [title, *chart(values, low), f"{'':7}0{seconds / 60:>{COLUMNS - 5}.3g} min", ""]
    return lines


def chart(values: Sequence[float | None], low: float | None) -> list[str]:
    """Bars from `low`, or from a little under the least value. An unknown value has none."""
    known = [value for value in values if value is not None]
    low = math.floor(min(known) - 0.5) if low is None else low
    high = max(known) or 1.0
    eighths = [0 if value is None else round((value - low) / (high - low) * ROWS * 8) for value in values]
    labels = {ROWS - 1: f"{high:.{int(high < 1000)}f}", 0: f"{low:.1f}"}
    return [
        f"{labels.get(row, ''):>6}│" + "".join(BLOCKS[min(8, max(0, height - row * 8))] for height in eighths)
        for row in reversed(range(ROWS))
    ]
