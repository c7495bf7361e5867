"""The scripts in termux/, on a made-up Termux whose programs only note how they were called."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from support.programs import need

ROOT = Path(__file__).parents[2]
# A call fails if it matches the pattern in FAIL. A module imports once pip has installed it.
STAND_IN = """#!/bin/sh
call="${0##*/} $*"
echo "$call" >>"$HOME/calls"
case $call in $FAIL) echo "stand-in failure" >&2; exit 7 ;; esac
case $call in
"pip install --no-build"*pyopencl*) echo "$LDFLAGS" >"$HOME/pyopencl" ;;
"pip install /"*) test -f "$2/pyproject.toml" && : >"$HOME/mobile_llm" ;;
python*version_info*) echo 3.14 ;;
python*pyopencl) test -e "$HOME/pyopencl" ;;
python*mobile_llm*) test -e "$HOME/mobile_llm" ;;
mobile-llm*) cat ;;
esac
"""


class Termux:
    def __init__(self, folder):
        self.home, self.bin, self.checkout = folder / "home", folder / "usr/bin", folder / "my checkout"
        self.home.mkdir()
        self.bin.mkdir(parents=True)
        self.checkout.symlink_to(ROOT)
        for name in ("pkg", "pip", "python", "mobile-llm"):
            (self.bin / name).write_text(STAND_IN)
            (self.bin / name).chmod(0o700)
        for name in ("bash", "cat", "dirname", "install", "mkdir", "tee"):
            (self.bin / name).symlink_to(need(name))

    def run(self, script="install.sh", *arguments, fail="", typed=""):
        (self.home / "calls").write_text("")
        env = {"HOME": str(self.home), "PREFIX": str(self.bin.parent), "PATH": str(self.bin), "FAIL": fail}
        command = [self.bin / "bash", self.checkout / "termux" / script, *arguments]
        done = subprocess.run(command, env=env, cwd=self.home, input=typed, capture_output=True, text=True)
        self.calls = (self.home / "calls").read_text().splitlines()
        return done

    def has(self, module):
        return (self.home / module).exists()


@pytest.fixture
def termux(tmp_path):
    return Termux(tmp_path)


def test_shellcheck_passes():
    scripts = [path for path in (ROOT / "termux").rglob("*") if path.is_file() and path.read_bytes().startswith(b"#!")]
    assert len(scripts) >= 3
    subprocess.run([need("shellcheck"), *scripts], check=True)


def test_a_fresh_termux_gets_packages_then_pyopencl_then_the_package(termux):
    done = termux.run()
    assert (done.returncode, done.stderr) == (0, "")
    assert "failed" not in done.stdout and done.stdout.endswith("mobile-llm chat\n")
    order = "pkg upgrade.*numpy.*pillow.*psutil clang.*ocl-icd.*nanobind.*--no-build-isolation.*my checkout\n"
    assert re.search(order, "\n".join(termux.calls), re.DOTALL)
    assert "-lpython3.14" in (termux.home / "pyopencl").read_text()
    shortcut = termux.home / ".shortcuts/mobile-llm"
    assert not shortcut.is_symlink()
    assert shortcut.stat().st_mode & 0o777 == shortcut.parent.stat().st_mode & 0o777 == 0o700


def test_a_shared_file_reaches_the_chat_and_the_users_own_hook_stays(termux):
    termux.run()
    hook = termux.home / "bin/termux-file-editor"
    assert termux.run(hook, "/shared/my $(photo).jpg").returncode == 0
    assert termux.calls == ["mobile-llm chat --file /shared/my $(photo).jpg"]
    hook.write_text("mine")
    termux.run()
    assert hook.read_text() == "mine"


def test_a_second_run_builds_nothing_and_keeps_an_edited_shortcut(termux):
    termux.run()
    (termux.home / ".shortcuts/mobile-llm").write_text("mine")
    assert termux.run().returncode == 0
    assert [call for call in termux.calls if call.startswith("pip")] == [f"pip install {termux.checkout}"]
    assert (termux.home / ".shortcuts/mobile-llm").read_text() == "mine"


@pytest.mark.parametrize(
    ("fail", "named"),
    [
        ("pkg*ocl-icd*", "OpenCL loader"),
        ("pip*pytools", "GitHub"),
        ("pip install --no-build*", "failed: Building pyopencl"),
        ("python*import pyopencl", "failed: Building pyopencl"),
    ],
)
def test_without_pyopencl_the_cpu_install_still_ends_well(termux, fail, named):
    done = termux.run(fail=fail)
    assert done.returncode == 0 and termux.has("mobile_llm")
    ending = "\n".join(done.stdout.splitlines()[-7:])
    assert named in ending and "CPU only" in ending
    assert "CPU only" not in termux.run().stdout and termux.has("pyopencl")


@pytest.mark.parametrize(
    ("fail", "step", "advice"),
    [
        ("pkg upgrade*", "Upgrading", "termux-change-repo"),
        ("pkg*numpy*", "Installing Python", "termux-change-repo"),
        ("pip install /*", "Installing mobile-llm", "free space"),
        ("python*mobile_llm*", "Checking", "pkg reinstall"),
    ],
)
def test_a_needed_step_that_fails_is_named_with_what_to_do(termux, fail, step, advice):
    done = termux.run(fail=fail)
    assert done.returncode == 1 and "is installed" not in done.stdout
    assert f"This step failed: {step}" in done.stderr and advice in done.stderr
    assert "stand-in failure" in Path(done.stderr.split("is in ")[1].strip()).read_text()


@pytest.mark.parametrize("fail", ["", "pkg upgrade*"])
def test_the_wake_lock_is_held_throughout(termux, fail):
    for name in ("termux-wake-lock", "termux-wake-unlock"):
        (termux.bin / name).symlink_to("pkg")
    termux.run(fail=fail)
    assert (termux.calls[0], termux.calls[-1]) == ("termux-wake-lock ", "termux-wake-unlock ")


def test_pyopencl_is_built_within_the_packages_bounds(termux):
    termux.run()
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["gpu"]
    assert "<" in wanted and any(call.endswith(f" {wanted}") for call in termux.calls)


def test_outside_termux_nothing_is_installed(termux):
    (termux.bin / "pkg").unlink()
    done = termux.run()
    assert (done.returncode, termux.calls) == (1, []) and "make chat" in done.stderr


def test_the_chat_script_installs_once_and_leaves_the_pipe_to_the_chat(termux):
    assert termux.run("chat.sh", "my model.gguf", typed="Hi\n").stdout == "Hi\n"
    assert termux.has("mobile_llm") and termux.calls[-1] == "mobile-llm chat my model.gguf"
    termux.run("chat.sh")
    assert termux.calls[1:] == ["mobile-llm chat"]


def test_the_shortcut_chats_and_passes_on_a_failure(termux):
    assert termux.run("shortcut.sh").returncode == 0 and termux.calls == ["mobile-llm chat"]
    assert termux.run("shortcut.sh", fail="mobile-llm*", typed="\n").returncode == 7
