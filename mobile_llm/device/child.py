"""Child processes that cannot outlive us, and whose time limits count only the time in which both sides could run.

`Child` supervises any command. `run` calls a function in a fresh interpreter on top of it, so that a driver that
crashes or hangs takes only that one with it.
"""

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
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NoReturn, TypeVar

from mobile_llm.device import clock
from mobile_llm.errors import DeviceError, MobileLLMError

Result = TypeVar("Result")

# The child takes the parent's import path. Unlike multiprocessing, it never runs the user's script again.
START = "import sys; sys.path[:] = sys.argv[1:]; from mobile_llm.device.child import _serve; _serve()"
GREETING = b"\0ready\0"  # what Python's start-up files may have printed ends here
LENGTH = struct.Struct("<Q")  # before each pickled (kind, value) on the pipe
REPORT, RESULT, RAISED = range(3)  # those kinds
LONGEST_ANSWER = 1 << 16  # bytes, of a command
OUTPUT_KEPT = 4000  # bytes
PR_SET_PDEATHSIG = 1
# These come from Android or the user, and say nothing about what the child was doing.
KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGXCPU)
# The shell runs the command, then waits on a pipe that only we can write to. However we end, kill -9 included, the
# pipe closes, and the shell kills its whole process group: Termux's commands are scripts with children of their own.
LEASH = '"$@" & exec >&-; read -r _; kill -KILL $!; wait; kill -KILL 0'

_to_parent: IO[bytes] | None = None


class ChildFailed(DeviceError):
    """The message is a phrase, such as "crashed (SIGSEGV)", for the caller to build a sentence with."""

    last: Any = None  # the child's last `report`
    output: str = ""  # the end of what it printed


class ChildInterrupted(ChildFailed):
    """It was killed from outside, or could not start. That is no verdict on its work."""


class ChildCrashed(ChildFailed):
    """It ended by itself without an answer."""


class ChildHung(ChildFailed):
    """It was silent for longer than the limit."""


class ChildRaised(ChildFailed):
    """The function raised an exception, whose traceback ends `output`."""

    kind: type[Exception] = Exception  # its nearest class among Python's and this package's


class Child:
    """At most one process at a time, in a group of its own. `stop` and `close` may be called from any thread."""

    def __init__(self, on_wait: Callable[[], bool] = bool) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.output = b""  # the end of its standard error
        self._on_wait, self._unread, self._closed = on_wait, bytearray(), False
        self._lock = threading.Lock()  # held while the pipes are in use

    def start(self, command: Sequence[str], env: Mapping[str, str] | None = None, niceness: int = 0) -> None:
        """Start the command, unless it is still running. Its group is out of reach of Ctrl-C, and is killed whole."""
        if self.process and self.process.poll() is not None:
            self.stop()
        with self._lock:
            if self._closed:
                raise ChildInterrupted("was closed")
            if not self.process:
                self.process, self._unread = _spawn(command, env, niceness), bytearray()

    def send(self, request: bytes) -> None:
        """If the process has ended, the next read tells how."""
        left = memoryview(request)
        with self._lock, contextlib.suppress(BrokenPipeError):
            while left and self.process and self.process.stdin:
                left = left[self.process.stdin.write(left) :]

    def read_until(self, ending: bytes, limit: float) -> bytes:
        """Its standard output, up to and with `ending`, or up to its end."""
        self._wait_for(lambda: ending in self._unread or len(self._unread) > LONGEST_ANSWER, limit)
        if len(self._unread) > LONGEST_ANSWER:
            raise ChildFailed("printed without end")
        answer, found, self._unread = self._unread.partition(ending)
        return bytes(answer + found)

    def read(self, size: int, limit: float) -> bytes:
        if not self._wait_for(lambda: len(self._unread) >= size, limit):
            status = self.stop(grace=1)
            cause = next((number.name for number in signal.Signals if -number == status), f"exit status {status}")
            killed = any(-number == status for number in KILLS)
            raise ChildInterrupted(f"was killed ({cause})") if killed else ChildCrashed(f"crashed ({cause})")
        answer = bytes(self._unread[:size])
        del self._unread[:size]
        return answer

    def stop(self, grace: float = 0.2) -> int | None:
        """Closes its input, and after `grace` seconds kills its group. Its exit status, if it ended before that."""
        process, self.process = self.process, None
        if not (process and process.stdin and process.stdout and process.stderr):
            return None
        with self._lock, process.stdout, process.stderr:
            process.stdin.close()
            try:
                return _wait(process, grace)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                _wait(process, 2)  # one stuck in the GPU's kernel driver outlives even SIGKILL

    def close(self) -> None:
        """For good."""
        self._closed = True
        self.stop()

    def _wait_for(self, enough: Callable[[], bool], limit: float) -> bool:
        """False if its standard output ends first."""
        with self._lock, selectors.PollSelector() as selector:
            process, timeouts = self.process, clock.timeouts(limit)
            if not (process and process.stdout and process.stderr):
                raise ChildInterrupted("was closed")
            for pipe in (process.stdout, process.stderr):
                selector.register(pipe, selectors.EVENT_READ)
            while not enough():
                if self.process is not process or self._closed:
                    raise ChildInterrupted("was closed")
                if self._on_wait() or _is_stopped(process):
                    timeouts = clock.timeouts(limit)
                if (timeout := next(timeouts, None)) is None:
                    raise ChildHung(f"hung (no answer in {limit:g} s)")
                ready = {key.fileobj: os.read(key.fd, 1 << 20) for key, _ in selector.select(timeout)}
                self.output = (self.output + ready.get(process.stderr, b""))[-OUTPUT_KEPT:]
                self._unread += ready.get(process.stdout, b"")
                if ready.get(process.stdout) == b"":
                    return False
                if ready.get(process.stderr) == b"":
                    selector.unregister(process.stderr)
        return True


