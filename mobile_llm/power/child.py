"""Helper processes that cannot outlive us, and that are read with a deadline."""

import contextlib
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

from mobile_llm.power.readings import SensorError

TIMEOUT = 10.0
MAX_OUTPUT = 1 << 16

# The shell runs the command, then waits on a pipe that only we can write to. However we end, kill -9 included, the
# pipe closes, and the shell kills its whole process group: Termux's commands are scripts with children of their own.
LEASH = '"$@" & exec >&-; read -r _; kill -KILL $!; wait; kill -KILL 0'


def leashed(command: Sequence[str]) -> list[str]:
    return shell(LEASH, *command)


def shell(script: str, *arguments: str) -> list[str]:
    """Termux has no /bin/sh of its own, and Android before 10 has none at all."""
    return ["/bin/sh" if os.path.exists("/bin/sh") else "sh", "-c", script, "sh", *arguments]


class Child:
    """At most one process at a time, which must end by itself when its input closes. `close` is for any thread."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.closed = False
        self.lock = threading.Lock()

    def start(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Start the command, unless it is still running."""
        if self.process and self.process.poll() is not None:
            self.stop()
        with self.lock:
            if self.closed:
                raise SensorError("closed")
            self.process = self.process or subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=env,
                start_new_session=True,  # out of reach of Ctrl-C, and a group that can be killed whole
            )

    def ask(self, timeout: float, request: bytes = b"", until: bytes | None = None) -> bytes:
        """The output, up to its end or until it ends with `until`."""
        with self.lock:
            if not (self.process and self.process.stdin and self.process.stdout):
                raise SensorError("closed")
            if request:
                self.process.stdin.write(request)
            pipe = os.fdopen(os.dup(self.process.stdout.fileno()), "rb", 0)  # ours, whenever `stop` closes the other
        output, deadline = b"", time.monotonic() + timeout
        with pipe, selectors.PollSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while not (until and output.endswith(until)):
                if (left := deadline - time.monotonic()) <= 0 or not selector.select(left):
                    raise SensorError(f"no answer in {timeout:g} s")
                if not (data := pipe.read(MAX_OUTPUT)):
                    break
                output += data
                if len(output) > MAX_OUTPUT:
                    raise SensorError("printed without end")
        return output

    def stop(self, grace: float = 0.2) -> None:
        with self.lock:
            process, self.process = self.process, None
            if not (process and process.stdin and process.stdout):
                return
            with process.stdout:
                process.stdin.close()
                try:
                    process.wait(grace)
                except subprocess.TimeoutExpired:
                    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                        os.killpg(process.pid, signal.SIGKILL)
                        process.wait(1)

    def close(self) -> None:
        self.closed = True
        self.stop()
