import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECK = [sys.executable, Path(__file__).parents[2] / "tools/check_dependencies.py"]
PURE, LINUX, ANDROID = "py3-none-any", "cp314-cp314-manylinux2014_aarch64", "cp314-cp314-android_24_arm64_v8a"


def check(*arguments, **options):
    done = subprocess.run([*CHECK, *arguments], stdout=subprocess.PIPE, text=True, **options)
    return done.returncode, dict(line.split(maxsplit=1) for line in done.stdout.splitlines())


def write_wheel(folder, name, version, tag, *needs):
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}")


def test_a_compiled_package_is_found_behind_a_pure_one_and_a_placeholder(tmp_path):
    needs = "core; platform_machine == 'aarch64'", "desktop; sys_platform == 'linux'", "fast; extra == 'fast'"
    write_wheel(tmp_path, "front", "1", PURE, *needs, "numpy>=2", "psutil>=99")
    write_wheel(tmp_path, "core", "0.0.1", PURE)
    write_wheel(tmp_path, "core", "2", LINUX, "front")
    write_wheel(tmp_path, "fast", "1", LINUX)
    write_wheel(tmp_path, "fast", "1", ANDROID)
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["front[fast]"]')
    offline = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    refused = "DOES NOT INSTALL IN TERMUX"
    ways = {"front": "pure Python", "fast": "Android wheel", "numpy": "pkg", "core": refused, "psutil": refused}
    assert check(tmp_path / "pyproject.toml", env=offline) == (1, ways)


@pytest.mark.slow
def test_every_dependency_installs_in_termux():
    status, ways = check()
    assert status == 0, ways
    assert ways["pyopencl"] == ways["siphash24"] == "compiled by clang"
