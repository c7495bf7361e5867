"""`mobile-llm doctor`: what this machine offers and what is chosen, for pasting into a report."""

import contextlib
import dataclasses
import platform
import shutil
import sys
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mobile_llm.cli import options, terminal

if TYPE_CHECKING:
    from mobile_llm.selection.request import Request

Report = dict[str, Any]
PHONE_COLUMNS = 40


@click.command()
@click.argument("model", required=False)
@click.option("--report", "to_paste", is_flag=True, help="Benchmark the CPU and GPU too, and print one block to paste.")
@options.device_options
@click.option(
    "--dump-kernels",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write the source of every kernel that was built.",
)
@options.json_option
def command(model: str | None, folder: Path | None, as_json: bool, to_paste: bool, **flags: Any) -> None:
    """Check the GPU driver, the kernels and the sensors. The report holds nothing personal.

    The kernels are those of MODEL, or without one those of a small Q4_0 model. No weights are loaded.
    """
    from concurrent.futures import ThreadPoolExecutor

    from mobile_llm.apps import diagnosis, kernel_dump
    from mobile_llm.power.sensors import sensor_report
    from mobile_llm.selection.effort import Effort
    from mobile_llm.selection.selector import Selector

    with request_for(model, flags) as request, ThreadPoolExecutor(1) as pool:
        sensors = pool.submit(sensor_report)
        selector = Selector(request, Effort(terminal.progress, tuning_seconds=0), afresh=True)
        report: Report = {"system": system(), "cpu": diagnosis.machine()}
        report["routes"] = diagnosis.driver_routes(terminal.progress)
        report |= {"devices": diagnosis.devices(selector), **diagnosis.decide(selector)}
        if folder:
            kernel_dump.dump_kernels(selector.programs, folder)
        report["bytes_per_second"] = diagnosis.memory_speeds(selector)
        report["sensors"] = [dataclasses.asdict(sensor) for sensor in sensors.result()]
    if to_paste:
        from mobile_llm.cli import phone_report

        has_gpu = any(profile.is_gpu for profile in selector.found_profiles)
        report["benchmarks"] = phone_report.benchmarks(model, flags, has_gpu)
    report = impersonal(report)
    if as_json:
        terminal.echo_json(report)
    elif to_paste:
        checked = [*verdict_lines(report), "", *detail_lines(report, every_kernel=False)]
        terminal.echo("\n".join(phone_report.block(checked, report["benchmarks"])))
    else:
        show(report)


@contextlib.contextmanager
def request_for(model: str | None, flags: dict[str, Any]) -> Iterator["Request"]:
    """What `LLM` would ask for with these flags."""
    from mobile_llm import models
    from mobile_llm.engine import supported
    from mobile_llm.engine.loading import default_context
    from mobile_llm.models.shapes import RandomFile
    from mobile_llm.selection.exact_paths import with_exact_paths
    from mobile_llm.selection.request import Request
    from mobile_llm.selection.streaming import within_memory
    from mobile_llm.weights.gguf_file import GGUFFile

    with GGUFFile(supported.fetch(model, terminal.progress)) if model else RandomFile("360M") as file:
        loaded = models.load(file, flags["context"])
        defaults: Report = {"device": "auto", "kernels": None, "kv": "f16"}
        defaults["context"] = default_context(loaded)
        graph = with_exact_paths(loaded.graph, file.identity)
        yield within_memory(Request(graph, **defaults | options.given(flags, options.DEVICE)))


