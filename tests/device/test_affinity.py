import contextlib
import os
import threading

import pytest
from support import backends
from support.op_checks import graph_with

from mobile_llm.device import affinity, cpu, driver
from mobile_llm.device.affinity import Affinity, Placement, for_gpu_host, for_workers


def cores(*khz):
    return [cpu.Core(number, speed) for number, speed in enumerate(khz)]


@pytest.mark.parametrize(
    ("khz", "tried"),
    [
        ([3, 2, 2, 2, 1, 1, 1, 1], ["4 pinned", "4", "8", "6"]),
        ([4, 3, 3, 3, 3, 1, 1, 1], ["5 pinned", "5", "8", "3 pinned", "3"]),
        ([2, 2, 1, 1, 1, 1, 1, 1], ["8", "2 pinned", "2", "4", "6"]),
        ([0] * 8, ["8", "4"]),
        ([0, 0], ["2"]),
        ([1], ["1"]),
    ],
)
def test_the_workers_candidates_follow_the_clusters(khz, tried):
    assert [f"{each.threads}{' pinned' * each.pinned}" for each in for_workers(cores(*khz))] == tried


@pytest.mark.parametrize(
    ("khz", "masks"),
    [
        ([3, 2, 2, 1], [{0, 1, 2}, None]),
        ([3, 3, 2, 1], [{0, 1, 2}, None, {0, 1}]),
        ([2, 1], [{0}, None]),
        ([1, 1], [None]),
    ],
)
def test_a_gpus_threads_start_off_the_little_cores(khz, masks):
    assert [each.resolve(cores(*khz), for_gpu_host)[1] for each in for_gpu_host(cores(*khz))] == masks


@pytest.mark.parametrize(
    ("tuned_on", "now", "resolved"),
    [
        ([3, 2, 2, 2, 1, 1], [3, 2, 2, 2, 1, 1], (4, {0, 1, 2, 3})),
        ([3, 2, 2, 2, 1, 1], [2, 2, 1, 1], (2, {0, 1})),
        ([3, 2, 2, 2, 1, 1], [1, 1], (2, None)),
        ([1], [3, 2, 2, 2, 1, 1], (4, {0, 1, 2, 3})),
    ],
)
def test_a_placement_follows_the_usable_cores(tuned_on, now, resolved):
    assert for_workers(cores(*tuned_on))[0].resolve(cores(*now), for_workers) == resolved
    assert Placement(3).resolve(cores(*now), for_workers) == (3, None)


@pytest.fixture
def big_core(monkeypatch):
    """This machine's first core is taken for a big one."""
    everything = os.sched_getaffinity(0)
    if len(everything) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setattr(cpu, "_top_khz", lambda number: 2 if number == min(everything) else 1)
    yield {min(everything)}
    assert os.sched_getaffinity(0) == everything


def test_threads_are_really_pinned_and_let_go(big_core):
    everything, done = os.sched_getaffinity(0), threading.Event()
    (helper := threading.Thread(target=done.wait, daemon=True)).start()
    pins = Affinity(Placement(), for_gpu_host, lambda: [helper.native_id])
    pins.follow()
    assert helper.native_id not in affinity.foreign_threads()
    assert (os.sched_getaffinity(helper.native_id), os.sched_getaffinity(0)) == (big_core, everything)
    with pytest.raises(KeyboardInterrupt), pins.caller_pinned():
        assert os.sched_getaffinity(0) == big_core and len(cpu.usable_cores()) == len(everything)
        raise KeyboardInterrupt
    pins.release()
    assert os.sched_getaffinity(helper.native_id) == everything
    done.set()


def test_a_mask_of_the_users_is_never_widened(big_core):
    everything = os.sched_getaffinity(0)
    os.sched_setaffinity(0, big_core)
    try:
        assert affinity._unpinned_mask(big_core) == os.sched_getaffinity(0) == big_core
    finally:
        os.sched_setaffinity(0, everything)


@pytest.mark.parametrize("path", ["native", "generic"])
def test_a_runner_pins_its_helpers(big_core, monkeypatch, path):
    """With a second big core that does not exist, so that the CPU has a worker."""
    chip = [cpu.Core(*big_core, 2), cpu.Core(1000, 2), *(cpu.Core(n, 1) for n in os.sched_getaffinity(0) - big_core)]
    monkeypatch.setattr(cpu, "usable_cores", lambda: chip)
    monkeypatch.setattr(backends, "THREADS", Placement(2, 2, True, tuple(core.top_khz for core in chip)))
    earlier = {thread.native_id for thread in threading.enumerate()}
    with contextlib.closing(backends.open_path(graph_with([]), path)) as model:
        model.submit([1], 1)
        model.candidates()
        helpers = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("mobile-llm")}
        helpers = helpers - earlier | (driver.own_threads() if path == "generic" else set())
        assert helpers and all(os.sched_getaffinity(thread) == big_core for thread in helpers)
