"""The time in each kernel, without a profiling queue, which is not safe on Mali.

Real submissions are recorded, then run again a kernel at a time: all the launches of one name go in one submission.
A launch sent alone would be timed mostly by the waking of threads or of the GPU.
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from mobile_llm.apps.bench.bandwidth import run_seconds
from mobile_llm.apps.bench.speed import Bench
from mobile_llm.compiler.program import Buffer, Groups, Launch, buffers_of
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.runtime.runner import Runner

DECODE_STEPS = 16
EMPTY_SUBMISSIONS = 15

Work = list[tuple[Launch, Groups]]


@dataclass
class Total:
    launches: int = 0
    seconds: float = 0.0
    weight_bytes: int = 0


class Recorder:
    """While entered, it stands between an executable and its runner, and keeps each submission with its inputs."""

    def __init__(self, executable: KernelExecutable) -> None:
        self._executable, self._runner = executable, executable.runner
        self._inputs: dict[Buffer, np.ndarray] = {}
        self._submissions: list[tuple[Work, dict[Buffer, np.ndarray]]] = []

    def __enter__(self) -> Self:
        self._executable.use_runner(cast(Runner, self))
        return self

    def __exit__(self, *_: object) -> None:
        self._executable.use_runner(self._runner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def write(self, buffer: Buffer, values: np.ndarray, start: int = 0) -> None:
        if buffer.role == "input":
            self._inputs[buffer] = values
        self._runner.write(buffer, values, start)

    def prepare(self, work: Work) -> tuple[Work, Any]:
        return work, self._runner.prepare(work)

    def start(self, prepared: tuple[Work, Any]) -> None:
        self._submissions.append((prepared[0], dict(self._inputs)))
        self._runner.start(prepared[1])

    def replay(self, repeats: int) -> dict[str, Any]:
        """For one of `repeats` like pieces of work, the slowest kernel first. It spoils the executable's state."""
        empty = statistics.median(self._seconds([], self._inputs) for _ in range(EMPTY_SUBMISSIONS))
        totals: dict[str, Total] = defaultdict(Total)
        for work, inputs in self._submissions:
            for name in dict.fromkeys(launch.kernel.name for launch, _ in work):
                own, total = [each for each in work if each[0].kernel.name == name], totals[name]
                total.seconds += self._seconds(own, inputs) - empty
                total.launches += len(own)
                if name.startswith("matvec") and "routed" not in name:  # which reads only some of its weights
                    buffers = buffers_of(launch for launch, _ in own)
                    total.weight_bytes += sum(buffer.nbytes for buffer in buffers if buffer.role == "weights")
        kernels = [
            {
                "name": name,
                "launches": total.launches // repeats,
                "seconds": max(total.seconds, 0.0) / repeats,
                "gb_per_s": total.weight_bytes / total.seconds / 1e9
                if total.weight_bytes * total.seconds > 0
                else None,
            }
            for name, total in sorted(totals.items(), key=lambda item: -item[1].seconds)
        ]
        return {"empty_submission_seconds": empty, "kernels": kernels}

    def _seconds(self, work: Work, inputs: dict[Buffer, np.ndarray]) -> float:
        for buffer, values in inputs.items():  # a GPU's last for one submission
            self._runner.write(buffer, values)
        return run_seconds(self._runner, self._runner.prepare(work))


def profile(bench: Bench) -> dict[str, Any]:
    """For the whole prompt, and for one decoded token. The model is closed afterwards."""
    executable, steps = bench.llm.executable, min(bench.workload.tokens, DECODE_STEPS)
    assert isinstance(executable, KernelExecutable)
    prefill, decode = Recorder(executable), Recorder(executable)
    with bench:
        bench.prefill(prefill)
        bench.decode(steps, decode)
        return {"prefill": prefill.replay(1), "decode": decode.replay(steps)}
