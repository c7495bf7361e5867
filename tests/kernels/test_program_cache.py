"""Built programs are kept, and a cache that is damaged, unwritable or another driver's only costs a build."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support.backends import opencl_device
from support.programs import need

from mobile_llm import disk_cache
from mobile_llm.device.context import open_queue
from mobile_llm.device.driver import load_opencl
from mobile_llm.kernels import compilers

SOURCE = "kernel void answer(global int *out) { *out = 42; }"


@pytest.fixture(params=["clang", "opencl"])
def build(request, tmp_path, monkeypatch):
    """Builds and runs a program, and says whether that was from source."""
    sources = []
    if request.param == "clang":
        need("clang")
        run = subprocess.run
        monkeypatch.setattr(subprocess, "run", lambda *args, **options: sources.append(args) or run(*args, **options))
    else:
        (profile, device), cl = opencl_device(), load_opencl()
        queue, program = open_queue(profile, device), cl._cl._Program
        monkeypatch.setattr(
            cl._cl, "_Program", lambda *args: sources.extend(args[1:2] * (args[1] == SOURCE)) or program(*args)
        )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def build(driver=""):
        sources.clear()
        if request.param == "clang":
            assert compilers.build_library(f"int answer(void) {{ return 42; }} // {driver}", "").answer() == 42
        else:
            built = compilers.build_program(queue, replace(profile, driver=driver), SOURCE, "")
            out, memory = np.zeros(1, np.int32), cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, 4)
            cl.Kernel(built, "answer")(queue, (1,), None, memory)
            cl.enqueue_copy(queue, out, memory)
            assert out[0] == 42
        return bool(sources)

    return build


def cached_files():
    return list(disk_cache.programs().folder.iterdir())


def test_a_second_build_is_loaded_unless_the_driver_changed(build):
    assert [build(), build(), build("newer"), build("newer"), build()] == [True, False, True, False, False]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"x" + data[1:]]
)
def test_a_damaged_file_is_built_again(build, damage):
    build()
    for file in cached_files():
        data = file.read_bytes()
        file.unlink()  # a loaded library stays whole
        file.write_bytes(damage(data))
    assert [build(), build()] == [True, False]


@pytest.mark.parametrize("build", ["opencl"], indirect=True)
def test_a_binary_that_the_driver_refuses_is_built_again(build):
    build()
    for file in cached_files():
        disk_cache.programs().write(file.name, [b"not a program" * 10])
    assert [build(), build()] == [True, False]


def test_a_cache_that_cannot_be_written_is_harmless(build, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be, which stops root too")
    assert [build(), build()] == [True, True]
