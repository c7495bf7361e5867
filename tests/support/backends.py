"""Executables built by hand, with no self-check or tuning, and ways to feed them.

A path says where kernels run: "numpy", "native", "arm" (under QEMU), a GPU family on the first OpenCL device, or "gpu"
for that device's own family. A colon and the name of a dot product may follow. To run the tests on other paths than
they name, as on a phone or a desktop's GPU:

    MOBILE_LLM_TEST_PATHS=adreno,mali pytest tests/kernels -k on_path
"""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.emulated_arm import EmulatedRunner
from support.one_sequence import OneSequence, open_numpy
from support.programs import need

from mobile_llm.compiler import compile_graph
from mobile_llm.device import cpu as processor
from mobile_llm.device.driver import find_devices
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import cpu, families
from mobile_llm.runtime.cpu_runner import CPURunner
from mobile_llm.runtime.device import Device
from mobile_llm.runtime.executable import Info
from mobile_llm.runtime.gpu_runner import GPURunner, GroupTooLarge

THREADS = 2
ARM_FEATURES = frozenset({"neon", "dotprod", "i8mm"})


@cache
def opencl_device():
    try:
        return find_devices()[0]
    except DeviceError as error:
        pytest.skip(str(error))


def on_paths(*quick, slow=()):
    """Gives a test the parameter `path`."""
    if chosen := os.environ.get("MOBILE_LLM_TEST_PATHS"):
        quick, slow = chosen.split(","), ()
    paths = [*quick, *(pytest.param(path, marks=pytest.mark.slow) for path in slow)]
    return pytest.mark.parametrize("path", paths, ids="on_path_{}".format)


def config_and_runner(path):
    kind, _, dot = path.partition(":")
    if kind in ("native", "arm"):
        configs = cpu.configs(ARM_FEATURES if kind == "arm" else processor.features())
    else:
        profile = opencl_device()[0]
        configs = families.configs(profile.family if kind == "gpu" else kind, profile)
    config = next((config for config in configs if dot in ("", config.dot)), None)
    if config is None:
        pytest.skip(f"this device has no {dot}")
    if kind == "native":
        need("clang")
        return config, CPURunner(config, THREADS)
    if kind == "arm":
        return config, EmulatedRunner(config, THREADS)
    return config, GPURunner(config, *opencl_device())


def open_path(graph, path, context=256, kv="f16", max_alloc=1 << 30, *, share=True, chunk=64):
    """The chunk is no longer than `chunk`, so that a short prompt has several."""
    if path == "numpy":
        return open_numpy(graph, context, kv)
    config, runner = config_and_runner(path)
    config = replace(config, chunk=min(config.chunk, chunk))
    max_alloc = min(max_alloc, runner.max_alloc)
    info = Info(path, "", None, config.family, "")
    while True:
        program = compile_graph(graph, config, context, kv, max_alloc, share=share)
        try:
            return OneSequence(Device(runner, info).load(program))
        except GroupTooLarge as error:
            config = config.within(error.limit)
            runner = GPURunner(config, *opencl_device())


def decoded_logits(backend, tokens, step=1):
    """The logits of all the tokens, fed `step` at a time from the backend's position."""
    rows = []
    for start in range(0, len(tokens), step):
        some = tokens[start : start + step]
        backend.submit(some, len(some))
        rows += [backend.logits(output) for output in range(len(some))]
    return np.array(rows)


def check_rewinding(backend, assert_continues):
    """To its earliest position and to the start, but no further either way."""
    earliest = backend.earliest
    for position in (backend.position + 1, earliest - 1):
        with pytest.raises(ValueError, match="cannot rewind"):
            backend.rewind(position)
    backend.rewind(earliest or 5)
    assert backend.earliest == earliest
    assert_continues()
    backend.rewind(0)
    assert_continues()
