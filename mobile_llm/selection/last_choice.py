"""The last start's choice, which spares the next from looking at other targets, or for the CPU even loading OpenCL."""

import contextlib
import dataclasses
import os

from mobile_llm import disk_cache
from mobile_llm.compiler.program import Program
from mobile_llm.device import cpu as processor
from mobile_llm.device import driver
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import compilers
from mobile_llm.selection import budget, crash_sentinel
from mobile_llm.selection.request import Choice, Request
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.targets import PLACEMENT, Target, cpu_targets, group_targets

FIELDS = ("family", "default", "opencl", "changes", "placement", "choice")  # an entry with others is never read


def save(request: Request, choice: Choice) -> None:
    """For a day, after which the results behind it are consulted again: some of them expire."""
    if target := choice.target:
        default = next(
            other for other in _defaults(target.profile, target.config.family) if other.label == target.label
        )
        fields = {field.name: getattr(target.config, field.name) for field in dataclasses.fields(target.config)}
        saved = {
            "family": target.config.family,
            "default": _identity(default),
            "opencl": bool(target.profile),
            "changes": {name: value for name, value in fields.items() if value != getattr(default.config, name)},
            "placement": dataclasses.asdict(target.placement),
            "choice": [choice.reason, choice.notice, choice.token_seconds],
        }
        disk_cache.save(_key(request), saved, disk_cache.DAY)


def load(request: Request) -> tuple[Choice, Program] | None:
    """Only a target that still fits, and whose kernels as they are now have passed their check."""
    saved = disk_cache.load(_key(request))
    if not saved:
        return None
    with contextlib.suppress(MobileLLMError):
        profiles: list[Profile | None] = (
            [profile for profile, _ in driver.find_devices()] if saved["opencl"] else [None]
        )
        for default in (target for profile in profiles for target in _defaults(profile, saved["family"])):
            if _identity(default) == saved["default"] and not (
                default.profile and crash_sentinel.rebooted(default.profile)
            ):
                target = default.changed(saved["changes"] | {PLACEMENT: saved["placement"]})
                program = request.compile(target)
                if (verdict := verdicts.remembered(target, program)) and verdict.outcome is verdicts.Outcome.PASSED:
                    return Choice(target, *saved["choice"]), program
    return None


def forget_all() -> None:
    disk_cache.forget("choice-*")


def _defaults(profile: Profile | None, family: str) -> list[Target]:
    return group_targets(profile, family) if profile else cpu_targets()


def _identity(target: Target) -> str:
    return disk_cache.key_of("target", target.profile, target.config)


def _key(request: Request) -> str:
    opencl: object = driver.circumstances()
    if os.environ.get("OPENCL_LAYERS"):  # a layer can show any device, with no file changed
        with contextlib.suppress(DeviceError):
            opencl = [profile for profile, _ in driver.find_devices()]
    settings = request.device, request.kernels, request.context, request.kv, request.ignore_memory
    machine = opencl, compilers.find_clang(), [core.top_khz for core in processor.usable_cores()]
    return disk_cache.key_of("choice", FIELDS, budget.shapes_of(request.graph), settings, machine)
