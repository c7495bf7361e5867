#!/usr/bin/env python3
"""Show how each dependency, and each of theirs, arrives in Termux. Fails if one has no known way, as with Rust.

    check_dependencies.py [pyproject.toml]

pip is asked about the newest release of each, as Termux's pip would be, so this needs the package index.
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# The versions that `pkg install python-NAME` is known to give.
FROM_PKG = {"numpy": "2.4.4", "pillow": "12.1.1", "psutil": "7.2.2"}
COMPILED_BY_CLANG = {"pyopencl", "pyyaml", "regex", "siphash24"}
TERMUX = {
    "sys_platform": "android",
    "platform_system": "Android",
    "platform_machine": "aarch64",
    "python_version": "3.14",
    "python_full_version": "3.14.6",
}
ANDROID = ["android_24_arm64_v8a"]
LINUX = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 40))]


def wheels(requirements: list[str], platforms: list[str]) -> list[dict[str, Any]]:
    """pip's report on the wheel that it would take for each. LookupError if one has none."""
    with tempfile.TemporaryDirectory() as target:
        command = [sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--report=-", f"--target={target}"]
        command += ["--no-deps", "--ignore-installed", "--only-binary=:all:", "--python-version=3.14"]
        command += [f"--platform={platform}" for platform in platforms]
        done = subprocess.run([*command, *requirements], capture_output=True, text=True)
    if done.returncode:
        raise LookupError(done.stderr)
    return json.loads(done.stdout)["install"]


def way(name: str, wheel: dict[str, Any]) -> str | None:
    if wheel["download_info"]["url"].endswith("-none-any.whl"):
        return "pure Python"
    if name in COMPILED_BY_CLANG:
        return "compiled by clang"
    try:
        # The version is pinned, or pip would settle for an old pure placeholder that Termux's pip passes over.
        (other,) = wheels([f"{name}=={wheel['metadata']['version']}"], ANDROID)
    except LookupError:
        return None
    return "pure Python" if other["download_info"]["url"].endswith("-none-any.whl") else "Android wheel"


def on_termux(lines: list[str], extras: set[str]) -> list[Requirement]:
    requirements = map(Requirement, lines)
    environments = [TERMUX | {"extra": extra} for extra in {"", *extras}]
    return [r for r in requirements if not r.marker or any(map(r.marker.evaluate, environments))]


def check(project: dict[str, Any]) -> dict[str, str | None]:
    """Each dependency's way, None where it has none."""
    ways: dict[str, str | None] = {}
    waiting = on_termux(project["dependencies"] + project.get("optional-dependencies", {}).get("gpu", []), set())
    asked: set[str] = set()
    while waiting:
        extras: dict[str, set[str]] = {}
        for requirement in waiting:
            name = canonicalize_name(requirement.name)
            if name not in FROM_PKG:
                extras.setdefault(name, set()).update(requirement.extras)
            elif FROM_PKG[name] not in requirement.specifier:
                ways[name] = None
            else:
                ways.setdefault(name, "pkg")
        lines = [f"{r.name}{r.specifier}" for r in waiting if canonicalize_name(r.name) in extras]
        asked.update(map(str, waiting))
        waiting = []
        for wheel in wheels(lines, LINUX) if lines else []:
            name = canonicalize_name(wheel["metadata"]["name"])
            if ways.get(name, "not yet seen"):
                ways[name] = way(name, wheel)
            needed = on_termux(wheel["metadata"].get("requires_dist", []), extras[name])
            waiting += [requirement for requirement in needed if str(requirement) not in asked]
    return ways


def main() -> int:
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "pyproject.toml"
    try:
        ways = check(tomllib.loads(path.read_text())["project"])
    except LookupError as error:
        sys.exit(f"pip failed:\n{error}")
    for name, how in sorted(ways.items()):
        print(f"{name:24}{how or 'DOES NOT INSTALL IN TERMUX'}")
    return int(not all(ways.values()))


if __name__ == "__main__":
    sys.exit(main())
