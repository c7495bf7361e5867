"""Run a function in a fresh interpreter, so that a driver that crashes or hangs takes only that one with it."""

import contextlib
import ctypes
import os
import pickle
import resource
import selectors
import signal
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import IO, Any, NoReturn, TypeVar

from mobile_llm.errors import DeviceError, MobileLLMError

Result = TypeVar("Result")

# The child takes the parent's import path. Unlike multiprocessing, it never runs the user's script again.
START = "import sys; sys.path[:] = sys.argv[2:]; from mobile_llm.device.child import _serve; _serve(int(sys.argv[1]))"
LENGTH = struct.Struct("<Q")  # before each pickled (kind, value) on the pipe
OUTPUT_KEPT = 4000  # bytes
PR_SET_PDEATHSIG = 1

_to_parent: IO[bytes] | None = None


class ChildFailed(DeviceError):
    """The message is a phrase, such as "crashed (SIGSEGV)", for the caller to build a sentence with."""

    last: Any = None  # the child's last `report`
    output: str = ""  # the end of what it printed


class ChildCrashed(ChildFailed):
    """It ended without an answer."""


class ChildHung(ChildFailed):
    """It was silent for longer than the limit."""


class ChildRaised(ChildFailed):
    """The function raised an exception, whose traceback ends `output`."""


def run(
    function: Callable[..., Result], *arguments: Any, limit: float, on_report: Callable[[Any], None] | None = None
) -> Result:
    """`function(*arguments)` in a child. The function is at the top level of a module; the rest is picklable.

    The child may be silent for `limit` seconds: each `report` from it goes to `on_report` and restarts the clock.
    However this call ends, the child and all that it started are gone.
    """
    with contextlib.ExitStack() as stack:
        try:
            request, output = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            pickle.dump((os.getpid(), function, arguments), request)
            request.seek(0)
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            try:
                command = [sys.executable, "-P", "-c", START, str(writer), *map(str, sys.path)]
                process = subprocess.Popen(
                    command, stdin=request, stdout=output, stderr=output, pass_fds=[writer], start_new_session=True
                )
            finally:
                os.close(writer)
        except OSError as error:
            raise ChildFailed(f"could not start ({error})") from error
        stack.callback(_end, process)
        last = None
        try:
            while True:
                (size,) = LENGTH.unpack(_receive(process, reader, LENGTH.size, limit))
                kind, value = pickle.loads(_receive(process, reader, size, limit))
                if kind == "result":
                    return value
                if kind == "raised":
                    raise ChildRaised(value)
                last = value
                if on_report:
                    on_report(value)
        except ChildFailed as failure:
            output.seek(max(0, os.fstat(output.fileno()).st_size - OUTPUT_KEPT))
            failure.last, failure.output = last, output.read(OUTPUT_KEPT).decode(errors="replace")
            raise


def report(message: Any) -> None:
    """Tell the parent of progress, and win another time limit. Outside a child it does nothing."""
    _send("report", message)


def _receive(process: subprocess.Popen[bytes], reader: int, size: int, limit: float) -> bytearray:
    received = bytearray()
    deadline = time.monotonic() + limit
    with selectors.DefaultSelector() as selector:
        selector.register(reader, selectors.EVENT_READ)
        while len(received) < size:
            if not selector.select(deadline - time.monotonic()):
                raise ChildHung(f"hung (no answer in {limit:g} s)")
            if not (chunk := os.read(reader, min(size - len(received), 1 << 20))):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                raise ChildCrashed(f"crashed ({_cause(process.returncode)})")
            received += chunk
    return received


def _cause(status: int | None) -> str:
    return next((number.name for number in signal.Signals if -number == status), f"exit status {status}")


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck in the GPU's kernel driver outlives even SIGKILL
        process.wait(2)


def _send(kind: str, value: Any) -> None:
    if _to_parent:
        message = pickle.dumps((kind, value))
        _to_parent.write(LENGTH.pack(len(message)) + message)
        _to_parent.flush()


def _serve(writer: int) -> NoReturn:
    global _to_parent
    os.set_inheritable(writer, False)
    _to_parent = os.fdopen(writer, "wb")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):  # Android kills the parent with no chance to tidy up
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    try:
        parent, function, arguments = pickle.load(sys.stdin.buffer)
        if os.getppid() == parent:
            _send("result", function(*arguments))
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        _send("raised", str(error) if isinstance(error, MobileLLMError) else f"{type(error).__name__}: {error}")
    os._exit(0)  # some drivers crash or hang in their exit handlers
