"""A model's speed through the real generator, beside the read bandwidth of the device that it runs on."""

import contextlib
import statistics
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np

from mobile_llm.apps.bench.bandwidth import Bandwidth
from mobile_llm.engine.llm import LLM
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph, KVType
from mobile_llm.runtime.expert_cache import Traffic
from mobile_llm.runtime.kernel_executable import KernelExecutable

WARM_UP_TOKENS = 4
LONGEST_PROBE = 1.0  # seconds; up to this, the bandwidth is measured for as long as the decoding took


@dataclass(frozen=True)
class Workload:
    """Prefill and decode each begin with exactly `depth` tokens held, as in llama-bench."""

    prompt: int
    tokens: int
    depth: int

    @property
    def context(self) -> int:
        return self.depth + max(self.prompt, self.tokens) + 1


@dataclass(frozen=True)
class Round:
    prefill_seconds: float  # up to the first token
    decode_seconds: float
    bandwidth: float | None  # bytes a second
    traffic: Traffic | None = None  # of the decode, if experts stream


class Bench:
    """Times one model. `close` frees its memory, and the next use loads it again."""

    def __init__(self, open_llm: Callable[[], LLM], workload: Workload) -> None:
        self.workload, self._open_llm = workload, open_llm
        self._opened = contextlib.ExitStack()
        self._llm: LLM | None = None
        self._bandwidth: Bandwidth | None = None
        self._warm = False

    @property
    def llm(self) -> LLM:
        if self._llm is None:
            self._llm = llm = self._opened.enter_context(self._open_llm())
            llm.speculate, llm.progress = False, None
            self._executable = llm.executable
            self._ids = np.random.default_rng(0).integers(llm.vocabulary, size=self.workload.context).tolist()
        return self._llm

    def round(self) -> Round:
        if not self._warm:
            self._bandwidth = self._open_bandwidth()
            self.prefill()
            self.decode(min(self.workload.tokens, WARM_UP_TOKENS))
            self._warm = True
        executable = self.llm.executable
        experts = executable.experts if isinstance(executable, KernelExecutable) else None
        traffic = Traffic() if experts else None
        prefill, decode = (
            self.prefill(),
            self.decode(self.workload.tokens, experts.counting(traffic) if experts and traffic else None),
        )
        bandwidth = self._bandwidth.measure(min(decode, LONGEST_PROBE)) if self._bandwidth else None
        return Round(prefill, decode, bandwidth, traffic)

    def prefill(self, within: contextlib.AbstractContextManager[object] | None = None) -> float:
        """Seconds to read the prompt and sample a token. `within` is entered for just the part that is timed."""
        return self._timed(self.workload.prompt, 1, within)

    def decode(self, steps: int, within: contextlib.AbstractContextManager[object] | None = None) -> float:
        """Seconds for that many steps of one token, the first at position `depth`."""
        return self._timed(1, steps, within)

    def close(self) -> None:
        self._llm, self._bandwidth, self._warm = None, None, False
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_bandwidth(self) -> Bandwidth | None:
        try:
            bandwidth = Bandwidth.beside(self.llm.executable)
        except MobileLLMError as error:
            self.llm.notify(f"The bandwidth could not be measured: {str(error).rstrip('.')}.")
            return None
        return bandwidth and self._opened.enter_context(bandwidth)

    def _timed(self, read: int, sampled: int, within: contextlib.AbstractContextManager[object] | None) -> float:
        llm, depth = self.llm, self.workload.depth
        llm.scheduler.forget(keep=self._ids[:depth])
        if depth:
            llm.generate(self._ids[:depth], max_tokens=0).read()
        llm.governor.sensors.settled()  # or the reply would wait for a reading, on the clock
        rested = llm.governor.rested_seconds
        reply = llm.generate(self._ids[: depth + read], max_tokens=sampled, ignore_eos=True, seed=0)
        with within or contextlib.nullcontext():
            reply.read()
        if llm.executable is not self._executable:
            raise MobileLLMError("The device failed during the benchmark. `mobile-llm doctor` may show why.")
        if llm.governor.low_battery:
            raise MobileLLMError("The battery is too low for a benchmark. Plug in, or lower --min-battery.")
        assert (reply.cached_tokens, reply.generated_tokens) == (depth, sampled)
        return reply.prefill_seconds + reply.decode_seconds - (llm.governor.rested_seconds - rested)


def summary(values: Iterable[float]) -> dict[str, Any]:
    runs = list(values)
    return {"median": statistics.median(runs), "min": min(runs), "max": max(runs), "runs": runs}


def figures(rounds: list[Round], workload: Workload, token_bytes: int) -> dict[str, Any]:
    decode = summary(workload.tokens / each.decode_seconds for each in rounds)
    speed = decode["median"] * token_bytes / 1e9
    readings = [each.bandwidth / 1e9 for each in rounds if each.bandwidth]
    bandwidth = summary(readings) if readings else None
    # A device's speed drifts, so each decode is set against the reading that followed it.
    shares = [workload.tokens * token_bytes / each.decode_seconds / each.bandwidth for each in rounds if each.bandwidth]
    return {
        "prefill": summary(workload.prompt / each.prefill_seconds for each in rounds),
        "decode": decode,
        "first_token_seconds": summary(each.prefill_seconds for each in rounds),
        "gb_per_s": speed,
        "bandwidth_gb_per_s": bandwidth,
        "share_of_bandwidth": statistics.median(shares) if shares else None,
        "streaming": streaming([each.traffic for each in rounds if each.traffic], workload.tokens),
    }


def streaming(rounds: list[Traffic], tokens: int) -> dict[str, float] | None:
    if not rounds:
        return None
    hits, misses, nbytes, seconds = map(sum, zip(*map(astuple, rounds), strict=True))
    return {
        "hits": hits / (hits + misses),
        "bytes_read": nbytes / len(rounds) / tokens,
        "gb_per_s": nbytes / (seconds or 1) / 1e9,
    }


def weight_bytes(graph: Graph) -> int:
    """What one token reads of the weights, as the file stores them: of an embedding table, only its own row."""
    return sum(op.weight_bytes for op in graph.ops)


def state_bytes(graph: Graph, kv: KVType, workload: Workload) -> int:
    """The live KV cache and the recurrent state, each counted once, on average over the decode steps."""
    lengths = range(workload.depth + 1, workload.depth + workload.tokens + 1)
    return round(sum(state.bytes_read(length, kv) for state in graph.states for length in lengths) / len(lengths))
