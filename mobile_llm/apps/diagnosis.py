"""The facts behind a choice, as plain data for `doctor` and `tune`."""

from typing import Any

from mobile_llm.apps.bench import bandwidth
from mobile_llm.device import affinity, child, driver, ram
from mobile_llm.device import cpu as processor
from mobile_llm.device.affinity import Placement
from mobile_llm.device.android import on_android
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import compilers
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.selection import crash_sentinel, last_choice
from mobile_llm.selection.request import Choice
from mobile_llm.selection.selector import Selector
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.selftest.verdicts import Outcome
from mobile_llm.selection.targets import Target

Report = dict[str, Any]
TRY_AGAIN = "Close other apps, make sure that the disk has room, and run this again."
NEXT_STEPS = {Outcome.PASSED: "", Outcome.TOO_WIDE: "", Outcome.MISHAP: TRY_AGAIN, Outcome.INTERRUPTED: TRY_AGAIN}
REPORT_IT = "Install any system update, and report this output; `mobile-llm tune` tries these kernels again."
PROFILE_FIELDS = (
    *("title", "platform", "name", "version", "driver", "vendor", "generation", "compiler", "family", "standards"),
    *("dots", "compute_units", "max_group", "local_bytes", "max_alloc", "global_bytes", "memory_strategies"),
)


def driver_routes(progress: driver.Progress) -> list[Report]:
    """Each is tried afresh."""
    try:
        attempts = driver.survey(progress)
    except DeviceError as error:
        cause, _, step = str(error).partition("\n")
        unusable = {"route": "pyopencl", "works": False, "taken": False, "severity": driver.Failure.NO_PYOPENCL}
        return [unusable | {"message": cause, "next_step": step}]
    taken = driver.best(attempts)
    return [
        {
            "route": str(attempt.route),
            "works": bool(attempt.reached),
            "taken": attempt is taken,
            "severity": attempt.failure,
            "message": attempt.message,
            "next_step": "" if taken and (taken.reached > driver.CPU or not on_android()) else attempt.next_step,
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


def devices(selector: Selector) -> list[Report]:
    def plain(value: object) -> object:
        return sorted(value) if isinstance(value, frozenset) else list(value) if isinstance(value, tuple) else value

    return [
        {name: plain(getattr(profile, name)) for name in PROFILE_FIELDS} | {"workarounds": sorted(profile.faults)}
        for profile in selector.found_profiles
    ]


def decide(selector: Selector) -> Report:
    """Makes the choice, without loading the model. Later starts choose again from what this found."""
    try:
        choice = selector.select()
        taken = {"path": choice.target.label if choice.target else "NumPy", "settings": _settings(choice.target)}
        taken |= {"verdict": _verdict(selector, choice), "reason": choice.reason, "next_step": ""}
        if not choice.target and selector.problems:
            taken["next_step"] = f"{selector.how_to_get_kernels}."
        elif any(map(crash_sentinel.rebooted, selector.found_profiles)):
            taken["next_step"] = "Install any system update. `mobile-llm tune MODEL` tries the GPU again."
    except MobileLLMError as error:
        cause, _, step = str(error).partition("\n")
        taken = {"path": "none", "settings": "", "verdict": "The model cannot run.", "reason": cause, "next_step": step}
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
        for target, verdict in selector.verdicts.items()
    ]
    speeds = [
        {
            "path": target.label,
            "settings": _settings(target),
            "prefill": 1 / speed.prefill,
            "decode": 1 / speed.decode,
        }
        for target, speed in selector.speeds.items()
    ]
    return {"checks": checks, "tokens_per_second": speeds, "problems": selector.problems, "choice": taken}


def give_another_chance(selector: Selector) -> None:
    for profile in selector.found_profiles:
        crash_sentinel.pardon(profile)


def memory_speeds(selector: Selector) -> list[Report]:
    """Bytes a second, on each device where some kernels passed."""
    passed = [target for target, verdict in reversed(selector.verdicts.items()) if verdict.outcome is Outcome.PASSED]
    reports = []
    for place, target in {target.place: target for target in passed}.items():
        try:
            with crash_sentinel.armed(target):
                reports.append({"place": place, **child.run(_measure, target, limit=verdicts.KERNEL_SECONDS)})
        except child.ChildFailed as failure:
            reports.append({"place": place, "error": verdicts.first_line(failure)})
    return reports


def _verdict(selector: Selector, choice: Choice) -> str:
    if not choice.target:
        return "Only NumPy runs, very slowly." if selector.problems else "NumPy runs, as asked."
    slower = " Faster kernels failed." * bool(selector.problems)
    if choice.on_gpu:
        return f"The GPU works.{slower}"
    if any(target.on_gpu and verdict.outcome is Outcome.PASSED for target, verdict in selector.verdicts.items()):
        return "The GPU works, but the CPU is used."
    expected = selector.request.device == "auto" and (selector.problems or on_android())
    return "The CPU works; the GPU is not used." if expected else f"The CPU works.{slower}"


def _measure(target: Target) -> dict[str, float]:
    target = Target(target.config, target.profile, Placement(len(processor.usable_cores())))
    speeds = {"read": bandwidth.read_bandwidth(target.runner())}
    return speeds | (
        bandwidth.upload_speeds(target.profile, target.device()) if target.profile and target.on_gpu else {}
    )


def _settings(target: Target | None) -> str:
    if target is None:
        return ""
    candidates = affinity.for_gpu_host if target.profile else affinity.for_workers
    threads, mask = target.placement.resolve(processor.usable_cores(), candidates)
    cores = f" cores={','.join(map(str, sorted(mask)))}" if mask else ""
    return (target.config.settings if isinstance(target.config, GPUConfig) else f"threads={threads}") + cores
