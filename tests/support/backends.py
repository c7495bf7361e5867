"""Kernel backends built by hand, with no self-check or tuning, and ways to feed them.

A path says where kernels run: "native", "pocl", "arm" (under QEMU), a GPU family on the first OpenCL device, or "gpu"
for that device's own family. A colon and the name of a dot product may follow. To run the tests on other paths than
they name, as on a phone or a desktop's GPU:

    MOBILE_LLM_TEST_PATHS=adreno,mali pytest tests/kernels -k on_path
"""

import os
from functools import cache

import numpy as np
import pytest
from support.emulated_arm import EmulatedRunner
from support.programs import need

from mobile_llm.backends.base import Info
from mobile_llm.backends.cpu_runner import NativeRunner, PoCLRunner
from mobile_llm.backends.gpu_runner import GPURunner, GroupTooLarge
from mobile_llm.backends.kernel_backend import KernelBackend
from mobile_llm.backends.lowering import lower
from mobile_llm.device import cpu as processor
from mobile_llm.device.driver import find_devices
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import cpu, families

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


def variant_and_runner(path):
    kind, _, dot = path.partition(":")
    if kind in ("native", "pocl", "arm"):
        variants = cpu.variants(ARM_FEATURES if kind == "arm" else processor.features())
    else:
        profile = opencl_device()[0]
        variants = families.variants(profile.family if kind == "gpu" else kind, profile)
    variant = next((variant for variant in variants if dot in ("", variant.dot)), None)
    if variant is None:
        pytest.skip(f"this device has no {dot}")
    if kind == "native":
        need("clang")
        return variant, NativeRunner(variant, THREADS)
    if kind == "arm":
        return variant, EmulatedRunner(variant, THREADS)
    if kind == "pocl":
        return variant, PoCLRunner(variant, THREADS, *opencl_device())
    return variant, GPURunner(variant, *opencl_device())


def open_path(plan, path, context=256, kv="f16", max_alloc=1 << 30, *, share=True):
    variant, runner = variant_and_runner(path)
    if isinstance(runner, GPURunner):
        max_alloc = min(max_alloc, runner.profile.max_alloc)
    info = Info(path, "", None, variant.family, "")
    while True:
        program = lower(plan, variant, context, kv, max_alloc, share=share)
        try:
            return KernelBackend(program, runner, variant, context, info, lambda *_: None)
        except GroupTooLarge as error:
            variant = variant.within(error.limit)
            runner = GPURunner(variant, *opencl_device())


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
