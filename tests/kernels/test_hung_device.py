"""An OpenCL queue that really stops, behind an event that nobody completes."""

from dataclasses import replace

import pytest
from support.backends import open_path
from support.op_checks import plan_with

from mobile_llm.backends import watch
from mobile_llm.device.driver import load_opencl
from mobile_llm.errors import DeviceError


@pytest.mark.parametrize("polling", [False, True])
@pytest.mark.parametrize("waiting", ["wait", "candidates"])
def test_a_step_that_never_ends_is_an_error_and_the_model_still_closes(polling, waiting, monkeypatch):
    backend = open_path(plan_with([]), "generic")
    runner, cl = backend.runner, load_opencl()
    runner.variant = replace(runner.variant, polling=polling)
    backend.submit([1], 1)
    assert len(backend.candidates()[0].tokens) > 0

    monkeypatch.setattr(watch, "SLICE_SECONDS", 0.002)
    never = cl.UserEvent(runner._queue.context)
    cl.enqueue_barrier(runner._queue, wait_for=[never])
    try:
        backend.submit([2], 1)
        with pytest.raises(DeviceError, match="no answer"):
            getattr(backend, waiting)()
        backend.close()
    finally:
        never.set_status(cl.command_execution_status.COMPLETE)
