"""What `mobile-llm bench` ran on, and its figures for a narrow screen and for the table in the docs."""

import platform
import re
import subprocess
import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from gguf import LlamaFileType

from mobile_llm.apps.bench.llama_bench import FLAGS
from mobile_llm.cli import terminal
from mobile_llm.device import cpu
from mobile_llm.device.routes import on_android
from mobile_llm.models.shapes import RandomFile
from mobile_llm.runtime.cpu_runner import CPURunner
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.gpu_runner import GPURunner
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.weights.gguf_file import GGUFFile

Report = dict[str, Any]
WIDTH = 40
COLUMNS = (
    *("Phone", "Device", "Driver", "Kernels", "Model", "Type", "Test"),
    *("Prefill", "Decode", "First token", "GB/s", "Of bandwidth", "llama.cpp", "Version"),
)
PHONE_PROPERTIES = ("ro.product.manufacturer", "ro.product.model", "ro.soc.model")  # none is the owner's own


def describe_model(file: GGUFFile) -> Report:
    """The file's name without its folder, and the name of its mix, or else of the type that has the most bytes."""
    name = file.path.stem
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    mixes = {str(each.value): each.name.partition("_")[2] for each in LlamaFileType}
    type = mixes.get(str(file.metadata.get("general.file_type"))) or max(sizes, key=sizes.__getitem__)
    if isinstance(file, RandomFile):
        name, _, type = name.rpartition("-")
    return {"version": version("mobile-llm"), "machine": machine_name(), "model": name, "type": type}


def describe_path(executable: Executable) -> Report:
    """`threads` is None on a GPU."""
    device, driver, kernels = "CPU", "NumPy", None
    threads: int | None = len(cpu.usable_cores())
    if isinstance(executable, KernelExecutable):
        runner, kernels = executable.runner, executable.config.label
        if isinstance(runner, GPURunner):
            device, driver = runner.profile.title, runner.profile.compiler or runner.profile.driver
            threads = None if runner.profile.is_gpu else runner.profile.compute_units
        elif isinstance(runner, CPURunner):
            driver, threads = "clang", runner.threads
    return {
        "backend": executable.info.backend,
        "device": device,
        "driver": driver,
        "kernels": kernels,
        "threads": threads,
    }


def machine_name() -> str:
    """A phone's maker, model and chip; elsewhere the processor."""
    try:
        if on_android():
            asked = (["getprop", name] for name in PHONE_PROPERTIES)
            text = " ".join(subprocess.check_output(each, text=True, errors="replace", timeout=5) for each in asked)
        else:
            text = "".join(re.findall(r"^model name\s*:(.*)", cpu.CPUINFO.read_text(), re.MULTILINE)[:1])
    except (OSError, subprocess.SubprocessError):
        text = ""
    return " ".join(text.split()) or platform.machine()


