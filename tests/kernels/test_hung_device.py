"""An OpenCL queue that really stops, behind an event that nobody completes."""

import signal
import threading
from dataclasses import replace

import pytest
from support.backends import open_path
from support.op_checks import graph_with

from mobile_llm.device.driver import load_opencl
from mobile_llm.errors import DeviceError
from mobile_llm.runtime import watch


def stopped_backend(polling):
    """With a step under way, and the event that would let it run."""
    backend = open_path(graph_with([]), "generic")
    runner, cl = backend.runner, load_opencl()
    runner.config = replace(runner.config, polling=polling)
    backend.submit([1], 1)
    assert len(backend.candidates()[0].tokens) > 0
    stopper = cl.UserEvent(runner._queue.context)
    cl.enqueue_barrier(runner._queue, wait_for=[stopper])
    backend.submit([2], 1)
    return backend, stopper


@pytest.mark.parametrize("polling", [False, True])
@pytest.mark.parametrize("waiting", ["wait", "candidates"])
def test_a_step_that_never_ends_is_an_error_and_the_model_still_closes(polling, waiting, monkeypatch):
    backend, stopper = stopped_backend(polling)
    monkeypatch.setattr(watch, "LIMIT_SECONDS", 0.2)
    try:
        with pytest.raises(DeviceError, match="no answer"):
            getattr(backend, waiting)()
        backend.close()
    finally:
        stopper.set_status(load_opencl().command_execution_status.COMPLETE)


@pytest.mark.parametrize("polling", [False, True])
def test_ctrl_c_during_a_wait_leaves_nothing_mapped(polling):
    """A kernel may not run on a mapped buffer, and a handler's traceback keeps every local alive."""
    backend, stopper = stopped_backend(polling)
    runner, cl = backend.runner, load_opencl()
    interrupt = threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt) as kept:
            interrupt.start()
            backend.candidates()
    finally:
        stopper.set_status(cl.command_execution_status.COMPLETE)
    runner.wait()
    assert kept.tb and runner._memory[backend.program.candidates].map_count == 0
