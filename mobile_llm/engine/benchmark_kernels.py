"""The time in each kernel. Launches run one at a time, since a profiling queue is not safe on Mali."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from mobile_llm.backends.bandwidth import run_seconds
from mobile_llm.backends.kernel_backend import KernelBackend
from mobile_llm.backends.program import Buffer, Groups, Launch
from mobile_llm.backends.runner import Runner
from mobile_llm.engine.benchmark import Bench

DECODE_STEPS = 16
EMPTY_SUBMISSIONS = 9  # after each real one


@dataclass
class Total:
    launches: int = 0
    seconds: float = 0.0
    weight_bytes: int = 0


class Stopwatch:
    """While it is entered, it stands between a backend and its runner, and splits up every submission."""

    def __init__(self, backend: KernelBackend) -> None:
        self._backend, self._runner = backend, backend.runner
        self._inputs: dict[Buffer, np.ndarray] = {}
        self._totals: dict[str, Total] = defaultdict(Total)
        self._empty: list[float] = []

    def __enter__(self) -> Self:
        self._attach(cast(Runner, self))
        return self

    def __exit__(self, *_: object) -> None:
        self._attach(self._runner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def write(self, buffer: Buffer, values: np.ndarray) -> None:
        if buffer.role == "input":
            self._inputs[buffer] = values
        self._runner.write(buffer, values)

    def prepare(self, work: list[tuple[Launch, Groups]]) -> list[tuple[Launch, Any]]:
        return [(launch, self._runner.prepare([(launch, groups)])) for launch, groups in work]

    def start(self, prepared: list[tuple[Launch, Any]]) -> None:
        for launch, alone in prepared:
            buffers = [argument for argument in launch.arguments if isinstance(argument, Buffer)]
            for buffer in self._inputs.keys() & buffers:  # a GPU's inputs last for one submission
                self._runner.write(buffer, self._inputs[buffer])
            total = self._totals[launch.kernel.name]
            total.seconds += run_seconds(self._runner, alone)
            total.launches += 1
            if launch.kernel.name.startswith("matvec"):
                total.weight_bytes += sum(buffer.nbytes for buffer in set(buffers) if buffer.role == "weights")
        nothing = self._runner.prepare([])
        self._empty += [run_seconds(self._runner, nothing) for _ in range(EMPTY_SUBMISSIONS)]

    def report(self, repeats: int) -> dict[str, Any]:
        """For one of `repeats` like pieces of work, the slowest kernel first."""
        empty, kernels = statistics.median(self._empty), list[dict[str, Any]]()
        for name, total in self._totals.items():
            seconds = max(total.seconds - total.launches * empty, 0.0)
            speed = total.weight_bytes / seconds / 1e9 if total.weight_bytes and seconds else None
            kernels.append(
                {"name": name, "launches": total.launches // repeats, "seconds": seconds / repeats, "gb_per_s": speed}
            )
        return {"empty_submission_seconds": empty, "kernels": sorted(kernels, key=lambda each: -each["seconds"])}

    def _attach(self, runner: Runner) -> None:
        self._backend.runner = runner
        self._backend._prepared.clear()


def profile(bench: Bench) -> dict[str, Any]:
    """For one decoded token, and for the whole prompt."""
    backend, steps = bench.llm.backend, min(bench.workload.tokens, DECODE_STEPS)
    assert isinstance(backend, KernelBackend)
    prefill, decode = Stopwatch(backend), Stopwatch(backend)
    bench.prefill(prefill)
    bench.decode(steps, decode)
    return {"prefill": prefill.report(1), "decode": decode.report(steps)}
