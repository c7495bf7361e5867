import shutil
import tempfile
from types import SimpleNamespace

import pytest
from support.programs import need

from mobile_llm.device import toolchain
from mobile_llm.kernels import compilers

SOURCE = "int answer(void) { return 42; }"


@pytest.fixture(autouse=True)
def empty_cache(private_folders, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_the_ziglang_wheel_builds_with_nothing_on_the_path(monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.setenv("PATH", "")
    assert compilers.build_library(SOURCE, "").answer() == 42


@pytest.mark.parametrize(
    ("script", "free", "outcome", "cause"),
    [
        ("echo 'error: no' >&2; exit 1", 1 << 30, toolchain.BuildRefused, "error: no"),
        ("exit 1", 1000, toolchain.BuildInterrupted, "the disk is full"),
        ("kill -KILL $$", 1 << 30, toolchain.BuildInterrupted, "killed"),
    ],
)
def test_a_refusal_is_told_from_an_interruption(tmp_path, monkeypatch, script, free, outcome, cause):
    (tmp_path / "cc").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "cc").chmod(0o700)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(outcome, match=cause):
        toolchain.load_library(str(tmp_path / "cc"), SOURCE, [])


def test_no_folder_to_build_in_is_an_interruption(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/full")
    with pytest.raises(toolchain.BuildInterrupted):
        toolchain.load_library(need("cc"), SOURCE, ["-x", "c"])
