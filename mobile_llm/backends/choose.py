"""Pick what a model runs on."""

from collections.abc import Callable

from mobile_llm.backends.base import Backend, Info, KVType
from mobile_llm.backends.cpu_runner import NativeRunner, PoCLRunner
from mobile_llm.backends.gpu_runner import GPURunner
from mobile_llm.backends.kernel_backend import KernelBackend
from mobile_llm.backends.lowering import lower
from mobile_llm.backends.numpy_backend import NumpyBackend
from mobile_llm.backends.ops import Plan
from mobile_llm.backends.runner import Progress, Runner
from mobile_llm.device import cpu as processor
from mobile_llm.device.driver import find_devices
from mobile_llm.errors import MobileLLMError
from mobile_llm.kernels import compilers, cpu, families


def open_backend(
    plan: Plan,
    *,
    device: str,
    kernels: str | None,
    context: int,
    kv: KVType,
    ignore_memory: bool = False,
    notify: Callable[[str], None],
    progress: Progress | None = None,
    failed: Backend | None = None,
) -> Backend:
    if failed:
        failed.close()
        raise MobileLLMError("The model's results are not finite. Its file is probably damaged: download it again.")
    if device == "numpy":
        return NumpyBackend(plan, context, kv)
    progress = progress or (lambda *_: None)
    runner: Runner
    if device == "gpu" or kernels not in (None, "cpu"):
        profile, handle = find_devices()[0]
        shared = families.variants(kernels or profile.family, profile)[0]
        info = Info("opencl", profile.vendor, profile.title, shared.family, "asked for")
        runner = GPURunner(shared, profile, handle)
        return KernelBackend(
            lower(plan, shared, context, kv, profile.max_alloc), runner, shared, context, info, progress
        )
    variant, threads = cpu.variants(processor.features())[0], len(processor.usable_cores())
    native = bool(compilers.find_clang())
    runner = NativeRunner(variant, threads) if native else PoCLRunner(variant, threads, *find_devices()[-1])
    info = Info("native" if native else "opencl", "cpu", None, "cpu", "the CPU")
    return KernelBackend(lower(plan, variant, context, kv, 1 << 30), runner, variant, context, info, progress)
