"""llama.cpp's llama-bench on the same file and the same workload, at its best settings."""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mobile_llm.apps.bench.speed import Workload, summary
from mobile_llm.device.cpu import usable_cores
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import KVType
from mobile_llm.models.shapes import RandomFile
from mobile_llm.storage import cache_dir
from mobile_llm.weights.gguf_file import GGUFFile

BATCHES = (64, 128, 512)
SPARE_BYTES = 256 << 20  # of the disk
FLAGS = {"flash_attn": "-fa", "n_ubatch": "-ub", "n_threads": "-t"}  # by their names in its JSON


def find_llama_bench(name: str) -> str:
    found = shutil.which(os.path.expanduser(name))
    if found is None:
        problem = "is not a program" if os.sep in name else "is not on the PATH"
        raise MobileLLMError(f"{name} {problem}. Give the path of llama.cpp's llama-bench after --compare.")
    return found


@contextlib.contextmanager
def on_disk(file: GGUFFile) -> Iterator[Path]:
    """Random weights are written out for the time being, always to one name, so a killed run leaves at most one."""
    if not isinstance(file, RandomFile):
        yield file.path
        return
    path = cache_dir() / "bench.gguf"
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    path.unlink(missing_ok=True)
    needed = sum(tensor.nbytes for tensor in file.tensors.values()) + SPARE_BYTES
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise MobileLLMError(
            f"llama-bench needs the weights in a file: {needed // 10**6:,} MB in {path.parent}, "
            f"which has {free // 10**6:,} MB. Free some space, or choose a smaller shape."
        )
    try:
        file.write(path)
        yield path
    finally:
        path.unlink(missing_ok=True)


class Peer:
    """With a count of `threads` it runs on as many, on the CPU. With None it may use its GPU, and chooses a count."""

    def __init__(self, program: str, model: Path, workload: Workload, kv: KVType, threads: int | None) -> None:
        self._workload = workload
        self._command = [program, "-m", os.path.abspath(model), "-o", "json", "-d", str(workload.depth)]
        self._command += ["-ctk", kv, "-ctv", kv, "-ngl", "0" if threads else "999"]
        if "," in self._command[2]:
            raise MobileLLMError(f"llama-bench cannot open a path with a comma in it. Rename or move {model}.")
        flash = [0, 1] if kv == "f16" else [1]  # llama.cpp has a quantised V cache only with flash attention
        batches = sorted({min(batch, workload.prompt) for batch in BATCHES})
        cores = len(usable_cores())
        counts = [threads] if threads else sorted({-(-cores // 2), cores})  # a phone's little cores can hold it back
        self._choices: dict[str, dict[str, Sequence[int]]] = {
            "prefill": {"flash_attn": flash, "n_ubatch": batches, "n_threads": counts},
            "decode": {"flash_attn": flash, "n_threads": counts},
        }
        self._settings: dict[str, dict[str, int]] = {}
        self._build: dict[str, str] = {}

    def tune(self) -> None:
        """Try every combination once, and keep the fastest for prefill and the fastest for decode."""
        for phase, choices in self._choices.items():
            best = max(self._run(phase, choices), key=lambda test: test["speed"])
            self._settings[phase] = {name: best[name] for name in choices}
            self._build = {"build": best["build"], "backends": best["backends"]}

    def speeds(self) -> dict[str, float]:
        """Tokens a second in one run of each phase, after its own warm-up."""
        return {
            phase: self._run(phase, {name: [value] for name, value in settings.items()})[0]["speed"]
            for phase, settings in self._settings.items()
        }

    def figures(self, rounds: list[dict[str, float]], ours: Mapping[str, Any]) -> dict[str, Any]:
        """A ratio is our median over its median."""
        figures: dict[str, Any] = dict(self._build)
        for phase, settings in self._settings.items():
            speed = summary(each[phase] for each in rounds)
            figures[phase] = speed | {"settings": settings, "ratio": ours[phase]["median"] / speed["median"]}
        return figures

    def _run(self, phase: str, choices: Mapping[str, Sequence[int]]) -> list[dict[str, Any]]:
        prompt, tokens = (self._workload.prompt, 0) if phase == "prefill" else (0, self._workload.tokens)
        command = [*self._command, "-r", "1", "-p", str(prompt), "-n", str(tokens)]
        for name, values in choices.items():
            command += [FLAGS[name], ",".join(map(str, values))]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
            cause = next((line for line in lines if "error" in line.lower()), lines[-1])[:200]
            raise MobileLLMError(f"llama-bench failed ({cause}).\nUpdate llama.cpp, or leave out --compare.")
        try:
            tests = [
                {name: int(test[name]) for name in choices}
                | {
                    "speed": float(test["avg_ts"]),
                    "build": str(test["build_commit"]),
                    "backends": str(test["backends"]),
                }
                for test in json.loads(done.stdout)
                if (test["n_prompt"], test["n_gen"], test["n_depth"]) == (prompt, tokens, self._workload.depth)
                and 0 < test["avg_ts"] < float("inf")
            ]
        except (ValueError, TypeError, KeyError):
            tests = []
        if not tests:
            raise MobileLLMError(f"{command[0]} gave no result for the {phase}. Check that it is a recent llama-bench.")
        return tests
