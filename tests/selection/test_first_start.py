"""What a start waits for, and what the background and later starts do, on a mock phone."""

import threading
import time
from dataclasses import replace

import pytest
from support.mock_phone import ADRENO, LARGE, SMALL, MockPhone
from support.stand_in_sensors import eventually

from mobile_llm import MobileLLMError, disk_cache
from mobile_llm.device import activity, child, ram
from mobile_llm.graph import Graph
from mobile_llm.kernels import families
from mobile_llm.selection import budget, effort
from mobile_llm.selection.autotune import timing
from mobile_llm.selection.autotune.timing import Speed
from mobile_llm.selection.selftest.verdicts import Outcome, Verdict
from mobile_llm.selection.targets import group_targets

PASSED, KILLED = Verdict(Outcome.PASSED), Verdict(Outcome.INTERRUPTED, "could not be checked: was killed (SIGKILL)")
AXES = [[{"group": 64}], [{"polling": True}], [{"flush_every": 3}, {"flush_every": 5}]]  # the first needs builds


@pytest.fixture
def phone(monkeypatch, tmp_path):
    def alternatives(config, *_):
        return [left for axis in AXES if (left := [c for c in axis if replace(config, **c) != config])]

    monkeypatch.setattr(families, "alternatives", alternatives)
    yield (phone := MockPhone(monkeypatch, tmp_path / "findings"))
    phone.close()


def always():
    return True


def faster_with_each_change(target):
    config = target.config
    gains = (config.group == 64) + config.polling + (config.flush_every == 5) if target.on_gpu else -1
    return Speed(0.001 / 2**gains, 0.01 / 2**gains)


@pytest.mark.parametrize("graph", [SMALL, LARGE], ids=["small", "large"])
def test_a_first_start_waits_for_the_cpus_check_alone(phone, graph):
    assert phone.start(graph).info.backend == "native"
    assert ([target.on_gpu for target in phone.checked], phone.built, phone.raced) == ([False], [], [])
    assert phone.notices == ["Using the CPU while the Adreno 740 is prepared in the background."]


def test_without_a_cpu_to_start_on_the_gpu_is_waited_for(phone):
    phone.clang = False
    assert phone.start(LARGE).info.gpu and len(phone.raced) == 1


def test_builds_go_on_beside_a_reply_and_timings_wait_and_then_the_model_moves(phone):
    with activity.busy():
        first = phone.start(LARGE, may_work=always)
        assert eventually(lambda: len(phone.built) == 2)
        time.sleep(0.05)
        assert phone.checked[-1].on_gpu and not phone.raced and not phone.loader.has_better()
    assert eventually(phone.loader.has_better)
    assert phone.take_over(first).info.gpu and "Going on with the Adreno 740" in phone.notices[0]
    if preparation := phone.loader.preparation:
        preparation.thread.join()
    assert not phone.loader.has_better()
    assert phone.start(LARGE).info.gpu and not (phone.checked or phone.raced or phone.loader.preparation)


def test_the_model_moves_before_its_tuning_has_ended(phone, monkeypatch):
    def endless(sample, target, background):
        while target.on_gpu and target.config.group == 64:
            background.look()
            time.sleep(0.002)

    monkeypatch.setattr(timing.Sample, "build", endless)
    first = phone.start(LARGE, may_work=always)
    assert eventually(phone.loader.has_better)
    assert phone.take_over(first).info.gpu and not phone.loader.preparation.ended


def test_a_timing_that_a_reply_disturbs_is_thrown_away(phone):
    disturbed = []

    def speed(target):
        if target.on_gpu and not disturbed:
            with activity.busy():
                disturbed.append(target)
            return Speed(1, 1)
        return faster_with_each_change(target)

    phone.speed = speed
    assert phone.open(LARGE).info.gpu and disturbed


@pytest.mark.slow
def test_a_reply_ends_a_timings_child_and_closing_ends_a_builds():
    background = effort.InBackground(always)

    def sleeper():
        tries.append(True)
        return child.run(time.sleep, 300, limit=300, on_wait=background.look)

    def work():
        with pytest.raises(effort.Postponed):
            background.time(effort.Priority.CHOICE, sleeper)

    tries, thread = [], threading.Thread(target=work, daemon=True)
    thread.start()
    assert eventually(lambda: tries)
    with activity.busy():
        assert eventually(lambda: background._timing_since is None) and background.look()
    assert eventually(lambda: len(tries) == 2)
    background.stopping.set()
    assert eventually(lambda: not thread.is_alive())


def test_what_needs_no_build_is_tried_first(phone):
    phone.speed = faster_with_each_change
    config = phone.open(LARGE, "gpu").config
    assert (config.group, config.polling, config.flush_every) == (64, True, 5)
    first_with_new_kernels = next(target.config for target in phone.raced if target.config.group == 64)
    assert first_with_new_kernels == config and len(phone.built) == 2


