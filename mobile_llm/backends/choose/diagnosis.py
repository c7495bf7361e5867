"""The facts behind a choice, as plain data for `doctor` and `tune`."""

from typing import Any

from mobile_llm.backends import bandwidth
from mobile_llm.backends.choose import marker, shortcut, verdicts
from mobile_llm.backends.choose.choice import Choice
from mobile_llm.backends.choose.paths import Path
from mobile_llm.device import child, driver, ram
from mobile_llm.device import cpu as processor
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import compilers
from mobile_llm.kernels.gpu import GPUVariant

Report = dict[str, Any]
NEXT_STEPS = {
    "passed": "",
    "too wide": "",
    "mishap": "Close other apps, make sure that the disk has room, and run this again.",
}
REPORT_IT = "Install any system update, and report this output; `mobile-llm tune` tries these kernels again."
PROFILE_FIELDS = (
    *("title", "platform", "name", "version", "driver", "vendor", "generation", "compiler", "family", "standards"),
    *("dots", "faults", "compute_units", "max_group", "local_bytes", "max_alloc", "global_bytes", "memory_strategies"),
)


def driver_routes(progress: driver.Progress) -> list[Report]:
    """Each is tried afresh."""
    try:
        attempts = driver.survey(progress)
    except DeviceError as error:
        cause, _, step = str(error).partition("\n")
        return [{"route": "pyopencl", "works": False, "taken": False, "message": cause, "next_step": step}]
    taken = driver.best(attempts)
    return [
        {
            "route": str(attempt.route),
            "works": bool(attempt.reached),
            "taken": attempt is taken,
            "message": attempt.message,
            "next_step": "" if taken and taken.reached > driver.CPU else attempt.next_step,
        }
        for attempt in attempts
    ]


def machine() -> Report:
    return {
        "features": sorted(processor.features()),
        "cores_mhz": [core.top_khz // 1000 for core in processor.usable_cores()],
        "clang": bool(compilers.find_clang()),
        "ram_bytes": ram.total_bytes(),
        "available_bytes": ram.available_bytes(),
    }


def devices(choice: Choice) -> list[Report]:
    def plain(value: object) -> object:
        return sorted(value) if isinstance(value, frozenset) else list(value) if isinstance(value, tuple) else value

    return [{name: plain(getattr(profile, name)) for name in PROFILE_FIELDS} for profile in choice.found_profiles]


def decide(choice: Choice) -> Report:
    """Makes the choice, without loading the model. Later starts choose again from what this found."""
    try:
        pick = choice.pick()
        taken = {"path": pick.path.label if pick.path else "NumPy", "settings": _settings(pick.path)}
        taken |= {"reason": pick.reason, "next_step": "" if pick.path else pick.notice}
    except MobileLLMError as error:
        cause, _, step = str(error).partition("\n")
        taken = {"path": "none", "settings": "", "reason": cause, "next_step": step}
    finally:
        shortcut.forget_all()
    checks = [
        {
            "path": path.label,
            "outcome": verdict.outcome,
            "detail": verdict.detail,
            "kernels": verdict.errors,
            "next_step": NEXT_STEPS.get(verdict.outcome, REPORT_IT),
        }
        for path, verdict in choice.verdicts.items()
    ]
    speeds = [
        {"path": path.label, "settings": _settings(path), "prefill": 1 / speed.prefill, "decode": 1 / speed.decode}
        for path, speed in choice.speeds.items()
    ]
    return {"checks": checks, "tokens_per_second": speeds, "problems": choice.problems, "choice": taken}


def give_another_chance(choice: Choice) -> None:
    for profile in choice.found_profiles:
        marker.pardon(profile)


def memory_speeds(choice: Choice) -> list[Report]:
    """Bytes a second, on each device where some kernels passed."""
    passed = [path for path, verdict in reversed(choice.verdicts.items()) if verdict.outcome == "passed"]
    reports = []
    for place, path in {path.place: path for path in passed}.items():
        try:
            with marker.marked(path):
                reports.append({"place": place, **child.run(_measure, path, limit=verdicts.KERNEL_SECONDS)})
        except child.ChildFailed as failure:
            reports.append({"place": place, "error": verdicts.first_line(failure)})
    return reports


def _measure(path: Path) -> dict[str, float]:
    path = Path(path.variant, path.profile, len(processor.usable_cores()))
    speeds = {"read": bandwidth.read_bandwidth(path.runner())}
    return speeds | (bandwidth.upload_speeds(path.profile, path.device()) if path.profile and path.on_gpu else {})


def _settings(path: Path | None) -> str:
    if path is None:
        return ""
    return path.variant.settings if isinstance(path.variant, GPUVariant) else f"threads={path.threads}"