def system() -> dict[str, str]:
    from mobile_llm.cli.bench_report import machine_name

    versions = {
        "machine": machine_name(),
        "python": f"{platform.python_version()} ({sys.platform}, {platform.machine()})",
    }
    for package in ("mobile-llm", "numpy", "pyopencl"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def impersonal(value: Any) -> Any:
    """Messages from loaders and compilers may name files in the user's folders."""
    if isinstance(value, dict):
        return {key: impersonal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [impersonal(item) for item in value]
    if not isinstance(value, str):
        return value
    from mobile_llm import storage

    folders = {storage.cache_dir(): "<cache>", Path(sys.prefix): "<python>", Path.cwd(): ".", Path.home(): "~"}
    for folder, name in folders.items():
        value = value.replace(f"{folder}/", f"{name}/")
    return value


def show(report: Report) -> None:
    """The verdict comes first, and on a screen from which the details have pushed it, again at the end."""
    columns, rows = shutil.get_terminal_size()
    first = terminal.wrapped(verdict_lines(report), min(columns, PHONE_COLUMNS))
    lines = [*first, "", *terminal.wrapped(detail_lines(report), columns)]
    terminal.echo("\n".join([*lines, "", *first] if sys.stdout.isatty() and len(lines) >= rows else lines))


def verdict_lines(report: Report) -> Iterator[str]:
    choice = report["choice"]
    yield f"Verdict: {choice['verdict']}"
    if choice["path"] != "none":
        yield f"Using: {choice['path']}"
    yield f"Reason: {textwrap.shorten(choice['reason'], 4 * PHONE_COLUMNS, placeholder='...')}"
    steps = next_steps(report)
    yield f"Next step: {steps[0] if steps else 'None is needed.'}"


def next_steps(report: Report) -> list[str]:
    """The most pressing first. Of the routes, that is the one whose failure tells the most."""
    routes = sorted(report["routes"], key=lambda route: -route["severity"])
    steps = [item["next_step"] for item in (report["choice"], *report["checks"], *routes)]
    steps += [f"{sensor['name']}: {sensor['advice']}" for sensor in report["sensors"] if sensor["advice"]]
    return list(dict.fromkeys(filter(None, steps)))


def detail_lines(report: Report, *, every_kernel: bool = True) -> Iterator[str]:
    cpu = report["cpu"]
    speeds = ", ".join(f"{mhz} MHz" for mhz in cpu["cores_mhz"] if mhz)
    yield ", ".join(f"{name} {version}" for name, version in report["system"].items())
    yield f"CPU: {len(cpu['cores_mhz'])} cores{f' ({speeds})' if speeds else ''}; {' '.join(cpu['features'])}"
    yield f"RAM: {terminal.size(cpu['available_bytes'])} available of {terminal.size(cpu['ram_bytes'])}"
    yield f"clang: {'installed' if cpu['clang'] else 'not installed'}"
    yield "\nDriver routes"
    for route in report["routes"]:
        state = "taken" if route["taken"] else "works" if route["works"] else "fails"
        yield f"  {state}  {route['route']}: {route['message']}"
    for device in report["devices"]:
        yield f"\n{device['title']}"
        for name, value in device.items():
            if value and name != "title":
                yield f"  {name}: {' '.join(value) if isinstance(value, list) else value}"
    for check in report["checks"]:
        yield f"\nSelf-check of the {check['path']}: {check['detail'] or check['outcome']}"
        for name, error in check["kernels"].items():
            if every_kernel or error > 1:
                yield f"  {'WRONG' if error > 1 else 'ok   '}  {name} ({error:.2g} of the tolerance)"
    yield "\nMemory"
    for own in report["bytes_per_second"]:
        figures = [f"{name} {own[name] / 1e9:.1f} GB/s" for name in ("read", "copy", "map") if name in own]
        yield f"  {own['place']}: {own.get('error') or ', '.join(figures)}"
    yield "\nSensors"
    for sensor in report["sensors"]:
        yield f"  {'works' if sensor['works'] else 'fails'}  {sensor['name']}: {sensor['detail']}"
    yield ""
    yield from choice_lines(report)
    if steps := next_steps(report)[1:]:
        yield "\nFurther steps"
        yield from (f"  {step}" for step in steps)


def choice_lines(report: Report) -> Iterator[str]:
    for speed in report["tokens_per_second"]:
        yield "Timed: {path}: about {prefill:.0f} tokens/s in prefill, {decode:.1f} in decode".format(**speed)
    yield from (f"Problem: {problem}" for problem in report["problems"])
    choice = report["choice"]
    yield f"Choice: {choice['path']}" + (f" ({choice['settings']})" if choice["settings"] else "")
    yield f"Reason: {choice['reason']}"
