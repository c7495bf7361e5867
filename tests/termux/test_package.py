"""The wheel, built from the source archive and installed far from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.programs import need
from support.tiny_models import write_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("mobile_llm", "kernels_adreno", "kernels_mali")
# What loads the interpreter's own libraries by the platform's name comes first.
AS_ANDROID = """
import ctypes, importlib, pkgutil, platform, sys, sysconfig
sysconfig.get_config_vars(), platform.uname()
sys.platform = "android"
sys.modules["psutil"] = sys.modules["pyopencl"] = None
for name in sys.argv.pop(1).split():
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        if module.name != "mobile_llm.__main__":
            importlib.import_module(module.name)
from mobile_llm.cli.main import main
main()
"""


def output(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("package") / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"))
    output(sys.executable, "-m", "build", cwd=source)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel):
    source = wheel.parents[1]
    files = {
        str(path.relative_to(source)) for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()
    }
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == {name for name in files if not name.endswith(".md")}


def test_on_python_3_14_it_answers_alike_as_a_desktop_and_as_android_with_no_opencl(wheel, tmp_path):
    output(need("python3.14"), "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv/bin"
    output(programs / "pip", "install", "--no-compile", f"{wheel}[pocl]", cwd=tmp_path)
    # Each of these three tokens leads the next best by 0.26 or more, far beyond the kernels' rounding.
    run = ["run", write_model(tmp_path / "tiny.gguf"), "Hello", "--raw", "-n", "3", "--temperature", "0"]
    expected = output(sys.executable, "-m", "mobile_llm", *run, "--device", "numpy", cwd=ROOT)
    assert expected.strip()
    assert output(programs / "mobile-llm", *run, cwd=tmp_path) == expected
    assert output(programs / "python", "-c", AS_ANDROID, " ".join(PACKAGES), *run, cwd=tmp_path) == expected