def test_short_commands_that_are_never_idle_finish_the_search_with_one_timing_each(phone, monkeypatch):
    monkeypatch.setattr(effort, "START_SECONDS", 1e-9)
    monkeypatch.setattr(effort, "QUIET_SECONDS", 1e9)
    timed, time_in_background = threading.Event(), effort.InBackground.time
    monkeypatch.setattr(effort.InBackground, "time", lambda *call: timed.set() or time_in_background(*call))
    phone.speed, phone.khz, races = faster_with_each_change, [2000, 2000], []
    for _ in range(20):
        timed.clear()
        executable = phone.start(LARGE, may_work=always)
        races.append(len(phone.raced) // 2)
        if not (preparation := phone.loader.preparation):
            break
        assert eventually(lambda preparation=preparation: timed.is_set() or preparation.ended)
    config = executable.config
    assert (config.group, config.polling, config.flush_every, preparation) == (64, True, 5, None)
    assert (races[0], max(races), sum(races)) == (0, 1, 1 + 4 + 3 + 1)  # against the CPU, rivals, winners, the CPU


def test_a_hot_phone_and_one_short_of_memory_are_left_in_peace(phone):
    phone.start(LARGE)
    time.sleep(0.05)
    assert len(phone.checked) == 1 and not phone.loader.preparation.ended
    phone.available = effort.LEAST_RAM - 1
    phone.start(LARGE, may_work=always)
    phone.loader.preparation.thread.join()
    assert not (phone.loader.has_better() or phone.checked) and "mobile-llm tune" in phone.notices[-1]


def test_a_fault_that_the_background_finds_is_told_at_the_next_reply(phone):
    phone.verdict = lambda target: Verdict(Outcome.WRONG, "gave wrong results") if target.on_gpu else PASSED
    phone.start(may_work=always)
    phone.loader.preparation.thread.join()
    assert not phone.loader.has_better() and "gave wrong results" in phone.notices[-1]


def test_a_benchmark_finishes_the_work_first(phone):
    phone.speed, first = faster_with_each_change, phone.start(LARGE)
    assert phone.loader.finish_tuning()
    assert phone.take_over(first).config.flush_every == 5 and not phone.loader.preparation


def test_a_killed_check_is_no_verdict_however_often(phone):
    phone.verdict = lambda target: KILLED if target.on_gpu else PASSED
    for _ in range(5):
        assert not phone.open().info.gpu
        assert {target for target in phone.checked if target.on_gpu} == {group_targets(ADRENO, None)[0]}
    phone.verdict = lambda target: PASSED
    assert phone.open().config == group_targets(ADRENO, None)[0].config and not phone.notices


def test_a_cpu_whose_build_was_killed_has_its_best_kernels_at_the_next_start(phone):
    phone.verdict = lambda target: PASSED if target.plain else KILLED
    assert phone.open(device="cpu").config.dot == "portable"
    phone.verdict = lambda target: PASSED
    assert phone.open(device="cpu").config == phone.checked[0].config and not phone.notices


@pytest.mark.parametrize(
    ("failure", "days"), [(child.ChildInterrupted, 0), (child.ChildHung, 8), (child.ChildCrashed, 8)]
)
def test_a_killed_timing_is_repeated_at_once_and_a_broken_one_after_a_week(phone, monkeypatch, failure, days):
    def fail(*_):
        raise failure("failed")

    with monkeypatch.context() as failing:
        failing.setattr(timing.Sample, "race", fail)
        for _ in range(3):
            assert not phone.open(LARGE).info.gpu
    if days:
        assert not phone.open(LARGE).info.gpu and "failed while it was timed" in phone.notices[0]
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + days * disk_cache.DAY)
    assert phone.open(LARGE).info.gpu


def test_a_model_may_take_40_percent_of_a_phones_ram_with_a_notice(phone, monkeypatch):
    phone.available = budget.HEADROOM
    monkeypatch.setattr(ram, "total_bytes", lambda: 2 << 30)
    monkeypatch.setattr(ram, "STATUS", ram.STATUS / "nothing held")
    with pytest.raises(MobileLLMError, match="No context would fit"):
        phone.open(device="cpu")
    monkeypatch.setattr(ram, "on_android", lambda: True)
    for _ in range(2):
        assert phone.open(device="cpu").info.backend == "native" and "Android may close apps" in phone.notices[0]
    with pytest.raises(MobileLLMError, match="would fit"):
        phone.open(device="cpu", context=1 << 20)


def test_a_further_graph_is_checked_and_budgeted_and_shares_the_weights(phone):
    first, headless = phone.open(device="gpu"), Graph({"hidden": SMALL.outputs["hidden"]})
    alone = budget.program_bytes(first.device.compile(headless, 512, "f16"))
    phone.available = budget.HEADROOM + alone - budget.bytes_of(headless.matrices) // 2
    further = phone.loader.beside(headless, 512)
    assert further.device is first.device and len(phone.checked) == 2
    assert phone.loader.beside(headless, 512) is further
    with pytest.raises(budget.TooLarge):
        phone.loader.beside(LARGE, 512)
    phone.available, phone.verdict = 1 << 32, lambda target: Verdict(Outcome.WRONG, "gave wrong results")
    with pytest.raises(MobileLLMError, match="gave wrong results"):
        phone.loader.beside(Graph({"hidden": LARGE.outputs["hidden"]}, (16,)), 16)
