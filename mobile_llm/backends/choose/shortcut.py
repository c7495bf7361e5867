"""The last start's choice, which spares the next from looking at other paths, or for the CPU even loading OpenCL."""

import contextlib
import dataclasses
import os

from mobile_llm.backends.choose import budget, findings, marker, verdicts
from mobile_llm.backends.choose.choice import Pick, Request
from mobile_llm.backends.choose.paths import Path, cpu_paths, group_paths
from mobile_llm.backends.program import Program
from mobile_llm.device import cpu as processor
from mobile_llm.device import driver
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import compilers


def save(request: Request, pick: Pick) -> None:
    """For a day, after which the findings behind it are consulted again: some of them expire."""
    if path := pick.path:
        default = next(other for other in _defaults(path.profile, path.variant.family) if other.label == path.label)
        fields = {field.name: getattr(path.variant, field.name) for field in dataclasses.fields(path.variant)}
        saved = {
            "family": path.variant.family,
            "default": _identity(default),
            "opencl": bool(path.profile),
            "changes": {name: value for name, value in fields.items() if value != getattr(default.variant, name)},
            "threads": path.threads,
            "pick": [pick.reason, pick.notice, pick.token_seconds],
        }
        findings.save(_key(request), saved, findings.DAY)


def load(request: Request) -> tuple[Pick, Program] | None:
    """Only a path that still fits, and whose kernels as they are now have passed their check."""
    saved = findings.load(_key(request))
    if not saved:
        return None
    with contextlib.suppress(MobileLLMError):
        profiles: list[Profile | None] = (
            [profile for profile, _ in driver.find_devices()] if saved["opencl"] else [None]
        )
        for default in (path for profile in profiles for path in _defaults(profile, saved["family"])):
            if _identity(default) == saved["default"] and not (default.profile and marker.rebooted(default.profile)):
                path = dataclasses.replace(default.changed(saved["changes"]), threads=saved["threads"])
                program = request.program(path)
                if (verdict := verdicts.remembered(path, program)) and verdict.outcome == "passed":
                    return Pick(path, *saved["pick"]), program
    return None


def forget_all() -> None:
    findings.forget("choice-*")


def _defaults(profile: Profile | None, family: str) -> list[Path]:
    return group_paths(profile, family) if profile and family != "cpu" else cpu_paths(profile)


def _identity(path: Path) -> str:
    return findings.key_of("path", path.profile, path.variant)


def _key(request: Request) -> str:
    opencl: object = driver.circumstances()
    if os.environ.get("OPENCL_LAYERS"):  # a layer can show any device, with no file changed
        with contextlib.suppress(DeviceError):
            opencl = [profile for profile, _ in driver.find_devices()]
    settings = request.device, request.kernels, request.context, request.kv, request.ignore_memory
    machine = opencl, compilers.find_clang(), [core.top_khz for core in processor.usable_cores()]
    return findings.key_of("choice", budget.shapes_of(request.plan), settings, machine)