def shell(script: str, *arguments: str) -> list[str]:
    """Termux has no /bin/sh of its own, and Android before 10 has none at all."""
    return ["/bin/sh" if os.path.exists("/bin/sh") else "sh", "-c", script, "sh", *arguments]


def leashed(command: Sequence[str]) -> list[str]:
    """For a command that does not end by itself when its input closes."""
    return shell(LEASH, *command)


def run(
    function: Callable[..., Result],
    *arguments: Any,
    limit: float,
    on_report: Callable[[Any], None] = lambda _: None,
    on_wait: Callable[[], bool] = bool,
    niceness: int = 0,
) -> Result:
    """`function(*arguments)` in a child. The function is at the top level of a module; the rest is picklable.

    The child may be silent for `limit` seconds: each `report` from it goes to `on_report` and restarts the clock.
    `on_wait` is called several times a second; it may raise, or restart the clock by returning True. However this
    call ends, the child and all that it started are gone.
    """
    child, last = Child(on_wait), None
    try:
        child.start([sys.executable, "-P", "-c", START, *map(str, sys.path)], niceness=niceness)
        child.read_until(GREETING, limit)
        child.send(pickle.dumps((os.getpid(), function, arguments)))
        while True:
            (size,) = LENGTH.unpack(child.read(LENGTH.size, limit))
            kind, value = pickle.loads(child.read(size, limit))
            if kind == RESULT:
                return value
            if kind == RAISED:
                raised = ChildRaised(value[1])
                raised.kind = value[0]
                raise raised
            on_report(last := value)
    except ChildFailed as failure:
        failure.last, failure.output = last, child.output.decode(errors="replace")
        raise
    finally:
        child.stop(grace=0)


def report(message: Any) -> None:
    """Tell the parent of progress, and win another time limit. Outside a child it does nothing."""
    _send(REPORT, message)


def _spawn(command: Sequence[str], env: Mapping[str, str] | None, niceness: int) -> subprocess.Popen[bytes]:
    """Linux may schedule by sessions, and then heeds a priority only within ours."""
    apart: dict[str, Any] = {"process_group": 0} if niceness else {"start_new_session": True}
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, **apart)
    except OSError as error:
        raise ChildInterrupted(f"could not start ({error})") from error
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + niceness)
    return process


def _wait(process: subprocess.Popen[bytes], limit: float) -> int | None:
    for timeout in clock.timeouts(limit):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(timeout)
    return None


def _is_stopped(process: subprocess.Popen[bytes]) -> bool:
    try:
        return bool(os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    except (ChildProcessError, AttributeError):  # it has ended, or the system has no waitid
        return False


def _send(kind: int, value: Any) -> None:
    if _to_parent:
        message = pickle.dumps((kind, value))
        _to_parent.write(LENGTH.pack(len(message)) + message)
        _to_parent.flush()


def _serve() -> NoReturn:
    global _to_parent
    _to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):  # Android kills the parent with no chance to tidy up
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    try:
        _to_parent.write(GREETING)
        _to_parent.flush()
        parent, function, arguments = pickle.load(sys.stdin.buffer)
        if os.getppid() == parent:
            _send(RESULT, function(*arguments))
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        kind = next(kind for kind in type(error).__mro__ if kind.__module__.startswith(("builtins", "mobile_llm")))
        _send(RAISED, (kind, str(error) if isinstance(error, MobileLLMError) else f"{type(error).__name__}: {error}"))
    os._exit(0)  # some drivers crash or hang in their exit handlers
