"""Pick what a model runs on."""

from collections.abc import Callable

from mobile_llm.backends.base import Backend, KVType
from mobile_llm.backends.numpy_backend import NumpyBackend
from mobile_llm.backends.ops import Plan
from mobile_llm.errors import MobileLLMError


def open_backend(
    plan: Plan,
    *,
    device: str,
    kernels: str | None,
    context: int,
    kv: KVType,
    ignore_memory: bool = False,
    notify: Callable[[str], None],
    progress: Callable[[str, int, int], None] | None = None,
    failed: Backend | None = None,
) -> Backend:
    if failed:
        failed.close()
        raise MobileLLMError("The model's results are not finite. Its file is probably damaged: download it again.")
    return NumpyBackend(plan, context, kv)
