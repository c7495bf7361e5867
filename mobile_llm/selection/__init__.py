"""Pick what a model runs on, and open it.

choice      the order in which targets are tried, and the reason for the one taken; shortcut remembers it
budget      whether a target's buffers fit
verdicts    whether its kernels are right: self_check runs the trials of a stand_in against the reference
tuning      which is fastest, by timing
findings    the cache of all of these; marker guards against a driver that reboots the phone
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from mobile_llm.compiler.program import Program
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Graph, KVType
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.gpu_runner import GroupTooLarge
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.runtime.numpy_executable import NumpyExecutable
from mobile_llm.runtime.runner import Progress
from mobile_llm.selection import budget, crash_sentinel, last_choice
from mobile_llm.selection.choice import SEE_DOCTOR, Choice, Pick, Request
from mobile_llm.selection.selftest.verdicts import Verdict, first_line
from mobile_llm.selection.targets import CPU_PLACES


def open_executable(
    graph: Graph,
    *,
    device: str,
    kernels: str | None,
    context: int,
    kv: KVType,
    ignore_memory: bool = False,
    notify: Callable[[str], None],
    progress: Progress | None = None,
    failed: Executable | None = None,
) -> Executable:
    """With `failed`, which it closes, the next target after that one. A refusal is never a DeviceError."""
    request = Request(graph, device, kernels, context, kv, ignore_memory)
    choice = Choice(request, progress or (lambda *_: None))
    if failed:
        return _take_over(failed, choice, notify)
    if device == "numpy":
        return _open_numpy(request)
    executable, pick = _open_as_last_time(choice) or _open_best(choice)
    for notice in filter(None, [pick.notice, budget.widening_notice(graph) if pick.target else None]):
        notify(notice)
    return executable


def _open_as_last_time(choice: Choice) -> tuple[Executable, Pick] | None:
    if known := last_choice.load(choice.request):
        with contextlib.suppress(DeviceError):
            return _open_kernels(choice, *known), known[0]
    return None


def _open_best(choice: Choice) -> tuple[Executable, Pick]:
    while (pick := choice.pick()).target:
        target = pick.target
        try:
            with crash_sentinel.marked(target):
                executable = _open_kernels(choice, pick, choice.programs[target.unthreaded])
        except GroupTooLarge as error:
            choice.verdicts[target.unthreaded] = Verdict("too wide", f"failed: {error}", limit=error.limit)
        except DeviceError as error:
            choice.verdicts[target.unthreaded] = Verdict("mishap", f"could not load the model: {first_line(error)}")
            choice.settled = False
        else:
            if choice.settled and not choice.failures:
                last_choice.save(choice.request, pick)
            return executable, pick
    numpy = _open_numpy(choice.request)
    numpy.info = replace(numpy.info, reason=pick.reason)
    return numpy, pick


def _open_kernels(choice: Choice, pick: Pick, program: Program) -> Executable:
    target = pick.target
    assert target
    executable = target.open(pick.reason).load(program, choice.progress)
    if pick.token_seconds:
        executable.keep_submissions_short(pick.token_seconds)
    return executable


def _open_numpy(request: Request) -> Executable:
    if not request.ignore_memory:
        budget.require_numpy(request.graph, request.context, request.kv)
    return NumpyExecutable(request.graph, request.context, request.kv)


def _take_over(failed: Executable, choice: Choice, notify: Callable[[str], None]) -> Executable:
    """A GPU is left for the CPU, and the CPU for NumPy. Where the GPU was asked for, it has only its other kernels."""
    failed.close()
    if not isinstance(failed, KernelExecutable):
        raise MobileLLMError("The model's results are not finite. Its file is probably damaged: download it again.")
    request, place = choice.request, f"the {failed.info.gpu}" if failed.info.gpu else "the CPU"
    cause = f"{place} gave results that are not finite" if failed.overflowed else f"{place} stopped working"
    if request.device == "gpu" and not failed.overflowed:
        raise MobileLLMError(f"T{cause[1:]}.\nStart again, with `--device auto` to go on with the CPU in such a case.")
    if request.device == "gpu":
        choice.failures = (*failed.failures, f"{failed.config.label} kernels on {place}")
    else:
        choice.failures = (*failed.failures, *([place] if failed.info.gpu else CPU_PLACES))
        choice.request = replace(request, device="cpu")
    try:
        executable, pick = _open_best(choice)
    except MobileLLMError as error:
        detail = str(error) if isinstance(error, budget.TooLarge) else f"Try `--device auto`; {SEE_DOCTOR}."
        raise MobileLLMError(f"T{cause[1:]}, and nothing can take over. {detail}") from error
    executable.failures, executable.info = choice.failures, replace(executable.info, reason=cause)
    notify(f"Going on with {f'the {pick.target.label}' if pick.target else 'NumPy, which is very slow'}, as {cause}.")
    return executable
