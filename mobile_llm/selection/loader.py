"""Puts a graph on a device: select, compile, load. It also prepares a better device, and replaces one that fails."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import replace

from mobile_llm import disk_cache
from mobile_llm.compiler.program import Program
from mobile_llm.device import activity
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Graph
from mobile_llm.runtime.device import Device
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.gpu_runner import GroupTooLarge
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.runtime.numpy_executable import NumpyExecutable
from mobile_llm.runtime.runner import Progress, no_progress
from mobile_llm.selection import budget, crash_sentinel, exact_paths, last_choice, streaming
from mobile_llm.selection.background import Preparation
from mobile_llm.selection.effort import AtStart, Effort
from mobile_llm.selection.request import Choice, Request
from mobile_llm.selection.selector import SEE_DOCTOR, Selector
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.selftest.verdicts import Outcome, Verdict, first_line
from mobile_llm.selection.targets import CPU_PLACES


class Loader:
    """For one model. A refusal is never a DeviceError. `may_work` says whether the phone can afford background work."""

    def __init__(
        self,
        request: Request,
        notify: Callable[[str], None],
        progress: Progress = no_progress,
        may_work: Callable[[], bool] = lambda: True,
    ) -> None:
        request = streaming.within_memory(request)
        self.request, self._notify, self._progress, self._may_work = request, notify, progress, may_work
        self._selector = Selector(request, AtStart(progress))
        self._remembered = None if request.device == "numpy" else last_choice.load(request)
        self._loaded: tuple[Choice, KernelExecutable | NumpyExecutable] | None = None
        self._beside: dict[Graph, Executable] = {}
        self._said: set[str] = set()
        self.preparation: Preparation | None = None
        self._moving = False  # to a better device

    def select(self) -> Choice:
        return self._remembered[0] if self._remembered else self._selector.select()

    def compile(self, choice: Choice) -> Program | None:
        """None for NumPy. A verdict belongs to a program, so selecting has mostly compiled it already."""
        if self._remembered:
            return self._remembered[1]
        return self._selector.programs[choice.target.unplaced] if choice.target else None

    def load(self, choice: Choice, program: Program | None) -> Executable | None:
        """None if the device will not take it. The next `select` then gives another choice."""
        selector, remembered, self._remembered = self._selector, self._remembered, None
        if not (choice.target and program):
            return self._load_numpy(choice)
        target, nbytes = choice.target, budget.program_bytes(program)
        crowding = budget.crowding_notice(target, nbytes)
        try:
            with activity.busy(), contextlib.nullcontext() if remembered else crash_sentinel.armed(target):
                executable = target.open(choice.reason).load(program, self._progress)
        except GroupTooLarge as error:
            selector.verdicts[target.unplaced] = Verdict(Outcome.TOO_WIDE, f"failed: {error}", limit=error.limit)
            return None
        except DeviceError as error:
            verdict = Verdict(Outcome.MISHAP, f"could not load the model: {first_line(error)}")
            selector.verdicts[target.unplaced], selector.settled = verdict, False
            return None
        if choice.token_seconds:
            executable.keep_submissions_short(choice.token_seconds)
        self._loaded = choice, executable
        if not selector.failures:
            self._say(choice.notice, crowding, budget.widening_notice(self.request.graph))
            self._say(exact_paths.notice(self.request.graph, target.config))
            self._say(None if self._moving else streaming.notice(self.request.graph, executable))
            if not remembered:
                self._keep(choice, nbytes)
        return executable

    def load_best(self) -> Executable:
        while True:
            choice = self.select()
            if executable := self.load(choice, self.compile(choice)):
                return executable

    def beside(self, graph: Graph, context: int) -> Executable:
        """A further graph on the same device, checked and within the budget, sharing what it has in common.

        It stays loaded until `release`, or until the model's own executable is replaced: ask for it before each use.
        Under "auto", a graph without states that the GPU cannot take goes to the CPU.
        """
        assert self._loaded
        if graph not in self._beside:
            (choice, first), request = self._loaded, replace(self.request, graph=graph, context=context, memory=None)
            try:
                self._beside[graph] = self._load_beside(choice, first, request)
            except MobileLLMError as refusal:
                if graph.states or not choice.on_gpu or request.device != "auto" or request.kernels:
                    raise
                self._beside[graph] = Loader(replace(request, device="cpu"), self._notify, self._progress).load_best()
                self._say(f"{first_line(refusal)}, so that part runs on the CPU.")
        return self._beside[graph]

    def release(self, graph: Graph) -> None:
        if executable := self._beside.pop(graph, None):
            executable.close()

    def has_better(self) -> bool:
        """Whether the background has found the other device faster. If so, `replace` moves the model there."""
        if self._loaded and self.preparation and (found := self.preparation.choice):
            self._moving |= bool(found.target) and found.on_gpu != self._loaded[0].on_gpu
            if not self._moving:
                self._loaded[1].info = replace(self._loaded[1].info, reason=found.reason)
                self._say(self.preparation.notice)
        return self._moving

    def finish_tuning(self) -> bool:
        """Does at once what was left to the background. If that finds anything better, `replace` takes it."""
        if self._loaded and self._selector.pending and not self._selector.failures:
            self._stop_preparing()
            request = replace(self.request, held_bytes=self._held_bytes())
            self._moving = Selector(request, Effort(self._progress)).select() != self._loaded[0]
        return self._moving

    def replace(self, old: Executable) -> Executable:
        """Closes it, and loads the model on the better device, or else on the next after one that has failed."""
        self.close()
        old.close()
        if not self._moving:
            return self._take_over(old)
        self._selector = Selector(self.request, AtStart(self._progress, may_time=False))
        executable = self.load_best()
        self._moving = False
        if executable.info.gpu != old.info.gpu:
            self._notify(f"Going on with the {executable.info.gpu or 'CPU'}, as {executable.info.reason}.")
        return executable

    def close(self) -> None:
        """All but the model's own executable."""
        self._stop_preparing()
        for graph in list(self._beside):
            self.release(graph)

    def _load_numpy(self, choice: Choice) -> Executable:
        request = self.request
        if not request.ignore_memory:
            budget.require_numpy(request.graph, request.context, request.kv)
        most_kept = request.memory and int(request.memory * streaming.MB)
        executable = NumpyExecutable(request.graph, request.context, request.kv, most_kept=most_kept or None)
        if request.device != "numpy":
            executable.info = replace(executable.info, reason=choice.reason)
        self._loaded = choice, executable
        self._say(None if self._selector.failures else choice.notice)
        return executable

    def _load_beside(self, choice: Choice, first: KernelExecutable | NumpyExecutable, request: Request) -> Executable:
        if isinstance(first, NumpyExecutable):
            return NumpyExecutable(request.graph, request.context, request.kv, memory=first.memory)
        assert choice.target and isinstance(first.device, Device)
        target, graph, kv = choice.target, request.graph, request.kv
        try:
            program = first.device.compile(graph, request.context, kv)
            shared = sum(buffer.nbytes for buffer in {*program.buffers} & {*first.program.buffers})
            nbytes, room = budget.program_bytes(program) - shared, budget.room_on(target)
            if nbytes > room.nbytes and not request.ignore_memory:
                raise budget.TooLarge.of(nbytes, room, request.context, 0, kv)
            known = verdicts.remembered(target, program)
            verdict = known or verdicts.find(target, graph, program, kv, Effort(self._progress))
            if verdict.outcome is not Outcome.PASSED:
                raise MobileLLMError(f"The {target.label} {verdict.detail}.\nTry another `--device`; {SEE_DOCTOR}.")
            with activity.busy(), contextlib.nullcontext() if known else crash_sentinel.armed(target):
                executable = first.device.load(program, self._progress)
        except DeviceError as error:
            cause = f"The {target.label} cannot take all of the model: {first_line(error)}"
            raise MobileLLMError(f"{cause}.\nTry another `--device`; {SEE_DOCTOR}.") from error
        if choice.token_seconds and graph.matrices:
            share = budget.weights_in(graph) / budget.weights_in(self.request.graph)
            executable.keep_submissions_short(share * choice.token_seconds)
        return executable

    def _take_over(self, failed: Executable) -> Executable:
        """A GPU is left for the CPU, and the CPU for NumPy. A GPU that was asked for has only its other kernels."""
        if not isinstance(failed, KernelExecutable):
            raise MobileLLMError("The model's results are not finite. Its file is probably damaged: download it again.")
        request, place = self.request, f"the {failed.info.gpu}" if failed.info.gpu else "the CPU"
        cause = f"{place} gave results that are not finite" if failed.overflowed else f"{place} stopped working"
        if request.device == "gpu" and not failed.overflowed:
            raise MobileLLMError(f"T{cause[1:]}.\nStart again with `--device auto`, which goes on with the CPU.")
        if request.device == "gpu":
            failures = (*failed.failures, f"{failed.config.label} kernels on {place}")
        else:
            failures = (*failed.failures, *([place] if failed.info.gpu else CPU_PLACES))
            request = replace(request, device="cpu")
        self._selector = Selector(request, AtStart(self._progress), failures=failures)
        try:
            executable = self.load_best()
        except MobileLLMError as error:
            detail = str(error) if isinstance(error, budget.TooLarge) else f"Try `--device auto`; {SEE_DOCTOR}."
            raise MobileLLMError(f"T{cause[1:]}, and nothing can take over. {detail}") from error
        executable.failures, executable.info = failures, replace(executable.info, reason=cause)
        target = self._loaded and self._loaded[0].target
        self._notify(f"Going on with {f'the {target.label}' if target else 'NumPy, which is very slow'}, as {cause}.")
        return executable

    def _keep(self, choice: Choice, nbytes: int) -> None:
        """A choice with work left is made again in the background. One without is remembered."""
        if self._selector.pending and disk_cache.can_save():
            self.preparation = Preparation(self._selector, nbytes, self._may_work)
            weakref.finalize(self, self.preparation.stop)
        elif self._selector.settled and not self._selector.pending:
            last_choice.save(self.request, choice)

    def _held_bytes(self) -> int:
        executable = self._loaded and self._loaded[1]
        return budget.program_bytes(executable.program) if isinstance(executable, KernelExecutable) else 0

    def _stop_preparing(self) -> None:
        if preparation := self.preparation:
            self.preparation = None
            preparation.stop()

    def _say(self, *notices: str | None) -> None:
        """Each only once."""
        for notice in notices:
            if notice and notice not in self._said:
                self._said.add(notice)
                self._notify(notice)
