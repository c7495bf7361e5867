"""`doctor --report`: the check and a short benchmark, as one block of Markdown to paste into an issue."""

import shutil
from collections.abc import Iterator
from typing import Any

from mobile_llm.apps.bench.speed import Workload
from mobile_llm.cli import bench, bench_report
from mobile_llm.errors import MobileLLMError

Report = dict[str, Any]
WORKLOAD = Workload(prompt=256, tokens=32, depth=0)
ROUNDS = 3
SHAPE = "360M"  # random weights: there is nothing to download, and every phone's report is of the same work


def benchmarks(model: str | None, flags: dict[str, Any], has_gpu: bool) -> list[Report]:
    """Of the CPU and of the GPU, unless one device was asked for. One that fails has its "error"."""
    asked = flags["device"] not in (None, "auto")
    devices = [flags["device"]] if asked else ["cpu", *["gpu"] * has_gpu]
    own = {"compare": shutil.which("llama-bench"), "type": None, "profile": False, "repeat": ROUNDS, "power": "fast"}
    own["context"] = WORKLOAD.context
    results = []
    for device in devices:
        kernels = flags["kernels"] if asked or (flags["kernels"] == "cpu") == (device == "cpu") else None
        try:
            result = bench.measure(model or SHAPE, WORKLOAD, flags | own | {"device": device, "kernels": kernels})
        except MobileLLMError as error:
            results.append({"device": device, "error": str(error)})
        else:
            results.append(result | {"row": bench_report.row(result)})
    return results


def block(check_lines: list[str], results: list[Report]) -> Iterator[str]:
    """Indented, the check is a code block whatever a driver's messages hold."""
    rows = [result["row"] for result in results if "row" in result]
    if rows:
        yield f"| {' | '.join(bench_report.COLUMNS)} |\n{'|---' * len(bench_report.COLUMNS)}|"
        yield from (*rows, "")
    failures = [f"No benchmark on the {each['device'].upper()}: {each['error']}" for each in results if "error" in each]
    yield from (f"    {line}".rstrip() for line in "\n".join([*failures, *check_lines]).split("\n"))