def lines(report: Report) -> Iterator[str]:
    depth, tokens, bandwidth = report["depth"], report["tokens"], report["bandwidth_gb_per_s"]
    yield from wrapped(f"{report['model']}, {report['type']}")
    yield from wrapped(f"{report['machine']}: {device(report)}, {report['driver']}")
    yield from wrapped(f"Kernels {report['kernels'] or 'none'}, KV {report['kv']}")
    yield from wrapped(f"Prefill of {report['prompt']} at depth {depth}")
    yield from wrapped(f"Decode of {tokens} at depth {depth} to {depth + tokens - 1}")
    yield f"\n{'':12}{'median':>6}{'range':>22}"
    yield spread("Prefill", report["prefill"], "tok/s")
    yield spread("Decode", report["decode"], "tok/s")
    yield spread("First token", report["first_token_seconds"], "s")
    if bandwidth:
        yield spread("Bandwidth", bandwidth, "GB/s")
    share = f", {report['share_of_bandwidth']:.0%} of that" if bandwidth else ""
    yield f"{'Decode reads':12}{number(report['gb_per_s']):>6} GB/s{share}"
    yield f"{'A token is':12}{number(sum(report['token_bytes'].values()) / 1e6):>6} MB"
    if streaming := report["streaming"]:
        yield f"{'Expert hits':12}{streaming['hits']:>6.0%}"
        read, speed = number(streaming["bytes_read"] / 1e6), number(streaming["gb_per_s"])
        yield f"{'From storage':12}{read:>6} MB, at {speed} GB/s"
    if drafts := report["drafts"]:
        yield from ["", *wrapped(f"Drafts by {drafts['drafter']}"), f"{'':12}{'tok/s':>6}{'gain':>10}{'accepted':>12}"]
        for task, own in drafts["tasks"].items():
            yield f"{task.title():12}{number(own['decode']):>6}{own['gain']:>9.2f}×{own['acceptance']:>12.0%}"
    if peer := report.get("llama_bench"):
        yield ""
        yield from wrapped(f"llama.cpp {peer['build']} ({peer['backends']})")
        for phase in ("prefill", "decode"):
            yield spread(phase.title(), peer[phase], "tok/s")
            yield "  " + " ".join(f"{FLAGS[name]} {value}" for name, value in peer[phase]["settings"].items())
        yield f"Ratio: prefill {peer['prefill']['ratio']:.2f}×, decode {peer['decode']['ratio']:.2f}×"
    if profile := report.get("profile"):
        yield from kernel_lines("Decode, a token", profile["decode"], 1 / report["decode"]["median"])
        yield from kernel_lines("Prefill, the prompt", profile["prefill"], report["first_token_seconds"]["median"])
    yield f"\nFor the table in docs/bench.md:\n{row(report)}"


def kernel_lines(title: str, profile: Report, whole_seconds: float) -> Iterator[str]:
    total = sum(kernel["seconds"] for kernel in profile["kernels"])
    yield f"\n{title:23}{'ms':>7}{'%':>4}{'GB/s':>6}"
    for kernel in profile["kernels"]:
        name, speed = kernel["name"], number(kernel["gb_per_s"]) if kernel["gb_per_s"] else ""
        if len(name) > 23:
            yield name
            name = ""
        yield f"{name:23}{number(kernel['seconds'] * 1e3):>7}{kernel['seconds'] * 100 / (total or 1):4.0f}{speed:>6}"
    yield f"{'Sum':23}{number(total * 1e3):>7}"
    yield f"{'In an ordinary run':23}{number(whole_seconds * 1e3):>7}"


def row(report: Report) -> str:
    """One line of Markdown, with a cell for each of COLUMNS."""
    test = f"p{report['prompt']} n{report['tokens']} d{report['depth']} {report['kv']}"
    share, peer = report["share_of_bandwidth"], report.get("llama_bench")
    speeds = " / ".join(number(peer[phase]["median"]) for phase in ("prefill", "decode")) if peer else ""
    cells = [report["machine"], device(report), report["driver"], report["kernels"], report["model"], report["type"]]
    cells += [test, number(report["prefill"]["median"]), number(report["decode"]["median"])]
    cells += [f"{number(report['first_token_seconds']['median'])} s", number(report["gb_per_s"])]
    cells += [share and f"{share:.0%}", peer and f"{speeds} ({peer['backends']}, {peer['build']})", report["version"]]
    escaped = (re.sub(r"[\\|<>\[\]`*&~]", r"\\\g<0>", one_line(cell or "-")) for cell in cells)
    return f"| {' | '.join(escaped)} |"


def device(report: Report) -> str:
    threads = report["threads"]
    return report["device"] + (f", {threads} thread{'s' * (threads > 1)}" if threads else "")


def spread(label: str, values: Report, unit: str) -> str:
    return f"{label:12}{number(values['median']):>6} {unit:6}{number(values['min']) + '-' + number(values['max']):>15}"


def number(value: float) -> str:
    """Three figures, or all those before the point; never more than three after it."""
    return f"{value:.{sum(value < limit for limit in (99.95, 9.995, 0.9995))}f}"


def one_line(text: str) -> str:
    return " ".join(terminal.clean(text).split())


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(one_line(text), WIDTH, subsequent_indent="  ")
