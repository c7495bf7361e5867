"""The facts behind a choice, as plain data for `doctor` and `tune`."""

from typing import Any

from mobile_llm.apps.bench import bandwidth
from mobile_llm.device import child, driver, ram
from mobile_llm.device import cpu as processor
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import compilers
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.selection import crash_sentinel, last_choice
from mobile_llm.selection.choice import Choice
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.targets import Target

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
        taken = {"path": pick.target.label if pick.target else "NumPy", "settings": _settings(pick.target)}
        taken |= {"reason": pick.reason, "next_step": "" if pick.target else pick.notice}
    except MobileLLMError as error:
        cause, _, step = str(error).partition("\n")
        taken = {"path": "none", "settings": "", "reason": cause, "next_step": step}
    finally:
        last_choice.forget_all()
    checks = [
        {
            "path": target.label,
            "outcome": verdict.outcome,
            "detail": verdict.detail,
            "kernels": verdict.errors,
            "next_step": NEXT_STEPS.get(verdict.outcome, REPORT_IT),
        }
        for target, verdict in choice.verdicts.items()
    ]
    speeds = [
        {
            "path": target.label,
            "settings": _settings(target),
            "prefill": 1 / speed.prefill,
            "decode": 1 / speed.decode,
        }
        for target, speed in choice.speeds.items()
    ]
    return {"checks": checks, "tokens_per_second": speeds, "problems": choice.problems, "choice": taken}


def give_another_chance(choice: Choice) -> None:
    for profile in choice.found_profiles:
        crash_sentinel.pardon(profile)


def memory_speeds(choice: Choice) -> list[Report]:
    """Bytes a second, on each device where some kernels passed."""
    passed = [target for target, verdict in reversed(choice.verdicts.items()) if verdict.outcome == "passed"]
    reports = []
    for place, target in {target.place: target for target in passed}.items():
        try:
            with crash_sentinel.marked(target):
                reports.append({"place": place, **child.run(_measure, target, limit=verdicts.KERNEL_SECONDS)})
        except child.ChildFailed as failure:
            reports.append({"place": place, "error": verdicts.first_line(failure)})
    return reports


def _measure(target: Target) -> dict[str, float]:
    target = Target(target.config, target.profile, len(processor.usable_cores()))
    speeds = {"read": bandwidth.read_bandwidth(target.runner())}
    return speeds | (
        bandwidth.upload_speeds(target.profile, target.device()) if target.profile and target.on_gpu else {}
    )


def _settings(target: Target | None) -> str:
    if target is None:
        return ""
    return target.config.settings if isinstance(target.config, GPUConfig) else f"threads={target.threads}"
